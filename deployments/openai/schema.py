"""The body of POST /v1/chat/completions, as an omni.Request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

import omni
from deployments import voice
from deployments.http.bodies import Json, Strict, objects_in, validated, without_nulls
from deployments.openai.parameters import Effort, Verbosity, Voice, reasoning_of, warn_ignored
from omni.errors import quote
from omni.types.request import MAX_MESSAGES, MEDIA_INPUTS, PLAIN_FIELDS

PCM_FORMATS = ("pcm16", "pcm")
# The parts that carry their data. omni.Request also takes paths, which a remote caller must never reach.
_WIRE_PARTS = ("text", "input_audio", "audio_url", "image_url", "video_url")
# Keys of the body that omni.Request takes and validates as they are.
_REQUEST_KEYS = PLAIN_FIELDS | voice.Cloning.model_fields.keys()
_REQUEST_KEYS |= {"seed", "voice", "sampling", "tools", "controller", "stream_step", "timeout", "live", "cache_salt"}
_THINKER_KEYS = ("min_tokens", "ignore_eos", "stop_token_ids")  # vLLM's, which omni.Request has under `sampling`
_IGNORED_KEYS = frozenset(  # these cannot change a reply
    ["user", "metadata", "prediction", "service_tier", "safety_identifier",
     "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"]
)  # fmt: skip
# vLLM-Omni's clients send these for every stage, also those that sample no token.
_TOKEN_KEYS = {"temperature", "top_k", "top_p", "repetition_penalty", "max_tokens", *_THINKER_KEYS}


class _AudioOptions(Strict):
    voice: Voice | None = None
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16", "pcm"] | None = None


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _MediaOptions(Strict):
    use_audio_in_video: bool | None = None


class _TemplateOptions(Strict):
    enable_thinking: bool | None = None


class _ChatBody(Strict):
    model: str | None = None
    messages: list[Json] = Field(min_length=1, max_length=MAX_MESSAGES)
    modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1, max_length=2)
    audio: _AudioOptions = _AudioOptions()
    stream: bool = False
    store: bool = True
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: int | None = Field(None, ge=1)
    mm_processor_kwargs: _MediaOptions = _MediaOptions()
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    sampling_params_list: list[Json] = Field([], max_length=16)
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None


@dataclass(frozen=True)
class ChatParams:
    request: omni.Request
    model: str
    stream: bool
    include_usage: bool
    audio_format: str | None  # None for a reply without speech
    warnings: list[str]
    store: bool  # whether a later request may name a spoken reply


def parse_chat(
    data: Json, pipeline: omni.Pipeline, transcripts: Mapping[str, str], streams_files: bool = False
) -> ChatParams:
    """`transcripts` are those of the earlier replies that the messages name by `audio.id`."""
    data = {key: value for key, value in without_nulls(data).items() if key not in _IGNORED_KEYS}
    fields = {key: data.pop(key) for key in _REQUEST_KEYS if key in data}
    thinker_sampling = {key: data.pop(key) for key in _THINKER_KEYS if key in data}
    body = validated(_ChatBody, data)
    validated(voice.Cloning, {"ref_audio": fields.get("ref_audio")})

    model = pipeline.config.served_name
    if body.model and body.model != model and body.model in pipeline.adapters:  # as in vLLM
        model = body.model
        _set_alias(fields, "adapter", "model", model)
    audio_format = _audio_format(body, streams_files)

    reasoning, warnings = reasoning_of(pipeline, body.reasoning_effort, "reasoning_effort")
    warnings += warn_ignored(pipeline, {"verbosity": body.verbosity})
    _set_alias(fields, "voice", "audio.voice", body.audio.voice)
    _set_alias(fields, "max_tokens", "max_completion_tokens", body.max_completion_tokens)
    _set_alias(fields, "reasoning", "chat_template_kwargs.enable_thinking", body.chat_template_kwargs.enable_thinking)
    if isinstance(reasoning, str) and fields.get("reasoning") is (reasoning != "minimal"):
        del fields["reasoning"]  # the level agrees with the flag, and says more
    _set_alias(fields, "reasoning", "reasoning_effort", reasoning)
    _set_alias(fields, "sampling", "sampling_params_list", by_stage(body.sampling_params_list, pipeline.graph) or None)

    request = omni.Request(
        messages=[_message(message, index, transcripts) for index, message in enumerate(body.messages)],
        modalities=["text", "audio"] if audio_format else ["text"],  # speech comes with its transcript
        **fields,
    )
    thinker_sampling |= body.mm_processor_kwargs.model_dump(exclude_none=True)
    if thinker_sampling:
        thinker_sampling |= request.sampling.get("thinker", {})
        request = request.model_copy(update={"sampling": request.sampling | {"thinker": thinker_sampling}})
    include_usage = bool(body.stream_options.include_usage)
    return ChatParams(request, model, body.stream, include_usage, audio_format, warnings, body.store)


def _audio_format(body: _ChatBody, streams_files: bool) -> str | None:
    """OpenAI streams only PCM. With `streams_files`, each chunk may be a file in any format, as in vLLM-Omni."""
    if "audio" not in body.modalities:
        if "audio" in body.model_fields_set:
            problem = 'audio is set, but modalities lacks "audio"; add it or remove audio'
            raise omni.InvalidRequest(problem, "modalities")
        return None
    format = body.audio.format or ("pcm16" if body.stream else "wav")
    if body.stream and format not in PCM_FORMATS and not streams_files:
        raise omni.InvalidRequest(f"streamed audio is pcm16, not {format}; set audio.format", "audio.format")
    return format


def _set_alias(fields: Json, name: str, alias: str, value: Any) -> None:
    """Set a field that the body has under another name."""
    if value is not None and fields.setdefault(name, value) != value:
        raise omni.InvalidRequest(f"{name} and {alias} disagree; send one of them", alias)


def by_stage(entries: list[Json], graph: omni.Graph) -> dict[str, Json]:
    """vLLM-Omni's list starts at the thinker. Keys that can change nothing in their stage are left out."""
    names = list(graph.stages)
    if graph.roles["thinker"] in names:
        names = names[names.index(graph.roles["thinker"]) :]
    if len(entries) > len(names):
        problem = f"sampling_params_list has {len(entries)} entries; it takes one each for {', '.join(names)}"
        raise omni.InvalidRequest(problem, "sampling_params_list")
    sampling = {}
    for name, entry in zip(names, entries, strict=False):
        ignored = {"detokenize"}
        if name != names[0]:
            ignored |= _TOKEN_KEYS - graph.stages[name].sampling.model_fields.keys()
        sampling[name] = {key: value for key, value in entry.items() if key not in ignored}
    return sampling


