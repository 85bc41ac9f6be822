"""One run, from the prompts to the figures."""

import base64
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

import omni
from deployments.bench.load import load
from deployments.bench.report import summarize

QUESTIONS = (
    "Why is the sky blue?",
    "How do I make a cup of tea?",
    "What is the capital of France?",
    "Tell me about the moon.",
    "How can I sleep better?",
    "What should I cook for dinner tonight?",
    "Is it safe to swim after eating?",
    "Explain what a computer virus is.",
)
_MODELS_SECONDS = 10


def contents(texts: Sequence[str], recordings: Sequence[Path]) -> list[Any]:
    found: list[Any] = list(texts)
    for path in recordings:
        try:
            data = base64.b64encode(path.read_bytes()).decode()
        except OSError as error:
            raise omni.ConfigError(f"cannot read {path}: {error.strerror}") from None
        found.append([{"type": "input_audio", "input_audio": {"data": data, "format": path.suffix[1:] or "wav"}}])
    return found or list(QUESTIONS)


async def run_bench(
    url: str, key: str | None, prompts: Sequence[Any], fields: dict[str, Any], count: int, *pace: Any
) -> dict[str, Any]:
    """`pace` is the rest of `load`'s arguments."""
    base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1/"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    options: dict[str, Any] = {"timeout": None, "limits": httpx.Limits(max_connections=None), "trust_env": False}
    try:
        async with httpx.AsyncClient(base_url=base, headers=headers, **options) as http:
            if not fields.get("model"):
                models = (await http.get("models", timeout=_MODELS_SECONDS)).raise_for_status()
                fields = fields | {"model": models.json()["data"][0]["id"]}
            shared = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}, "stream": True} | fields
            cycle = itertools.islice(itertools.cycle(prompts), count)
            bodies = [shared | {"messages": [{"role": "user", "content": content}]} for content in cycle]
            start = time.perf_counter()
            results = await load(http, bodies, *pace)
            return summarize(results, time.perf_counter() - start)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        reason = (str(error) or type(error).__name__).splitlines()[0]
        raise omni.ConfigError(f"{base}models names no model ({reason}); check --url and --api-key") from None
