"""The Qwen2.5-Omni pipeline."""

import pickle
from typing import Any

from omni import Config, ConfigError, Graph, Stage, StageContext
from omni.models import hub
from omni.models.threads import wait_passively
from omni.types.sampling import Sampling
from stages.qwen.checkpoint import Checkpoint
from stages.qwen.graph import Family, Sources


class CodecSampling(Sampling):
    wait_for_all: bool = False  # decode once, as the reference does, and so speak late


def speakers(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """By name: `bos_token`, a text id, and the codec's `cond` and `ref_mel`."""
    wait_passively()  # this may be the process's first import of torch
    import torch

    path = hub.fetch_file(checkpoint.model, "spk_dict.pt", checkpoint.revision)
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise ConfigError(f"{path} is damaged or holds more than tensors; download it again") from None


def _load(sources: Sources, context: StageContext) -> Stage:
    if context.name == "thinker":
        from stages.qwen2_5_omni.thinker import Qwen25Thinker

        return Qwen25Thinker(context, sources)
    if context.name == "talker":
        from stages.qwen2_5_omni.talker import Qwen25Talker

        return Qwen25Talker(context, sources)
    from stages.qwen2_5_omni.codec import Qwen25Codec

    return Qwen25Codec(context, sources.codec)


def _voices(sources: Sources) -> list[str]:
    names = speakers(sources.talker).keys() & speakers(sources.codec).keys()
    return sorted(names, key=lambda name: (name != "Chelsie", name))  # the reference's default


FAMILY = Family("qwen2_5_omni", "token2wav", CodecSampling, "float32", _load, _voices)


def build(config: Config) -> Graph:
    return FAMILY.graph(config)
