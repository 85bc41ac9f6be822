"""The body of POST /v1/chat/completions, as an omni.Request."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

import omni
from deployments.openai.errors import unknown_model
from omni.errors import explain, quote
from omni.request import MAX_MESSAGES

# The parts that carry their data. omni.Request also takes paths, which a remote caller must never reach.
_WIRE_PARTS = ("text", "input_audio", "audio_url", "image_url", "video_url")
_PASSED_ON = frozenset(
    ["temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty", "presence_penalty",
     "max_tokens", "stop", "seed", "voice", "sampling", "n", "beam_width", "logprobs", "top_logprobs",
     "tools", "tool_choice", "parallel_tool_calls", "controller", "stream_step"]
)  # fmt: skip
_INERT = frozenset(  # these cannot change a reply
    ["user", "metadata", "store", "service_tier", "safety_identifier",
     "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"]
)  # fmt: skip
_OFF: dict[str, Any] = {  # features that we lack, with the value that does not ask for them
    "logit_bias": {},
    "response_format": {"type": "text"},
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _VoiceId(_Strict):
    id: str


class _AudioOptions(_Strict):
    voice: str | _VoiceId | None = None
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"] | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _MediaOptions(_Strict):
    use_audio_in_video: bool


class _Body(_Strict):
    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1, max_length=2)
    audio: _AudioOptions | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: int | None = Field(None, ge=1)
    mm_processor_kwargs: _MediaOptions | None = None
    sampling_params_list: list[dict[str, Any]] = Field([], max_length=16)


@dataclass(frozen=True)
class ChatCall:
    request: omni.Request
    model: str
    stream: bool
    include_usage: bool
    audio_format: str | None  # None for a reply without speech


def parse_chat(data: Any, served: str, stages: list[str]) -> ChatCall:
    if not isinstance(data, dict):
        raise omni.InvalidRequest("the request body must be a JSON object")
    data = {key: value for key, value in data.items() if value is not None and key not in _INERT}
    for key, off in _OFF.items():
        if data.pop(key, off) != off:
            raise omni.InvalidRequest(f"{key} is not supported; remove it", key, "unsupported_parameter")
    fields = {key: data.pop(key) for key in _PASSED_ON & data.keys()}
    try:
        body = _Body.model_validate(data)
    except ValidationError as error:
        raise omni.InvalidRequest(*explain(error)) from None
    if body.model not in (None, served):
        raise unknown_model(str(body.model), served)

    audio = body.audio or _AudioOptions()
    audio_format = (audio.format or ("pcm16" if body.stream else "wav")) if "audio" in body.modalities else None
    if body.audio and not audio_format:
        raise omni.InvalidRequest('audio is set, but modalities lacks "audio"; add it or remove audio', "modalities")
    if body.stream and audio_format not in (None, "pcm16"):
        raise omni.InvalidRequest(f"streamed audio is pcm16, not {audio_format}; set audio.format", "audio.format")
    _alias(fields, "voice", "audio.voice", audio.voice.id if isinstance(audio.voice, _VoiceId) else audio.voice)
    _alias(fields, "max_tokens", "max_completion_tokens", body.max_completion_tokens)
    _alias(fields, "sampling", "sampling_params_list", _by_stage(body.sampling_params_list, stages) or None)
    request = omni.Request(
        messages=[_message(message, i) for i, message in enumerate(body.messages)],
        modalities=["text", "audio"] if audio_format else ["text"],  # speech comes with its transcript
        **fields,
    )
    if body.mm_processor_kwargs:
        thinker = request.sampling.get("thinker", {}) | body.mm_processor_kwargs.model_dump()
        request = request.model_copy(update={"sampling": request.sampling | {"thinker": thinker}})
    return ChatCall(request, served, body.stream, bool(body.stream_options.include_usage), audio_format)


def _alias(fields: dict[str, Any], name: str, other: str, value: Any) -> None:
    if value is not None and fields.setdefault(name, value) != value:
        raise omni.InvalidRequest(f"{name} and {other} disagree; send one of them", other)


def _by_stage(entries: list[dict[str, Any]], stages: list[str]) -> dict[str, dict[str, Any]]:
    """vLLM-Omni's list starts at the thinker."""
    names = stages[stages.index("thinker") :] if "thinker" in stages else stages
    if len(entries) > len(names):
        message = f"sampling_params_list has {len(entries)} entries; it takes one each for {', '.join(names)}"
        raise omni.InvalidRequest(message, "sampling_params_list")
    return dict(zip(names, entries, strict=False))


def _message(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Clients send earlier replies back as they got them, with empty fields and the audio."""
    message = {key: value for key, value in message.items() if key == "content" or value not in (None, [])}
    if message.get("role") == "assistant" and isinstance(message.get("audio"), dict):
        message["content"] = message.get("content") or message["audio"].get("transcript")
        if not (message["content"] or message.get("tool_calls")):
            problem = "earlier audio is not kept by its id; send its transcript as the message's content"
            raise omni.InvalidRequest(problem, f"messages.{index}.audio")
        del message["audio"]
    content, calls = message.get("content"), message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call["function"].pop("parsed_arguments", None)  # the SDK's own addition
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _WIRE_PARTS:
            problem = f"parts of type {quote(kind)} are not supported; use {', '.join(_WIRE_PARTS)}"
            raise omni.InvalidRequest(problem, f"messages.{index}.content")
    return message
