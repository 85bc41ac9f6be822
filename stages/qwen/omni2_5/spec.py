"""The Qwen2.5-Omni pipeline."""

from omni import Stage, StageContext
from stages.qwen.omni.spec import Checkpoints, OmniFamily
from stages.qwen.omni2_5.settings import Token2WavSampling, speakers


def _load(checkpoints: Checkpoints, context: StageContext) -> Stage:
    if context.name == "thinker":
        from stages.qwen.omni2_5.thinker import Qwen25Thinker

        return Qwen25Thinker(context, checkpoints)
    if context.name == "talker":
        from stages.qwen.omni2_5.talker import Qwen25Talker

        return Qwen25Talker(context, checkpoints)
    from stages.qwen.omni2_5.codec import Qwen25Codec

    return Qwen25Codec(context, checkpoints.codec)


def _voices(checkpoints: Checkpoints) -> list[str]:
    names = speakers(checkpoints.talker).keys() & speakers(checkpoints.codec).keys()
    return sorted(names, key=lambda name: (name != "Chelsie", name))  # the reference's default


FAMILY = OmniFamily("qwen2_5_omni", "token2wav", Token2WavSampling, _load, _voices, codec_dtype="float32")
build = FAMILY.graph
