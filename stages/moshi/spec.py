"""encoder -> thinker -> codec. The thinker feeds itself its own codes, so the graph has no cycle."""

from functools import partial

from omni import Config, ConfigError, Graph, Port, Sampling, Stage, StageContext, StageSpec
from omni.models import weight_bytes
from stages import mimi
from stages.moshi.checkpoint import Checkpoint
from stages.moshi.settings import MoshiSampling, MoshiSettings, PersonaSampling


def build(config: Config) -> Graph:
    settings = config.settings("thinker", MoshiSettings)
    checkpoint = Checkpoint.read(settings.model or config.model, settings.revision)
    if config.system_prompt and not checkpoint.has_prompt:
        raise ConfigError(f"{checkpoint.model} takes no system_prompt; remove it, or use PersonaPlex")
    encoder, codec = mimi.specs(config, checkpoint.mimi, Sampling)
    cache = settings.max_batch * checkpoint.ring_bytes(settings.dtype)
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
