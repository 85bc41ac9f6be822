"""The page at `/`. It is a client of /v1/realtime or /v1/live/sessions, and loads nothing from anywhere else.

Its files are at `/?file=NAME`, so they share the one path that needs no API key, under any route prefix.
"""

import json
import secrets
from importlib.resources import files
from pathlib import PurePath
from string import Template

from fastapi import HTTPException
from fastapi.responses import HTMLResponse, Response

_TYPES = {".js": "text/javascript", ".css": "text/css"}
_FOLDER = files(__name__)
_PAGE = Template(_FOLDER.joinpath("index.html").read_text("utf-8"))
_FILES = {
    file.name: file.read_bytes()
    for file in _FOLDER.joinpath("static").iterdir()
    if PurePath(file.name).suffix in _TYPES
}
_IMPORTS = json.dumps({"imports": {f"./{name}": f"./?file={name}" for name in sorted(_FILES) if name.endswith(".js")}})
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
# A worklet can carry no nonce, so the microphone's is a blob. Trusted types make any use of innerHTML an error.
_POLICY = (
    "default-src 'none'; script-src 'nonce-{0}' blob:; style-src 'nonce-{0}'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


async def page(file: str | None = None) -> Response:
    if file is None:
        nonce = secrets.token_urlsafe(16)
        headers = _HEADERS | {"Content-Security-Policy": _POLICY.format(nonce)}
        return HTMLResponse(_PAGE.substitute(nonce=nonce, imports=_IMPORTS), headers=headers)
    if file not in _FILES:
        raise HTTPException(404, "the playground has no such file")
    return Response(_FILES[file], headers=_HEADERS, media_type=_TYPES[PurePath(file).suffix])