def audio_ids(messages: Any) -> list[str]:
    """Of the earlier spoken replies that the messages name."""
    audios = objects_in([message.get("audio") for message in objects_in(messages)[:MAX_MESSAGES]])
    return [audio["id"] for audio in audios if isinstance(audio.get("id"), str)]


def _message(message: Json, index: int, transcripts: Mapping[str, str]) -> Json:
    message = {key: value for key, value in message.items() if key == "content" or value not in (None, [])}
    if message.get("role") == "assistant":
        _strip_reply(message, index, transcripts)
    if isinstance(message.get("content"), list):
        for part in message["content"]:
            kind = part.get("type") if isinstance(part, dict) else None
            fetched = kind in list(MEDIA_INPUTS) and isinstance(part.get(kind), bytes)  # JSON cannot hold bytes
            if kind not in _WIRE_PARTS and not fetched:
                problem = f"parts of type {quote(kind)} are not supported; use {', '.join(_WIRE_PARTS)}"
                raise omni.InvalidRequest(problem, f"messages.{index}.content")
    return message


def _strip_reply(message: Json, index: int, transcripts: Mapping[str, str]) -> None:
    """Clients send an earlier reply back as they got it. Only its text and tool calls go into the prompt."""
    # The SDK's own additions.
    message.pop("parsed", None)
    for function in objects_in([call.get("function") for call in objects_in(message.get("tool_calls"))]):
        function.pop("parsed_arguments", None)

    for part in objects_in(message.get("content")):
        if part.get("type") == "refusal":
            part.update(type="text", text=part.pop("refusal", None))
    refusal = message.pop("refusal", None)
    reasoning = [message.pop(key) for key in ("reasoning", "reasoning_content") if key in message]
    if refusal and not message.get("content"):
        message["content"] = refusal
    if isinstance(message.get("audio"), dict):
        audio = message.pop("audio")
        message["content"] = message.get("content") or audio.get("transcript") or transcripts.get(str(audio.get("id")))
        if message["content"] is None and not message.get("tool_calls"):
            problem = f"no reply with the audio id {quote(audio.get('id'))} is kept"
            fix = "send its transcript as the message's content"
            raise omni.InvalidRequest(f"{problem}; {fix}", f"messages.{index}.audio")
    elif reasoning and message.get("content") is None:  # it was cut off while it thought
        message["content"] = ""
