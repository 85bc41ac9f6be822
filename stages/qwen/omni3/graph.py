"""The Qwen3-Omni pipeline."""

from omni import Config, Graph, Stage, StageContext
from stages.qwen.omni.graph import Family, Sources
from stages.qwen.sampling import CodecSampling


def _load(sources: Sources, context: StageContext) -> Stage:
    if context.name == "thinker":
        from stages.qwen.omni3.thinker import Qwen3Thinker

        return Qwen3Thinker(context, sources)
    if context.name == "talker":
        from stages.qwen.omni3.talker import Qwen3Talker

        return Qwen3Talker(context, sources.talker)
    from stages.qwen.omni3.codec import Qwen3Codec

    return Qwen3Codec(context, sources.codec)


def _voices(sources: Sources) -> list[str]:
    return sorted(sources.talker.own["speaker_id"], key=lambda name: name != "ethan")  # the reference's default


FAMILY = Family("qwen3_omni_moe", "code2wav", CodecSampling, None, _load, _voices)


def build(config: Config) -> Graph:
    return FAMILY.graph(config)
