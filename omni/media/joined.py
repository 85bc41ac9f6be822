"""Files that were joined byte by byte, or that grew after their header was written. FFmpeg stops short in those."""

import re
from collections.abc import Iterator

_WAV = re.compile(rb"RIFF....WAVE", re.DOTALL)
_OGG = re.compile(rb"OggS\x00\x02\x00{8}")  # the first page of a stream
_TAG = re.compile(rb"ID3|TAG|APETAGEX|LIST|JUNK|id3 |cue ")  # metadata, even if it is cut off
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_MAX_CHUNKS = 64  # before the samples; past that, the header is taken at its word


def files_in(data: bytes) -> Iterator[bytes]:
    """Each WAV or Ogg file among the bytes. Any other format is one file."""
    start = 0
    for stop in _boundaries(data):
        yield _with_all_samples(data[start:stop])
        start = stop
    yield _with_all_samples(data[start:])


def _boundaries(data: bytes) -> Iterator[int]:
    if _WAV.match(data):
        yield from (found.start() for found in _WAV.finditer(data, 1))
    elif _OGG.match(data):
        for found in _OGG.finditer(data, 1):
            page_before = data.rfind(b"OggS\0", 0, found.start())
            if not _OGG.match(data, page_before):  # the streams of one file have their first pages together
                yield found.start()


def _with_all_samples(data: bytes) -> bytes:
    """If samples go on past a WAV's stated length, that is set to 0, which means up to the end of the file."""
    if not _WAV.match(data) or (at := _samples_chunk(data)) is None:
        return data
    end = _chunk_end(data, at)
    if end + 8 > len(data) or _is_metadata(data, end) or _is_metadata(data, end - 1):  # some writers do not pad
        return data
    return data[: at + 4] + bytes(4) + data[at + 8 :]


def _samples_chunk(data: bytes) -> int | None:
    at = 12
    for _ in range(_MAX_CHUNKS):
        if data[at : at + 4] == b"data":
            return at
        at = _chunk_end(data, at)
    return None


def _is_metadata(data: bytes, at: int) -> bool:
    is_chunk = _CHUNK_NAME.match(data, at) and _chunk_end(data, at) <= len(data) + 1
    return bool(is_chunk or _TAG.match(data, at))


def _chunk_end(data: bytes, at: int) -> int:
    size = int.from_bytes(data[at + 4 : at + 8], "little")
    return at + 8 + size + size % 2
