"""The body of POST /v1/chat/completions, as an omni.Request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

import omni
from deployments import voice
from deployments.http.bodies import Strict, validated, without_nulls
from deployments.openai.parameters import Effort, Verbosity, thinking, warn_ignored
from omni.errors import quote
from omni.types.request import MAX_MESSAGES, MEDIA_INPUTS, PLAIN_FIELDS

# The parts that carry their data. omni.Request also takes paths, which a remote caller must never reach.
_WIRE_PARTS = ("text", "input_audio", "audio_url", "image_url", "video_url")
_THINKER_ONLY = ("min_tokens", "ignore_eos", "stop_token_ids")  # vLLM's, which omni.Request has under `sampling`
# vLLM-Omni's clients send these for every stage, also those that choose no token.
_TOKEN_KEYS = frozenset(
    ["temperature", "top_k", "top_p", "repetition_penalty", "max_tokens", "min_tokens", "stop_token_ids", "ignore_eos"]
)
_PASSED_ON = PLAIN_FIELDS | {"seed", "voice", "sampling", "tools", "controller", "stream_step", "timeout", "live"}
_PASSED_ON |= voice.Cloning.model_fields.keys()
_INERT = frozenset(  # these cannot change a reply
    ["user", "metadata", "prediction", "service_tier", "safety_identifier",
     "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"]
)  # fmt: skip


class VoiceId(Strict):
    id: str


class _AudioOptions(Strict):
    voice: str | VoiceId | None = None
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16", "pcm"] | None = None


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _MediaOptions(Strict):
    use_audio_in_video: bool | None = None


class _TemplateOptions(Strict):
    enable_thinking: bool | None = None


class _Body(Strict):
    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1, max_length=2)
    audio: _AudioOptions | None = None
    stream: bool = False
    store: bool = True
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: int | None = Field(None, ge=1)
    mm_processor_kwargs: _MediaOptions | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    sampling_params_list: list[dict[str, Any]] = Field([], max_length=16)
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None


@dataclass(frozen=True)
class ChatCall:
    request: omni.Request
    model: str
    stream: bool
    include_usage: bool
    audio_format: str | None  # None for a reply without speech
    warnings: Sequence[str] = ()
    store: bool = True  # whether a later request may name a spoken reply


def parse_chat(data: Any, pipeline: omni.Pipeline, earlier: Mapping[str, str], any_format: bool = False) -> ChatCall:
    """`earlier` has the words of the replies that the messages name by `audio.id`."""
    served = pipeline.config.served_name
    data = {key: value for key, value in without_nulls(data).items() if key not in _INERT}
    fields = {key: data.pop(key) for key in _PASSED_ON & data.keys()}
    thinker = {key: data.pop(key) for key in _THINKER_ONLY if key in data}
    body = validated(_Body, data)
    validated(voice.Cloning, {"ref_audio": fields.get("ref_audio")})
    if body.model != served and body.model in adapters_of(pipeline):  # as in vLLM
        _alias(fields, "adapter", "model", served := str(body.model))
    else:
        voice.check_model(pipeline, body.model)

    audio = body.audio or _AudioOptions()
    audio_format = (audio.format or ("pcm16" if body.stream else "wav")) if "audio" in body.modalities else None
    if body.audio and not audio_format:
        raise omni.InvalidRequest('audio is set, but modalities lacks "audio"; add it or remove audio', "modalities")
    if body.stream and audio_format not in (None, "pcm16", "pcm") and not any_format:
        raise omni.InvalidRequest(f"streamed audio is pcm16, not {audio_format}; set audio.format", "audio.format")
    _alias(fields, "voice", "audio.voice", audio.voice.id if isinstance(audio.voice, VoiceId) else audio.voice)
    _alias(fields, "max_tokens", "max_completion_tokens", body.max_completion_tokens)
    _alias(fields, "reasoning", "chat_template_kwargs.enable_thinking", body.chat_template_kwargs.enable_thinking)
    thinks, warnings = thinking(pipeline, body.reasoning_effort, "reasoning_effort")
    if isinstance(thinks, str) and fields.get("reasoning") is (thinks != "minimal"):  # the level says as much
        del fields["reasoning"]
    _alias(fields, "reasoning", "reasoning_effort", thinks)
    warnings += warn_ignored(pipeline, {"verbosity": body.verbosity})
    _alias(fields, "sampling", "sampling_params_list", by_stage(body.sampling_params_list, pipeline.graph) or None)
    request = omni.Request(
        messages=[_message(message, i, earlier) for i, message in enumerate(body.messages)],
        modalities=["text", "audio"] if audio_format else ["text"],  # speech comes with its transcript
        **fields,
    )
    if thinker := thinker | (
        body.mm_processor_kwargs.model_dump(exclude_none=True) if body.mm_processor_kwargs else {}
    ):
        thinker |= request.sampling.get("thinker", {})
        request = request.model_copy(update={"sampling": request.sampling | {"thinker": thinker}})
    include_usage = bool(body.stream_options.include_usage)
    return ChatCall(request, served, body.stream, include_usage, audio_format, warnings, body.store)


def adapters_of(pipeline: omni.Pipeline) -> list[str]:
    return list(pipeline.adapters)


def _alias(fields: dict[str, Any], name: str, other: str, value: Any) -> None:
    if value is not None and fields.setdefault(name, value) != value:
        raise omni.InvalidRequest(f"{name} and {other} disagree; send one of them", other)


def by_stage(entries: list[dict[str, Any]], graph: omni.Graph) -> dict[str, dict[str, Any]]:
    """vLLM-Omni's list starts at the thinker. Keys that can change nothing in their stage are left out."""
    stages = list(graph.stages)
    thinker = graph.roles["thinker"]
    names = stages[stages.index(thinker) :] if thinker in stages else stages
    if len(entries) > len(names):
        message = f"sampling_params_list has {len(entries)} entries; it takes one each for {', '.join(names)}"
        raise omni.InvalidRequest(message, "sampling_params_list")
    sampling: dict[str, dict[str, Any]] = {}
    for name, entry in zip(names, entries, strict=False):
        inert = {"detokenize"} | (_TOKEN_KEYS - graph.stages[name].sampling.model_fields.keys() if sampling else set())
        sampling[name] = {key: value for key, value in entry.items() if key not in inert}
    return sampling


