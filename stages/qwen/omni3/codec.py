"""Qwen3-Omni's codec."""

from omni import StageContext
from omni.engine import choose_kernels
from stages.qwen.code2wav import Code2Wav, Code2WavCodec
from stages.qwen.omni.checkpoint import OmniCheckpoint


class Qwen3Codec(Code2WavCodec):
    def __init__(self, context: StageContext, checkpoint: OmniCheckpoint) -> None:
        config = checkpoint.config()
        kernels = choose_kernels(context)
        weights = checkpoint.weights(kernels.device)
        model = Code2Wav(config, weights, kernels)
        weights.check_all_used()
        super().__init__(context, config, model)
