"""The ranks after the first. They know no request and no family: the first tells them what to load and to run."""

from functools import partial
from typing import Any

import torch

from omni.engine import memory
from omni.engine.kernels.base import Kernels
from omni.engine.kernels.choice import choose_kernels
from omni.engine.model.decoder import Decoder
from omni.engine.model.rank_runner import RankRunner
from omni.engine.model.ranks import Ranks
from omni.engine.model.weights import Weights
from omni.engine.runner import batch_slots_for
from omni.graph.protocol import StageContext
from omni.models.settings import ThinkerSettings
from omni.models.sizes import check_settings, quantization_of


def load_decoder(context: StageContext, config: Any, weights: Weights, kernels: Kernels, **flags: Any) -> Decoder:
    """The decoder that a stage's `quantize` and `tensor_parallel` ask for, while the other ranks load theirs."""
    settings = context.settings(ThinkerSettings)
    quantized = any(weights.is_quantized(f"model.layers.0.{name}") for name in ("self_attn.q_proj", "mlp.down_proj"))
    check_settings(context.name, settings, config.to_dict(), weights.scheme if quantized else None)
    flags["quantization"] = partial(quantization_of, settings.quantize, config.to_dict())
    if settings.tensor_parallel == 1:
        return Decoder(config, weights, kernels, **flags)
    ranks = Ranks(context, 0, kernels.device)
    with ranks.together("load", config, weights, flags):
        return Decoder(config, weights, kernels, ranks=ranks, **flags)


@torch.inference_mode()
def follow(context: StageContext, rank: int) -> None:
    """Ends only by raising."""
    kernels = choose_kernels(context)
    ranks = Ranks(context, rank, kernels.device)
    config, weights, flags = ranks.listen()[1]
    weights.device = kernels.device
    decoder = Decoder(config, weights, kernels, ranks=ranks, **flags)
    runner = RankRunner(decoder, batch_slots_for(context.settings(ThinkerSettings)), None, ())
    del weights
    kernels.use_threads(context.threads)

    def serve() -> None:
        while True:
            name, arguments = ranks.listen()
            if name == "measured":
                return
            if name == "measure":  # the first rank's trials come next
                ranks.least(memory.cache_mb(context, kernels.device, [serve]))
            else:
                getattr(runner, name)(*arguments)

    serve()
