"""encoder -> thinker -> codec. The thinker feeds itself its own codes, so the graph has no cycle."""

from functools import partial

from pydantic import Field

from omni import Config, Graph, Port, Sampling, Stage, StageContext, StageSpec
from omni.models import FrameSettings, KernelSettings, ring_tokens, weight_bytes
from stages import mimi
from stages.moshi.checkpoint import Checkpoint

MAX_TOP_K = 256
PREFILL_CHUNK = 32  # rows of a prompt in a step, beside the calls that are under way


class MoshiSettings(FrameSettings, KernelSettings):
    kv_cache_mb: float | None = Field(None, gt=0, le=1 << 20)


class MoshiSampling(Sampling):
    temperature: float = Field(0.7, ge=0, le=10)  # of the text
    top_k: int = Field(25, ge=1, le=MAX_TOP_K)
    audio_temperature: float | None = Field(None, ge=0, le=10)  # 0.8, or 0 if the text's is
    audio_top_k: int = Field(250, ge=1, le=MAX_TOP_K)


class PersonaSampling(MoshiSampling):
    instructions: str | None = Field(None, max_length=8192)  # its role; by default the config's system prompt


def ring_bytes(checkpoint: Checkpoint, dtype: str | None) -> int:
    """Of one call's keys and values."""
    tokens = ring_tokens(checkpoint.window, PREFILL_CHUNK)
    return weight_bytes(tokens * checkpoint.num_layers * 2 * checkpoint.dim, dtype)


def build(config: Config) -> Graph:
    settings = config.settings("thinker", MoshiSettings)
    checkpoint = Checkpoint.read(settings.model or config.model, settings.revision)
    encoder, codec = mimi.specs(config, checkpoint.mimi, Sampling)
    cache = settings.max_batch * ring_bytes(checkpoint, settings.dtype)
    frames = {"codes": mimi.CODES, "step_seconds": mimi.STEP_SECONDS}
    thinker = StageSpec(
        name="thinker",
        load=partial(_load, checkpoint, config.system_prompt),
        fetch=checkpoint.fetch,
        inputs=frames,
        outputs=frames | {"text": Port("text", detailed=True)},
        sampling=PersonaSampling if checkpoint.has_prompt else MoshiSampling,
        settings=MoshiSettings,
        voices=tuple(checkpoint.voices()),
        duplex=True,
        size=weight_bytes(checkpoint.parameters, settings.dtype),
        working=500_000_000,
        cache=cache,
        max_cache=cache,
    )
    return Graph([encoder, thinker, codec], outputs=["text", "audio"])


def _load(checkpoint: Checkpoint, system_prompt: str | None, context: StageContext) -> Stage:
    from stages.moshi.thinker import MoshiThinker

    return MoshiThinker(context, checkpoint, system_prompt)
