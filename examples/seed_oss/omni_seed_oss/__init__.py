"""A family of your own: Seed-OSS as the thinker, with lite's ears and voice. This part runs before any weight loads."""

from functools import partial

import omni
from omni.models import THINKER_OUTPUTS, ThinkerSettings, check_supported, hub, language_model_parameters, weight_bytes


def build(config: omni.Config) -> omni.Graph:
    settings = config.stage("thinker")
    source = (settings.model or config.model, settings.revision)
    described = hub.read_config(*source)
    check_supported(source[0], described | {"model_type": "llama"})  # its arithmetic is Llama's
    thinker = omni.StageSpec(
        name="thinker",
        load=partial(_load, source),
        fetch=partial(hub.fetch_checkpoint, *source),
        inputs={"messages": omni.Port("list"), "transcripts": omni.Port("list", optional=True)},
        outputs=THINKER_OUTPUTS,
        sampling=omni.TextSampling,
        settings=ThinkerSettings,
        size=weight_bytes(language_model_parameters(described), settings.dtype),
    )
    others = {name: stage for name, stage in config.stages.items() if name != "thinker"}
    return omni.load("lite", config.model_copy(update={"stages": others})).replace("thinker", thinker)


def _load(source: tuple[str, str | None], context: omni.StageContext) -> omni.Stage:
    from omni_seed_oss.thinker import SeedOssThinker  # only the stage's own process imports torch

    return SeedOssThinker(context, hub.fetch_checkpoint(*source))
