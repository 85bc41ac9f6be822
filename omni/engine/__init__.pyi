from .autoregressive import AutoregressiveStage, Piece, Work
from .cuda_graphs import Graphed
from .kernels.attention import Layout
from .kernels.base import Kernels
from .kernels.choice import choose_kernels, set_up_torch
from .kernels.cpu.compiler import load_compiled
from .kernels.cpu.convolutions import Convolution, Convolutions
from .model.decoder import Decoder
from .model.loader import fused
from .model.rank_runner import States
from .model.weights import Weights
from .runner import ModelRunner, Prediction
from .sampler import gumbel
from .scheduling.plan import BLOCK_SIZE, Draw, Inputs, Paging, bucket, buckets
from .scheduling.scheduler import SequenceState
from .text.chat import ChatThinker
from .text.detokenizer import Release
from .text.generation import Generation
from .text.reasoning import Reasoning, ReasoningSplitter
from .text.thinker import Thinker
from .transfer import to_device, to_host

__all__ = [
    "BLOCK_SIZE",
    "AutoregressiveStage",
    "ChatThinker",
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
