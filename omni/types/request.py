"""The one request type."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationError, field_validator, model_validator

from omni.config import MAX_REF_TEXT, Strict
from omni.errors import InvalidRequest, explain, quote
from omni.types import sampling as kinds
from omni.types.formats import LogitBias, ResponseFormat, ToolChoice, ToolName, json_bytes
from omni.types.values import Audio, Video

MAX_MESSAGES = 2048
MAX_PARTS = 256  # in one message
ID_PATTERN = r"^[!-~]{1,128}$"
MAX_TOOLS = 128
MAX_FILE_BYTES = 2 << 30
MEDIA_INPUTS = {"audio": "clips", "image": "images", "video": "videos"}  # kind of part -> a stage's input

_Word = Annotated[str, Field(min_length=1, max_length=256)]
Embedding = Annotated[list[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=1, max_length=8192)]
_Granularity = Literal["segment", "word"]


class _Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        json_bytes([self.description, self.parameters])
        return self


class Tool(Strict):
    type: Literal["function"]
    function: _Function


class _Invocation(Strict):
    name: str = Field(max_length=1024)
    arguments: str = Field(max_length=1 << 24)


class _PastCall(Strict):
    id: _Word
    type: Literal["function"] = "function"
    index: int | None = None  # clients that join a stream's deltas leave it in
    function: _Invocation


class Turn(Strict):
    """One chat message. Its parts become {"type": "text", "text": ...} or {"type": KIND, KIND: source}."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[dict[str, Any]]
    tool_calls: list[_PastCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: _Word | None = None
    name: _Word | None = None  # of the speaker, or of the tool that answers

    @model_validator(mode="before")
    @classmethod
    def _check_tools(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key, role in [("tool_calls", "assistant"), ("tool_call_id", "tool")]:
                if data.get(key) and data.get("role") != role:
                    raise ValueError(f"{key} is supported only in a message with the role {role}; remove it")
            if data.get("tool_calls") and data.get("content") is None:
                return data | {"content": ""}
        return data

    @field_validator("content", mode="before")
    @classmethod
    def _normalise(cls, content: Any) -> list[dict[str, Any]]:
        parts = [content] if isinstance(content, str) else content
        if not isinstance(parts, list | tuple) or len(parts) > MAX_PARTS:
            raise ValueError(f"must be a string or a list of at most {MAX_PARTS} parts")
        return [_part({"type": "text", "text": part} if isinstance(part, str) else part) for part in parts]


def _part(part: Any) -> dict[str, Any]:
    """A picture keeps OpenAI's `detail`, if that asks for something. Its mark for the cache can change no reply."""
    if isinstance(part, dict):
        part = {key: value for key, value in part.items() if key != "prompt_cache_breakpoint"}
    if not (isinstance(part, dict) and part.get("type") in ("image", "image_url")):
        return _plain_part(part)
    inner = part.get("image_url")
    detail = inner.get("detail") if isinstance(inner, dict) else part.get("detail")
    plain = _plain_part({key: value for key, value in part.items() if key != "detail"})
    return plain | ({"detail": "low" if detail == "low" else "high"} if detail in ("low", "high", "original") else {})


def _plain_part(part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "input_audio", "audio_url", "image_url", "video_url", *MEDIA_INPUTS):
        raise ValueError(f"parts of type {quote(kind)} are not supported; use text, input_audio or a *_url type")
    if part.keys() != {"type", kind}:
        raise ValueError(f"a part of type {kind} has the keys type and {kind}, not {quote(list(part))}")
    value = part[kind]
    if kind == "text":
        if not isinstance(value, str):
            raise ValueError("a part's text must be a string")
        value.encode()  # a lone surrogate raises a ValueError here, and not later in the tokenizer
        return {"type": "text", "text": value}
    if kind == "input_audio":  # `format` is only a label; the bytes say what they are
        if not (isinstance(value, dict) and isinstance(value.get("data"), str)):
            raise ValueError("input_audio needs `data`, the file in base64")
        data = value["data"].partition(",")[2] if value["data"].startswith("data:") else value["data"]
        return {"type": "audio", "audio": {"base64": data}}
    if kind.endswith("_url"):
        kind = kind.removesuffix("_url")
        url = value.get("url") if isinstance(value, dict) else value
        header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ValueError(f"{kind}_url must be a base64 data: URL; a file or a path goes in a part of type {kind}")
        return {"type": kind, kind: {"base64": data}}
    return {"type": kind, kind: _source(kind, value)}


def _source(kind: str, value: Any) -> Any:
    """Files are read here, in the caller's process. Decoding is left to the stages."""
    if isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        try:
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"{quote(str(path))} is not a file, or is over 2 GB")
            return path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {quote(str(path))}: {error.strerror}") from None
    if kind == "audio" and isinstance(value, Audio):
        return {"samples": np.asarray(value.samples), "sample_rate": value.sample_rate}
    if kind == "video" and isinstance(value, Video):
        sound = None if value.audio is None else _source("audio", value.audio)
        return {"pixels": np.asarray(value.frames), "fps": value.fps, "sound": sound}
    if kind == "image" and hasattr(value, "__array_interface__"):
        from omni.media.pictures import to_pixels

        return {"pixels": to_pixels(value)}
    if isinstance(value, bytes) or (isinstance(value, dict) and value.keys() & {"base64", "samples", "pixels"}):
        return value
    other = {"audio": "an omni.Audio", "image": "an array or a Pillow image", "video": "an omni.Video"}[kind]
    raise ValueError(f"{kind} must be a path, a file's bytes or {other}, not {type(value).__name__}")


class Request(Strict):
    """Plain sampling fields mean the thinker's; `sampling` sets any stage's. `seed` reaches every stage."""

    id: Annotated[str, Field(pattern=ID_PATTERN)] | None = None
    messages: list[Turn] = Field([], max_length=MAX_MESSAGES)
    inputs: dict[str, Any] = {}
    open: list[_Word] = Field([], max_length=16)  # inputs that arrive later, by the stream's `send`
    modalities: Annotated[list[_Word], Field(min_length=1, max_length=64)] | None = None
    voice: _Word | None = None
    seed: kinds.Seed | None = None
    sampling: dict[_Word, dict[str, Any]] = {}
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    controller: _Word | Callable[..., Any] | None = None  # a name from the config or, from Python, the controller
    timeout: float | None = Field(None, gt=0)  # seconds; the config's limit still holds
    live: bool | None = None  # whether it is heard as it comes; by default so for `stream`, and not for `generate`
    taps: list[_Word] = Field([], max_length=64)  # edges, as "talker->codec"
    trace: bool = False
    stage: _Word | None = None  # to run alone, on `chunks`
    chunks: list[dict[str, Any]] = Field([], max_length=1 << 17)
    stream_step: int = Field(1, ge=1, le=4096)
    output_kind: Literal["delta", "cumulative"] = "delta"

    temperature: kinds.Temperature | None = None
    top_k: kinds.TopK | None = None
    top_p: kinds.TopP | None = None
    repetition_penalty: kinds.RepetitionPenalty | None = None
    frequency_penalty: kinds.Penalty | None = None
    presence_penalty: kinds.Penalty | None = None
    max_tokens: kinds.TokenCount | None = None
    stop: kinds.Stop | None = None
    logprobs: bool | None = None
    top_logprobs: kinds.TopLogprobs | None = None
    n: kinds.Width | None = None
    beam_width: kinds.Width | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: bool | kinds.Effort | None = None  # only an endpoint takes a level
    timestamps: bool | _Granularity | Annotated[list[_Granularity], Field(max_length=2)] = False  # any gives both
    response_format: ResponseFormat | None = None
    logit_bias: LogitBias | None = None
    adapter: _Word | None = None
    cache_salt: _Word | None = None  # requests share cached prompts only within one salt
    # A voice to clone, which wins over `voice`.
    ref_audio: Any = None  # as a message's audio
    ref_text: str | None = Field(None, max_length=MAX_REF_TEXT)
    x_vector_only_mode: bool = False
    speaker_embedding: Embedding | None = None

    @field_validator("ref_audio")
    @classmethod
    def _read_clip(cls, value: Any) -> Any:
        return None if value is None else _source("audio", value)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InvalidRequest(*explain(error)) from None


PLAIN_FIELDS = frozenset(Request.model_fields.keys() & kinds.TextSampling.model_fields.keys()) - {"seed"}
RequestLike = Request | Mapping[str, Any] | str | None
# The values with which a setting changes nothing.
ASKS_NOTHING: dict[str, list[Any]] = {
    "n": [1],
    "beam_width": [1],
    "logprobs": [False],
    "reasoning": [False],
    "top_logprobs": [0],
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "logit_bias": [{}],
}


def as_request(request: RequestLike, **fields: Any) -> Request:
    """A Request, its fields as a dict, or one user message as a string; `fields` go on top."""
    if isinstance(request, Request):
        return Request(**{**dict(request), **fields}) if fields else request
    if isinstance(request, str):
        request = {"messages": [{"role": "user", "content": request}]}
    if request is not None and not (isinstance(request, Mapping) and all(isinstance(k, str) for k in request)):
        raise InvalidRequest(f"a request is an omni.Request, a dict or a string, not {type(request).__name__}")
    return Request(**{**(request or {}), **fields})


def transcribed(messages: Sequence[dict[str, Any]], transcripts: Iterable[str] = ()) -> list[dict[str, Any]]:
    """A thinker's `messages`, each with its content as one string, in which a clip's transcript stands for the clip."""
    heard = iter(transcripts)

    def words(part: dict[str, Any]) -> str:
        text = part["text"] if part["type"] == "text" else next(heard, None)
        if text is None:
            problem = f"'messages' has a part of type {quote(part['type'])}, and 'transcripts' has nothing for it"
            raise InvalidRequest(
                f"{problem}; the listener must emit one for each clip, and this stage must take them", "inputs"
            )
        return text

    return [turn | {"content": "\n".join(filter(None, map(words, turn["content"])))} for turn in with_parts(messages)]


def with_parts(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """A stage's `messages`, each with its content as a list of parts."""
    turns = []
    for turn in messages:
        content = turn.get("content") if isinstance(turn, dict) else None
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not (isinstance(parts, list) and all(map(_is_part, parts))):
            shape = "a dict whose content is a string or a list of parts"
            raise InvalidRequest(f"each of 'messages' must be {shape}, not {quote(turn)}", "inputs")
        turns.append(turn | {"content": parts})
    return turns


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(part.get("text"), str) if kind == "text" else isinstance(kind, str)
