"""Parameters that several routes share. One that cannot change a request's meaning may be ignored, with a warning."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

import omni
from deployments import voice
from deployments.http.bodies import Strict
from omni.types.sampling import Effort

Verbosity = Literal["low", "medium", "high"]
IF_SET = Field(exclude_if=lambda value: value is None)  # for a setting that is shown back only once it is used
_Language = Annotated[str, Field(pattern=r"^[A-Za-z-]{0,16}$")]
_Keyword = Annotated[str, Field(max_length=256)]


def _voice_name(value: Any) -> Any:
    """OpenAI's clients send a custom voice as {"id": NAME}."""
    return value["id"] if isinstance(value, dict) and value.keys() == {"id"} else value


Voice = Annotated[str, BeforeValidator(_voice_name)]


class TranscriptionParams(Strict):
    """What helps to transcribe a recording."""

    model: str | None = None
    language: _Language | None = None
    prompt: str | None = Field(None, max_length=4096)
    languages: Annotated[Annotated[list[_Language], Field(max_length=128)] | None, IF_SET] = None
    keywords: Annotated[Annotated[list[_Keyword], Field(max_length=128)] | None, IF_SET] = None

    @property
    def _context(self) -> str:
        """Whisper reads its prompt as the text before the recording, and spells as that does."""
        return " ".join(filter(None, [self.prompt, ", ".join(self.keywords or ())]))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self._context) > 4096:
            raise ValueError("prompt and keywords have over 4096 characters together; send fewer")
        return self

    def request(self, pipeline: omni.Pipeline, audio: Any, translate: bool = False) -> omni.Request:
        languages = self.languages or ()
        return voice.transcription_request(pipeline, audio, self.language, self._context, translate, languages)


def warn_ignored(pipeline: omni.Pipeline, hints: dict[str, Any]) -> list[str]:
    """A warning for each of these that is set."""
    served = pipeline.config.served_name
    return [f"{name} was not followed: {served} has no such setting" for name, value in hints.items() if value]


def reasoning_of(pipeline: omni.Pipeline, effort: Effort | None, name: str) -> tuple[bool | Effort | None, list[str]]:
    """A request's `reasoning`, and warnings. Most thinkers can only be told whether to think."""
    if effort is None:
        return None, []
    if effort == "none" or not voice.takes(pipeline, "thinker", "reasoning"):
        return False, warn_ignored(pipeline, {name: effort != "none"})
    setting = pipeline.graph[pipeline.graph.roles["thinker"]].sampling.model_fields["reasoning"]
    if Effort in get_args(setting.annotation):
        return effort, []
    thinks = effort != "minimal"
    return thinks, [f"{name} has no levels here, so {effort} was taken as reasoning: {str(thinks).lower()}"]
