"""What a request may set for the stages that have settings of their own."""

from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from omni import Request, Sampling, TextSampling


class ListenerSampling(Sampling):
    language: str = Field("", max_length=16)  # by default it is recognised
    prompt: str = Field("", max_length=4096)  # earlier text, or names to spell right
    exact: bool = False  # always encode all of the padding
    translate: bool = False  # write English, whatever is spoken
    languages: list[Annotated[str, Field(max_length=16)]] = Field([], max_length=128)  # to recognise it among


class SpeechSampling(Sampling):
    temperature: float = Field(1.0, ge=0, le=2)  # scales the voice's own noise; 0 gives the same speech for any seed
    speed: float = Field(1.0, ge=0.25, le=4)
    normalize: bool = True  # say numbers, dates, units and symbols as a person would
    check_scripts: bool = False  # refuse a text that is given whole if it has a script that no voice reads
    skip_scripts: bool = False  # leave such a script out with a warning, even so


class VisionSampling(Sampling):
    detail: Literal["auto", "low", "high"] = "auto"  # for a picture that names none
    max_frames: int = Field(8, ge=1, le=128)  # of one video


# What OpenAI's chat API has of a thinker's settings, and the few that its imitators agree on.
SENT_ON = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "repetition_penalty", "max_tokens",
           "stop", "logit_bias", "response_format")  # fmt: skip
TOOL_SETTINGS = ("tool_choice", "parallel_tool_calls")
_FIELDS: dict[str, Any] = {name: (each.annotation, each) for name, each in TextSampling.model_fields.items()}
_FIELDS["reasoning"] = (Request.model_fields["reasoning"].annotation, None)  # with its levels
EndpointSampling = create_model(
    "EndpointSampling",
    __base__=Sampling,
    **{name: _FIELDS[name] for name in (*SENT_ON, *TOOL_SETTINGS, "reasoning", "spoken")},
)