def audio_ids(messages: Any) -> list[str]:
    audio = [each.get("audio") for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    return [each["id"] for each in audio[:MAX_MESSAGES] if isinstance(each, dict) and isinstance(each.get("id"), str)]


def _keep_words(message: dict[str, Any]) -> None:
    """Of an assistant's turn. A refusal is what it said, and templates leave earlier thinking out."""
    message.pop("parsed", None)  # the SDK's own addition
    thoughts = [message.pop(key) for key in ("reasoning", "reasoning_content") if key in message]
    refusal = message.pop("refusal", None)
    content = message.get("content")
    if isinstance(content, list):
        refused = [part for part in content if isinstance(part, dict) and part.get("type") == "refusal"]
        for part in refused:
            part.update(type="text", text=part.pop("refusal", None))
    if refusal and not content:
        message["content"] = refusal
    elif thoughts and content is None and "audio" not in message:  # it was cut off while it thought
        message["content"] = ""


def _message(message: dict[str, Any], index: int, earlier: Mapping[str, str]) -> dict[str, Any]:
    """Clients send earlier replies back as they got them, with empty fields and the audio."""
    message = {key: value for key, value in message.items() if key == "content" or value not in (None, [])}
    if message.get("role") == "assistant":
        _keep_words(message)
    if message.get("role") == "assistant" and isinstance(message.get("audio"), dict):
        name = message["audio"].get("id")
        message["content"] = message.get("content") or message["audio"].get("transcript") or earlier.get(str(name))
        if message["content"] is None and not message.get("tool_calls"):
            problem = f"no reply with the audio id {quote(name)} is kept; send its transcript as the message's content"
            raise omni.InvalidRequest(problem, f"messages.{index}.audio")
        del message["audio"]
    content = message.get("content")
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call["function"].pop("parsed_arguments", None)  # the SDK's own addition
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        fetched = kind in list(MEDIA_INPUTS) and isinstance(part.get(kind), bytes)  # JSON cannot hold bytes
        if kind not in _WIRE_PARTS and not fetched:
            problem = f"parts of type {quote(kind)} are not supported; use {', '.join(_WIRE_PARTS)}"
            raise omni.InvalidRequest(problem, f"messages.{index}.content")
    return message
