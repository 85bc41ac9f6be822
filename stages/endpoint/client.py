"""One streamed chat completion, with the endpoint's failures as ours."""

import asyncio
import contextlib
import json
import math
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import httpx

from omni import ConfigError, InvalidRequest, OmniError, Overloaded, RequestTimeout, StageDied, StageError
from stages.endpoint.dialects import DISPENSABLE, refused_field, without

CONNECT_SECONDS = 10
MAX_BYTES = 64 << 20  # of one reply, as it is sent
_ERROR_BYTES = 1 << 16
_LINGER_SECONDS = 0.1
_USAGE_SECONDS = 1  # the wait for each event that follows a finish_reason
_MAX_RETRY_AFTER = 24 * 3600
# OpenAI has a code for it, llama.cpp a type, and vLLM and Ollama only words.
_TOO_LONG = re.compile("context[_ ]length|exceed_context|model length")


class Endpoint:
    def __init__(self, url: str, key_variable: str | None, read_timeout: float) -> None:
        """`read_timeout` is how many seconds it may send nothing."""
        self._key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            # Not named, since some will have put the key itself there.
            raise ConfigError("the variable that thinker.api_key_env names holds no key; set it where the stage runs")
        self._url = httpx.URL(url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        self._name = f"the endpoint at {self._url.netloc.decode()}"
        self._unknown: set[str] = set()  # the synonyms that it has refused, and is not sent again
        self._http = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(read_timeout, connect=min(read_timeout, CONNECT_SECONDS)),
            limits=httpx.Limits(max_connections=None),  # limits.max_requests bounds them
            trust_env=self._url.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy cannot reach those
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def chunks(self, body: dict[str, Any], warn: Callable[[str], object]) -> AsyncGenerator[dict[str, Any]]:
        """An empty one once the request is accepted, and then the stream's. It raises unless that ends as it should."""
        finished = False
        try:
            async with contextlib.aclosing(await self._post(body, warn)) as response:
                yield {}
                events = self._events(response)
                begun = False
                while event := await asyncio.wait_for(anext(events, None), _USAGE_SECONDS if finished else None):
                    field, data = event
                    if data == b"[DONE]":
                        finished = begun
                        with contextlib.suppress(TimeoutError):  # to its end, so that the connection can be used again
                            await asyncio.wait_for(anext(events, None), _LINGER_SECONDS)
                        break
                    chunk = _parsed(data)
                    if not isinstance(chunk, dict):
                        raise StageError(f"{self._name} sent an event that is not a JSON object; check thinker.url")
                    if field == b"error" or chunk.get("error") or chunk.get("object") == "error":
                        raise self._error_of(None, chunk)
                    reasons = [choice.get("finish_reason") for choice in chunk.get("choices") or ()]
                    if "abort" in reasons or "error" in reasons:  # vLLM's
                        raise StageDied(f"{self._name} gave up its reply; try again")
                    begun = begun or bool(reasons)
                    finished = finished or any(reasons)
                    yield chunk
        except (httpx.TimeoutException, TimeoutError) as error:
            if not finished:
                raise RequestTimeout(f"{self._name} did not answer in time ({type(error).__name__})") from None
        except httpx.ConnectError as error:
            raise StageDied(f"cannot connect to {self._name} ({self._redacted(error)}); check that it runs") from None
        except httpx.HTTPError:
            pass
        if not finished:
            raise StageDied(f"the reply of {self._name} was cut short, or was no event stream; try again")

    async def _post(self, body: dict[str, Any], warn: Callable[[str], object]) -> httpx.Response:
        """Each try lacks one more field than the last, so there are few."""
        refused = set(self._unknown)
        while True:
            sent = without(body, refused)
            response = await self._http.send(self._http.build_request("POST", self._url, json=sent), stream=True)
            if response.status_code == 200:
                break
            async with contextlib.aclosing(response):
                text = await anext(response.aiter_bytes(_ERROR_BYTES), b"")
            error = self._error_of(response.status_code, _parsed(text))
            field = refused_field(sent, text.decode(errors="replace"))
            if not (field and isinstance(error, InvalidRequest)) or error.code:
                raise _with_retry_headers(error, response.headers)
            refused.add(field)
        self._unknown |= refused & DISPENSABLE
        for field in sorted(refused - DISPENSABLE):
            warn(f"{field} was not followed: the endpoint refused it, and was asked again without it")
        return response

    async def _events(self, response: httpx.Response) -> AsyncIterator[tuple[bytes, bytes]]:
        """The field and the data of each server-sent event.

        httpx-sse would drop llama.cpp's field `error`, and neither it nor httpx's `aiter_lines` bounds a line.
        """
        partial_line = bytearray()
        field = b"data"
        values: list[bytes] = []
        async for piece in response.aiter_bytes():
            if response.num_bytes_downloaded > MAX_BYTES:
                raise StageError(f"the reply of {self._name} is over {MAX_BYTES >> 20} MB; set max_tokens")
            partial_line += piece
            if b"\n" not in piece:
                continue
            *lines, partial_line = partial_line.split(b"\n")
            for line in lines:
                name, _, value = bytes(line).rstrip(b"\r").partition(b":")
                if name in (b"data", b"error"):
                    field = name
                    values.append(value.strip())
                elif not line.strip():
                    if data := b"\n".join(values).strip():
                        yield field, data
                    values = []

    def _error_of(self, status: int | None, body: Any) -> OmniError:
        """`status` is None within a stream, where the error may carry one."""
        error = body.get("error", body) if isinstance(body, dict) else body
        error = error if isinstance(error, dict) else {"message": error}
        status = status or (error["code"] if isinstance(error.get("code"), int) else 500)
        detail = self._redacted(error.get("message") or error.get("detail") or "")
        message = f"{self._name} answered {status}: {detail}"
        if status in (401, 403):  # its message may quote a part of the key
            return StageError(f"{self._name} answered {status}; check the key that thinker.api_key_env names")
        if "insufficient_quota" in (error.get("code"), error.get("type")):  # a 429 that no wait mends
            return StageError(message)
        if _TOO_LONG.search(str(error)):
            return InvalidRequest(message, "messages", "context_length_exceeded")
        if status in (400, 413, 422):
            return InvalidRequest(message)
        if status == 404:
            return StageError(f"{message}; check thinker.url and thinker.model")
        kinds = {429: Overloaded, 408: RequestTimeout, 504: RequestTimeout, 502: StageDied, 503: StageDied}
        failure = kinds.get(status, StageError)(message)
        failure.retryable = status in (408, 409, 429) or status >= 500  # as OpenAI's clients have it
        return failure

    def _redacted(self, text: object) -> str:
        plain = str(text).replace(self._key, "***") if self._key else str(text)
        return repr(plain[:500])


def _with_retry_headers(error: OmniError, headers: httpx.Headers) -> OmniError:
    """With the endpoint's own word on whether and when to ask again."""
    if headers.get("x-should-retry") == "false":
        error.retryable = False
    with contextlib.suppress(ValueError):
        error.retry_after = math.ceil(min(max(float(headers.get("retry-after", "")), 1), _MAX_RETRY_AFTER))
    return error


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
