"""A session's settings, as clients send them and read them back."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

import omni
from deployments import voice
from deployments.http.bodies import Json, Strict, validated, without_nulls
from deployments.http.models import Models, chats
from deployments.openai.items import chat_tool, chat_tool_choice
from deployments.openai.parameters import IF_SET, Effort, TranscriptionParams, Voice, reasoning_of, warn_ignored
from omni.graph.sampling import merge_sampling
from omni.graph.voices import resolve_voice
from omni.media.incremental import PHONE_RATE, RATE
from omni.types.sampling import Seed, TokenCount

_IGNORED = ("id", "object", "expires_at", "tracing")  # clients send back what they were given
_REQUEST_KEYS = {"tools", "tool_choice", "parallel_tool_calls", "seed", "sampling", "controller", "cache_salt"}
_SWITCHES = ("transcription", "turn_detection", "noise_reduction", "idle_timeout_ms")  # that a null turns off


class AudioFormat(Strict):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(RATE, ge=8_000, le=192_000)  # OpenAI has only 24,000; a browser's microphone has its own

    @property
    def name(self) -> str:
        return self.type.removeprefix("audio/")

    @property
    def sample_rate(self) -> int:
        return self.rate if self.name == "pcm" else PHONE_RATE


class InputTranscription(TranscriptionParams):
    delay: Annotated[Effort | None, IF_SET] = None


class ServerVad(Strict):
    type: Literal["server_vad"] = "server_vad"
    threshold: float = Field(0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(300, ge=0, le=10_000)
    silence_duration_ms: int = Field(500, ge=0, le=10_000)
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: int | None = Field(None, ge=100, le=600_000)


class SemanticVad(Strict):
    type: Literal["semantic_vad"]
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True


TurnDetection = ServerVad | SemanticVad


class _NoiseReduction(Strict):
    type: Literal["near_field", "far_field"] | None = None
    strength: Annotated[float | None, IF_SET] = None


class _AudioInput(Strict):
    format: AudioFormat = AudioFormat()
    transcription: InputTranscription | None = None
    turn_detection: TurnDetection | None = ServerVad()
    noise_reduction: _NoiseReduction | None = None

    @field_validator("turn_detection", mode="before")
    @classmethod
    def _by_type(cls, value: Any) -> Any:
        """A union would report a mistake against both kinds, and under their class names."""
        kind = value.get("type", "server_vad") if isinstance(value, dict) else "server_vad"
        if kind not in ("server_vad", "semantic_vad"):
            raise ValueError("its type is server_vad or semantic_vad")
        shape = SemanticVad if kind == "semantic_vad" else ServerVad
        return None if value is None else shape.model_validate(value)


class _AudioOutput(Strict):
    format: AudioFormat = AudioFormat()
    voice: Voice | None = None
    speed: float = Field(1.0, ge=0.25, le=4)


class _AudioConfig(Strict):
    input: _AudioInput = _AudioInput()
    output: _AudioOutput = _AudioOutput()


class _Tool(Strict):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Annotated[bool | None, IF_SET] = None


class _NamedTool(Strict):
    type: Literal["function"]
    name: str


class _Reasoning(Strict):
    effort: Effort | None = None


class _TokenLimits(Strict):
    post_instructions: int | None = Field(None, ge=0)


class _Retention(Strict):
    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)
    token_limits: Annotated[_TokenLimits | None, IF_SET] = None


class SessionSettings(Strict):
    type: Literal["realtime", "transcription"] = "realtime"
    model: str | None = None
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(["audio"], min_length=1, max_length=2)
    audio: _AudioConfig = _AudioConfig()
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenCount | Literal["inf"] = "inf"
    truncation: Literal["auto", "disabled"] | _Retention = "auto"
    include: list[Literal["item.input_audio_transcription.logprobs"]] = Field([], max_length=16)
    reasoning: Annotated[_Reasoning | None, IF_SET] = None
    # Ours, as in chat.
    seed: Seed | None = None
    sampling: dict[str, dict[str, Any]] = {}
    controller: str | None = None
    cache_salt: Annotated[str | None, IF_SET] = None
    early_start: bool = True  # work on a turn from its first pause

    @field_validator("truncation", mode="before")
    @classmethod
    def _by_shape(cls, value: Any) -> Any:
        """A union would report an object's mistake against the strings."""
        return _Retention.model_validate(value) if isinstance(value, dict) else value

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def transcription_only(self) -> bool:
        return self.type == "transcription"

    @property
    def transcription(self) -> InputTranscription | None:
        """None if the client wants no transcripts."""
        return self.audio.input.transcription or (InputTranscription() if self.transcription_only else None)

    @property
    def retention(self) -> float | None:
        """The part of the turns that is kept when they no longer fit."""
        if isinstance(self.truncation, _Retention):
            return self.truncation.retention_ratio
        return 0.75 if self.truncation == "auto" else None

    def updated(self, changes: Any, pipeline: omni.Pipeline, param: str) -> Self:
        """Checked against the pipeline now, so that a mistake is answered where it is made."""
        changes = {key: value for key, value in without_nulls(changes, param).items() if key not in _IGNORED}
        audio = _merged(self.audio.model_dump(), changes.get("audio", {}))
        new = validated(type(self), self.model_dump() | changes | {"audio": audio}, f"{param}.")
        voice.check_model(pipeline, new.model)
        if param == "response" and (self.transcription_only or new.transcription_only):
            raise omni.InvalidRequest("a transcription session has no responses; set its type to realtime", "type")
        if new.audio.output.format.rate != RATE:
            raise omni.InvalidRequest(f"the output's rate is {RATE}", f"{param}.audio.output.format.rate")
        request = omni.Request(**new.request_fields(pipeline))
        resolve_voice(request.voice, pipeline.graph, pipeline.config)
        merge_sampling(request, pipeline.graph, pipeline.config)
        return new

    def has_controller(self, pipeline: omni.Pipeline) -> bool:
        return bool(self.controller or pipeline.config.controller)

    def describe(self, pipeline: omni.Pipeline) -> Json:
        """As the client reads them back."""
        body: Json = self.model_dump() | {"model": pipeline.config.served_name}
        if not self.audio.output.voice:
            body["audio"]["output"]["voice"] = resolve_voice(None, pipeline.graph, pipeline.config)
        for side in body["audio"].values():
            if side["format"]["type"] != "audio/pcm":
                del side["format"]["rate"]
        return body

    def session_body(self, session_id: str, pipeline: omni.Pipeline) -> Json:
        session: Json = self.describe(pipeline) | {"id": session_id, "object": "realtime.session"}
        if not self.transcription_only:
            return session
        common = {key: session[key] for key in ("id", "type", "include")}
        return common | {"object": "realtime.transcription_session", "audio": {"input": session["audio"]["input"]}}

    def request_fields(self, pipeline: omni.Pipeline) -> Json:
        """Of an omni.Request."""
        fields = self.model_dump(include=_REQUEST_KEYS)
        speed = self.audio.output.speed
        if speed != 1 and voice.takes(pipeline, "talker", "speed"):
            fields["sampling"].setdefault("talker", {}).setdefault("speed", speed)
        return fields | {
            "modalities": ["text", "audio"] if self.speaks else ["text"],
            "voice": self.audio.output.voice,
            "max_tokens": None if self.max_output_tokens == "inf" else self.max_output_tokens,
            "tools": [chat_tool(tool, "tools") for tool in fields["tools"]],
            "tool_choice": chat_tool_choice(fields["tool_choice"]),
            "reasoning": self._reasoning(pipeline)[0],
        }

    def warnings(self, pipeline: omni.Pipeline) -> list[str]:
        hints: Json = {
            "noise_reduction": self.audio.input.noise_reduction,
            "delay": self.transcription and self.transcription.delay,
            "truncation.token_limits": isinstance(self.truncation, _Retention) and self.truncation.token_limits,
            "include": self.include,
        }
        if self.transcription_only:
            hints |= {"instructions": self.instructions, "tools": self.tools}
        return warn_ignored(pipeline, hints) + self._reasoning(pipeline)[1]

    def _reasoning(self, pipeline: omni.Pipeline) -> tuple[bool | Effort | None, list[str]]:
        return reasoning_of(pipeline, self.reasoning.effort if self.reasoning else None, "reasoning.effort")


def first_settings(models: Models, query: Mapping[str, str], given: Json) -> tuple[omni.Pipeline, SessionSettings]:
    """Of a new session. `given` are those of its client secret, or of the request for a call."""
    pipeline = models.choose(given.get("model") or query.get("model"), chats)
    settings = SessionSettings(
        type="transcription" if query.get("intent") == "transcription" else "realtime",
        output_modalities=["audio" if "audio" in pipeline.graph.outputs else "text"],
    )
    voice.check_model(pipeline, query.get("model"))
    return pipeline, settings.updated(given, pipeline, "session") if given else settings


def _merged(old: Any, new: Any) -> Any:
    """An update names only what changes. A null turns a feature off, and leaves any other setting as it is."""
    if not isinstance(new, dict):
        return new
    old = old if isinstance(old, dict) else {}
    if "create_response" in old and new.get("type") not in (None, old["type"]):  # the other kind of turn detection
        old = {key: old[key] for key in ("create_response", "interrupt_response")}
    changes = {key: value for key, value in new.items() if value is not None or key in _SWITCHES}
    return old | {key: _merged(old.get(key), value) for key, value in changes.items()}
