"""Media that a request names by URL: only from the hosts and the folder that the config allows."""

import asyncio
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

import omni
from deployments.http.bodies import Json, objects_in
from omni.errors import quote
from omni.media.decode import file_bytes

MAX_URLS = 64
MAX_REDIRECTS = 5
SECONDS = 30  # for all of a request's URLs


async def fetch_media(messages: Any, config: omni.Config) -> None:
    """Put the file's bytes in place of each part that has a URL other than `data:`."""
    parts = [part for message in objects_in(messages) for part in objects_in(message.get("content"))]
    remote = [(part, url) for part in parts if (url := _remote_url(part)) is not None]
    if len(remote) > MAX_URLS:
        raise _refusal(f"the request has over {MAX_URLS} URLs; send fewer, or data: URLs")
    files = await _fetch([url for _, url in remote], config)
    for (part, _), file in zip(remote, files, strict=True):
        source = part.pop(part["type"])
        kind = part["type"].removesuffix("_url")
        part |= {"type": kind, kind: file}
        if kind == "image" and isinstance(source, dict):
            part["detail"] = source.get("detail")


def _remote_url(part: Json) -> str | None:
    if part.get("type") not in ("audio_url", "image_url", "video_url"):
        return None
    source = part.get(part["type"])
    url = source.get("url") if isinstance(source, dict) else source
    return url if isinstance(url, str) and not url.startswith("data:") else None


async def fetch_clip(fields: Json, config: omni.Config) -> None:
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
                room -= len(files[-1])
                if room < 0:
                    raise _refusal("the files are over the request's limit; send less or raise limits.max_input_mb")
    except TimeoutError:
        raise _refusal(f"fetching the request's URLs took over {SECONDS} s; send the files as data: URLs") from None
    return files


async def _download(address: str, hosts: list[str], room: int) -> bytes:
    """Stops one chunk past `room`."""
    try:
        url = httpx.URL(address)
        _check_host(url, hosts)
        client = await asyncio.to_thread(httpx.AsyncClient, trust_env=False, timeout=SECONDS)  # it reads certificates
        async with client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
                    if response.has_redirect_location:
                        url = url.join(response.headers["location"])
                        _check_host(url, hosts)
                        continue
                    if response.status_code != 200:
                        raise _refusal(f"{quote(address)} answers {response.status_code}; check the URL")
                    data = bytearray()
                    async for chunk in response.aiter_raw():
                        data += chunk
                        if len(data) > room:
                            break
                    return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise _refusal(f"cannot fetch {quote(address)}: {type(error).__name__}; check the URL") from None
    raise _refusal(f"{quote(address)} redirects over {MAX_REDIRECTS} times; give the file's own URL")


def _check_host(url: httpx.URL, hosts: list[str]) -> None:
    """A host with no port stands for the scheme's own."""
    host = f"[{url.host}]" if ":" in url.host else url.host
    default_port = {"http": 80, "https": 443}.get(url.scheme)
    names = {f"{host}:{url.port or default_port}", *([] if url.port else [host])}
    if not (default_port and names & set(map(str.lower, hosts))):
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
