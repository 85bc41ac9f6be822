"""The page at `/`. It is a client of /v1/realtime, and loads nothing from anywhere else."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi.responses import HTMLResponse

_PAGE = files(__name__).joinpath("index.html").read_text("utf-8")


def _hash(tag: str) -> str:
    (text,) = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# The microphone's worklet is a blob.
_POLICY = (
    f"default-src 'none'; script-src {_hash('script')} blob:; style-src {_hash('style')}; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


async def page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"})
