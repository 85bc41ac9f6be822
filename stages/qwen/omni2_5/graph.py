"""The Qwen2.5-Omni pipeline."""

from omni import Config, Graph, Stage, StageContext
from stages.qwen.omni.graph import Family, Sources
from stages.qwen.omni2_5.voices import CodecSampling, speakers


def _load(sources: Sources, context: StageContext) -> Stage:
    if context.name == "thinker":
        from stages.qwen.omni2_5.thinker import Qwen25Thinker

        return Qwen25Thinker(context, sources)
    if context.name == "talker":
        from stages.qwen.omni2_5.talker import Qwen25Talker

        return Qwen25Talker(context, sources)
    from stages.qwen.omni2_5.codec import Qwen25Codec

    return Qwen25Codec(context, sources.codec)


def _voices(sources: Sources) -> list[str]:
    names = speakers(sources.talker).keys() & speakers(sources.codec).keys()
    return sorted(names, key=lambda name: (name != "Chelsie", name))  # the reference's default


FAMILY = Family("qwen2_5_omni", "token2wav", CodecSampling, "float32", _load, _voices)


def build(config: Config) -> Graph:
    return FAMILY.graph(config)
