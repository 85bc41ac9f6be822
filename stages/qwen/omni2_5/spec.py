"""The Qwen2.5-Omni pipeline."""

import pickle
from typing import Any

from omni import ConfigError, Sampling, Stage, StageContext
from omni.models import hub, wait_passively
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.omni.spec import Checkpoints, OmniFamily


class Token2WavSampling(Sampling):
    wait_for_all: bool = False  # decode once, as the reference does, and so speak late


def speakers(checkpoint: OmniCheckpoint) -> dict[str, dict[str, Any]]:
    """By name: `bos_token`, a text id, and the codec's `cond` and `ref_mel`."""
    wait_passively()  # this may be the process's first import of torch
    import torch

    path = hub.fetch_file(checkpoint.model, "spk_dict.pt", checkpoint.revision)
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise ConfigError(f"{path} is damaged or holds more than tensors; download it again") from None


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
