from .autoregressive import AutoregressiveStage, Piece, Work
from .cuda_graphs import Graphed
from .decoder import Decoder
from .kernels.base import Kernels, Layout
from .kernels.choice import choose_kernels, set_up_torch
from .kernels.cpu.compiler import load_compiled
from .kernels.cpu.convolutions import Convolution, Convolutions
from .loader import fused
from .plan import BLOCK_SIZE, Draw, Inputs, Paging, bucket, buckets
from .runner import ModelRunner, Prediction
from .sampler import gumbel
from .scheduler import SequenceState
from .shard import States
from .text.detokenizer import Release
from .text.generation import Generation
from .text.reasoning import Reasoning, ReasoningSplitter
from .text.thinker import Thinker
from .transfer import to_device, to_host
from .weights import Weights

__all__ = [
    "BLOCK_SIZE",
    "AutoregressiveStage",
    "Convolution",
    "Convolutions",
    "Decoder",
    "Draw",
    "Generation",
    "Graphed",
    "Inputs",
    "Kernels",
    "Layout",
    "ModelRunner",
    "Paging",
    "Piece",
    "Prediction",
    "Reasoning",
    "ReasoningSplitter",
    "Release",
    "SequenceState",
    "States",
    "Thinker",
    "Weights",
    "Work",
    "bucket",
    "buckets",
    "choose_kernels",
    "fused",
    "gumbel",
    "load_compiled",
    "set_up_torch",
    "to_device",
    "to_host",
]  # fmt: skip
