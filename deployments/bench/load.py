"""Sends the requests, and clocks what comes back."""

import asyncio
import base64
import io
import json
import time
import wave
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

PCM_BYTES_PER_SECOND = 2 * 24_000


@dataclass
class Result:
    """In seconds since the request was sent."""

    first_text: float | None = None
    arrivals: list[tuple[float, float]] = field(default_factory=list)  # (when, seconds of audio)
    total: float = 0
    error: str | None = None


async def ask(http: httpx.AsyncClient, body: dict[str, Any], timeout: float) -> Result:
    result = Result()
    start = time.perf_counter()
    try:
        async with asyncio.timeout(timeout), http.stream("POST", "chat/completions", json=body) as response:
            if response.status_code != 200:
                raise ValueError(f"HTTP {response.status_code}: {(await response.aread()).decode(errors='replace')}")
            finished = False
            async for line in response.aiter_lines():
                if line.startswith("data:") and line[5:].strip() != "[DONE]":
                    finished |= _record(json.loads(line[5:]), result, time.perf_counter() - start)
        if not (finished and result.arrivals):
            raise ValueError("the reply has no audio" if finished else "the stream ended before the reply did")
    except TimeoutError:
        result.error = f"no end after {timeout:g} s"
    except (httpx.HTTPError, ValueError, TypeError, AttributeError, wave.Error, EOFError) as error:
        result.error = (str(error) or type(error).__name__)[:300]
    result.total = time.perf_counter() - start
    return result


def _record(chunk: dict[str, Any], result: Result, now: float) -> bool:
    """Whether the chunk ends the reply."""
    if "error" in chunk:
        raise ValueError(f"an error event: {json.dumps(chunk['error'])}")
    choices = chunk.get("choices") or []
    for delta in (choice.get("delta") or {} for choice in choices):
        audio = delta.get("audio") or {}
        in_content = chunk.get("modality") == "audio"  # vLLM-Omni's way
        data = delta.get("content") if in_content else audio.get("data")
        if data:
            result.arrivals.append((now, _seconds(base64.b64decode(data))))
        if result.first_text is None and not in_content and (delta.get("content") or audio.get("transcript")):
            result.first_text = now
    return any(choice.get("finish_reason") for choice in choices)


def _seconds(data: bytes) -> float:
    if not data.startswith(b"RIFF"):
        return len(data) / PCM_BYTES_PER_SECOND
    with wave.open(io.BytesIO(data)) as file:
        return len(file.readframes(len(data))) / (file.getframerate() * file.getsampwidth() * file.getnchannels())


async def load(
    http: httpx.AsyncClient, bodies: Sequence[dict[str, Any]], concurrency: int, rate: float | None, timeout: float
) -> list[Result]:
    """With `rate`, requests start evenly spaced whatever the server does. Without, `concurrency` run at a time."""
    slots = asyncio.Semaphore(len(bodies) if rate else concurrency)

    async def send(number: int) -> Result:
        await asyncio.sleep(number / rate if rate else 0)
        async with slots:
            return await ask(http, bodies[number], timeout)

    return await asyncio.gather(*map(send, range(len(bodies))))
