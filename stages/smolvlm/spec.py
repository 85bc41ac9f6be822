"""vision -> thinker. Each stage's module is imported only where that stage runs."""

from dataclasses import replace
from functools import partial

from omni import Config, Port, Stage, StageContext, StageSpec
from omni.models import KernelSettings, decoder_parameters, hub, text_thinker_spec, weight_bytes
from stages.smolvlm.settings import VisionSampling


def specs(config: Config, model: str) -> list[StageSpec]:
    revision = config.stage("thinker").revision
    checkpoint = hub.read_config(model, revision)
    optional = Port("list", optional=True)
    vision = StageSpec(
        name="vision",
        load=partial(_load_vision, model, revision),
        inputs={"images": optional, "details": optional, "videos": optional},
        outputs={"image_embeds": Port("dict")},
        sampling=VisionSampling,
        settings=KernelSettings,
        size=weight_bytes(decoder_parameters(checkpoint["vision_config"]), config.stage("vision").dtype),
        working=200_000_000,
    )
    decoder = checkpoint | {"model_type": "llama"} | checkpoint["text_config"]
    load = partial(_load_thinker, model, revision, config.system_prompt)
    thinker = text_thinker_spec(config, model, load, decoder, "model.text_model.")
    inputs = {**thinker.inputs, "image_embeds": Port("dict", optional=True), "soundtracks": optional}
    return [vision, replace(thinker, inputs=inputs)]


def _load_vision(model: str, revision: str | None, context: StageContext) -> Stage:
    from stages.smolvlm.encoder import SmolVLMEncoder

    return SmolVLMEncoder(context, hub.fetch_checkpoint(model, revision, needed=["preprocessor_config.json"]))


def _load_thinker(model: str, revision: str | None, system_prompt: str | None, context: StageContext) -> Stage:
    from stages.smolvlm.thinker import SmolVLMThinker

    return SmolVLMThinker(context, hub.fetch_checkpoint(model, revision), system_prompt)
