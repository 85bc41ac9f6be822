"""The Qwen3-Omni pipeline."""

from omni import Stage, StageContext
from stages.qwen.omni.spec import Checkpoints, OmniFamily
from stages.qwen.spec import Code2WavSampling


def _load(checkpoints: Checkpoints, context: StageContext) -> Stage:
    if context.name == "thinker":
        from stages.qwen.omni3.thinker import Qwen3Thinker

        return Qwen3Thinker(context, checkpoints)
    if context.name == "talker":
        from stages.qwen.omni3.talker import Qwen3Talker

        return Qwen3Talker(context, checkpoints.talker)
    from stages.qwen.code2wav import Code2Wav, Code2WavCodec

    return Code2WavCodec(context, checkpoints.codec.config(), checkpoints.codec.weights, Code2Wav)


def _voices(checkpoints: Checkpoints) -> list[str]:
    return sorted(checkpoints.talker.section["speaker_id"], key=lambda name: name != "ethan")  # the reference's default


FAMILY = OmniFamily("qwen3_omni_moe", "code2wav", Code2WavSampling, _load, _voices)
build = FAMILY.graph
