"""What a request may set for a stage. Each stage names one of these models, or its own."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from omni.config import MAX_WIDTH, Strict
from omni.types.formats import LogitBias, ResponseFormat, ToolChoice

MAX_TOKENS = 1 << 20
MAX_STOP_LENGTH = 256


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Seed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
Temperature = Annotated[float, Field(ge=0, le=10)]
TopK = Annotated[int, Field(ge=-1, le=1 << 31)]  # 0 and -1 both mean no limit
TopP = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=10)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # of reasoning
Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=16),
    BeforeValidator(_as_list),
]


class Sampling(Strict):
    seed: Seed | None = None


class TokenSampling(Sampling):
    """For any autoregressive stage."""

    temperature: Temperature = 0.0  # 0 is greedy
    top_k: TopK = 0
    top_p: TopP = 1.0
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    max_tokens: TokenCount | None = None
    min_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    forced_tokens: list[Annotated[int, Field(ge=0)]] = Field([], max_length=MAX_TOKENS)  # the reply's start
    # Without max_tokens, a long prompt leaves a short reply. This refuses it instead, once less than the default
    # limit and less than a quarter of the context is left.
    keep_room: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less would overflow


class TextSampling(TokenSampling):
    stop: Stop = Field([])
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=256)
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    n: Width = 1
    beam_width: Width = 1
    length_penalty: float = Field(1.0, ge=-4, le=4)  # a beam is ranked by its log-probability / length ** this
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: bool | None = None  # whether to think first, where the chat template can say so
    spoken: bool = False  # the pipeline sets it for a reply that will be; a <think> block then comes apart
    score_turn_end: bool = False  # give no reply, but the log-probability that the last message ends where it does
    response_format: ResponseFormat | None = None
    logit_bias: LogitBias = {}
    adapter: str | None = None  # a request gives its name, and the stage gets its hub id or folder

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self
