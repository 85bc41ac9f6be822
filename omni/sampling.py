"""What a request may set for a stage. Each stage names one of these models, or its own."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_TOKENS = 1 << 20


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Seed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
Temperature = Annotated[float, Field(ge=0, le=10)]
TopK = Annotated[int, Field(ge=-1, le=1 << 31)]  # 0 and -1 both mean no limit
TopP = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=10)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), BeforeValidator(_as_list)
]


class Sampling(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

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


class TextSampling(TokenSampling):
    stop: Stop = Field([])
