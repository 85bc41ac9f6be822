"""What a request may choose: the codec's settings, and the checkpoint's voices."""

import pickle
from typing import Any

from omni import ConfigError, Sampling
from omni.models import hub, wait_passively
from stages.qwen.omni.checkpoint import OmniCheckpoint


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
