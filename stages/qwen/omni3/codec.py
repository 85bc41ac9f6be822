"""Qwen3-Omni's codec."""

from omni import StageContext
from omni.engine import choose_kernels
from stages.qwen.checkpoint import Checkpoint
from stages.qwen.code2wav import Code2Wav, StreamingCodec


class Qwen3Codec(StreamingCodec):
    def __init__(self, context: StageContext, checkpoint: Checkpoint) -> None:
        config = checkpoint.config()
        kernels = choose_kernels(context)
        weights = checkpoint.weights(kernels.device)
        model = Code2Wav(config, weights, kernels)
        weights.check_all_used()
        super().__init__(context, config, model)
