"""What `session.start` may say."""

from typing import Any, Literal

from pydantic import Field, field_validator

from deployments.http.bodies import Json, Strict
from deployments.openai.parameters import Voice
from deployments.openai.realtime.settings import AudioFormat

MAX_ITEMS = 128


class _Output(Strict):
    voice: Voice | None = None


class _Audio(Strict):
    format: AudioFormat = AudioFormat()
    output: _Output = _Output()


class _Delegation(Strict):
    """The model never delegates, so a client's own backend is simply not asked."""

    type: Literal["client"]
    acknowledgement_delay_ms: int | None = None


class _Part(Strict):
    type: Literal["input_text", "output_text", "text"] = "text"
    text: str


class _Message(Strict):
    type: Literal["message"] = "message"
    role: Literal["developer", "user", "assistant"]
    content: list[_Part] = Field(max_length=16)
    id: str | None = None
    status: Literal["incomplete", "completed"] | None = None


class LiveSettings(Strict):
    model: str | None = None
    instructions: str = ""
    audio: _Audio = _Audio()
    input: list[_Message] = Field([], max_length=MAX_ITEMS)
    speech_eagerness: Literal["low", "medium", "high"] | None = None
    delegation: _Delegation | None = None
    store: Literal[False] = False
    safety_identifier: str | None = None
    # Ours, as in chat.
    seed: int | None = None
    sampling: dict[str, dict[str, Any]] = {}

    @field_validator("delegation", mode="before")
    @classmethod
    def _only_to_the_client(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") != "client":
            raise ValueError("only the type client is supported; for tools, use /v1/realtime")
        return value

    def describe(self) -> Json:
        audio = self.audio.model_dump(exclude_none=True)
        audio["format"]["rate"] = self.audio.format.sample_rate
        return self.model_dump(include={"instructions", "speech_eagerness", "delegation", "store"}) | {"audio": audio}
