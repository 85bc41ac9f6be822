"""Media that a request names by URL: only from the hosts and the folder that the config allows."""

import asyncio
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

import omni
from omni.errors import quote
from omni.media.decode import file_bytes

MAX_URLS = 64
MAX_REDIRECTS = 5
SECONDS = 30  # for all of a request's URLs


async def fetch_media(messages: Any, config: omni.Config) -> None:
    """Put the file's bytes in place of each part that has a URL other than `data:`."""
    parts = [
        (part, kind, url)
        for message in (messages if isinstance(messages, list) else ())
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
        if isinstance(part, dict) and (kind := part.get("type")) in ("audio_url", "image_url", "video_url")
        if isinstance(url := part[kind].get("url") if isinstance(part.get(kind), dict) else part.get(kind), str)
        if not url.startswith("data:")
    ]
    if len(parts) > MAX_URLS:
        raise _refusal(f"the request has over {MAX_URLS} URLs; send fewer, or data: URLs")
    for (part, kind, _), data in zip(parts, await _fetch([url for *_, url in parts], config), strict=True):
        if isinstance(given := part.pop(kind), dict) and kind == "image_url":
            part["detail"] = given.get("detail")
        part.update({"type": kind.removesuffix("_url"), kind.removesuffix("_url"): data})


async def fetch_clip(fields: dict[str, Any], config: omni.Config) -> None:
    """Put the file's bytes in place of the URL under `ref_audio`. A path is no URL, and is never read."""
    if (url := fields.get("ref_audio")) is None:
        return
    try:
        if not isinstance(url, str):
            raise _refusal("ref_audio must be a URL, such as data:audio/wav;base64,...")
        if url.startswith("data:"):
            fields["ref_audio"] = await asyncio.to_thread(file_bytes, {"base64": url.partition(",")[2]}, "ref_audio")
        else:
            (fields["ref_audio"],) = await _fetch([url], config)
    except omni.InvalidRequest as error:
        raise omni.InvalidRequest(str(error), "ref_audio", error.code) from None


async def _fetch(urls: list[str], config: omni.Config) -> list[bytes]:
    room = int(config.limits.max_input_mb * 2**20)
    files = []
    try:
        async with asyncio.timeout(SECONDS):
            for url in urls:
                if url.lower().startswith(("http://", "https://")):
                    files.append(await _download(url, config.server.media_hosts, room))
                else:
                    files.append(await asyncio.to_thread(_read, url, config.server.media_folder, room))
                if (room := room - len(files[-1])) < 0:
                    raise _refusal("the files are over the request's limit; send less or raise limits.max_input_mb")
    except TimeoutError:
        raise _refusal(f"fetching the request's URLs took over {SECONDS} s; send the files as data: URLs") from None
    return files


async def _download(address: str, hosts: list[str], room: int) -> bytes:
    """Stops one piece past `room`."""
    try:
        url = httpx.URL(address)
        _check_host(url, hosts)
        client = await asyncio.to_thread(httpx.AsyncClient, trust_env=False, timeout=SECONDS)  # it reads certificates
        async with client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
                    if response.has_redirect_location:
                        _check_host(url := url.join(response.headers["location"]), hosts)
                        continue
                    if response.status_code != 200:
                        raise _refusal(f"{quote(address)} answers {response.status_code}; check the URL")
                    data = bytearray()
                    async for piece in response.aiter_raw():
                        data += piece
                        if len(data) > room:
                            break
                    return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise _refusal(f"cannot fetch {quote(address)}: {type(error).__name__}; check the URL") from None
    raise _refusal(f"{quote(address)} redirects over {MAX_REDIRECTS} times; give the file's own URL")


def _check_host(url: httpx.URL, hosts: list[str]) -> None:
    """A host with no port stands for the scheme's own."""
    host = f"[{url.host}]" if ":" in url.host else url.host
    usual = {"http": 80, "https": 443}.get(url.scheme)
    names = {f"{host}:{url.port or usual}", *([] if url.port else [host])}
    if not (usual and names & {each.lower() for each in hosts}):
        problem = f"media is not fetched from {quote(url.netloc.decode())}"
        raise _refusal(f"{problem}; send a data: URL, or add the host to server.media_hosts")


def _read(url: str, folder: str | None, room: int) -> bytes:
    """One message for all failures, so that it tells nothing of what lies outside the folder."""
    try:
        parts = urlsplit(url)
        if folder and parts.scheme == "file" and parts.netloc in ("", "localhost"):
            path = Path(unquote(parts.path)).resolve()
            if path.is_relative_to(Path(folder).resolve()) and path.is_file():
                with path.open("rb") as file:
                    return file.read(room + 1)
    except (OSError, ValueError, RuntimeError):
        pass
    raise _refusal(f"{quote(url)} is no file:// URL of a file in server.media_folder; send a data: URL")


def _refusal(message: str) -> omni.InvalidRequest:
    return omni.InvalidRequest(message, "messages", "invalid_media")
