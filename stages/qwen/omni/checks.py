"""What a talker is sent, checked, since a user may have edited it on the way."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni import InvalidRequest, Payload
from stages.qwen.omni.prompt import Positions

MAX_COUNT = 1 << 24
QWEN3_OPENING_TOKENS = 9  # that its talker adds after the user's turns


@dataclass(frozen=True)
class TalkerPrompt:
    """It stays on the host."""

    embeds: Tensor  # [thinker's tokens, thinker's width]
    is_media: Tensor  # [thinker's tokens]
    positions: Positions  # also of the opening tokens that the talker adds
    special: Tensor  # the embeddings of special tokens, for the opening
    end: Tensor  # [1, thinker's width], of the text's end
    pad: Tensor  # likewise

    def content(self, span: range) -> bytes | None:
        """The prefix cache knows the thinker's tokens by their bits. What follows belongs to this reply alone."""
        if span.stop > len(self.embeds):
            return None
        part = slice(span.start, span.stop)
        arrays = (self.embeds[part].contiguous().view(torch.uint8), self.is_media[part], self.positions[part])
        return b"".join(np.asarray(array).tobytes() for array in arrays)


def refusal(problem: str) -> InvalidRequest:
    return InvalidRequest(f"the talker's {problem}; tap thinker->talker to see what a thinker sends", "chunks")


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= MAX_COUNT:
        raise refusal(f"{name} must be a whole number from {least} to {MAX_COUNT}")
    return int(value)


def tensor(name: str, value: Any, shape: tuple[int | None, ...], floating: bool = False) -> Tensor:
    """From a tensor or a NumPy array. None stands for any length."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "bif" and value.dtype.itemsize <= 8:
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    real = dense and not (value.is_quantized or value.is_complex())
    fits = real and value.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, value.shape, strict=True))
    if not fits or (floating and not value.is_floating_point()):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise refusal(f"{name} must be a tensor or array of {'floats' if floating else 'numbers'} [{wanted}]")
    if not value.isfinite().all():
        raise refusal(f"{name} holds NaN or infinite values")
    return value.detach()


def prompt(given: Payload, length: int, opening: int, specials: int, width: int, dtype: torch.dtype) -> TalkerPrompt:
    """Of its `length` tokens, the talker adds the last `opening` itself."""
    embeds = tensor("prompt.rows", given.get("rows"), (None, width), floating=True)
    if len(embeds) + opening != length:
        raise refusal(f"lengths.prompt must be {opening} more than the {len(embeds)} of prompt.rows, not {length}")
    is_media = tensor("prompt.is_media", given.get("is_media"), (len(embeds),)).bool()
    positions = tensor("prompt.positions", given.get("positions"), (length, 3)).float().numpy()
    special = tensor("prompt.special_embeds", given.get("special_embeds"), (specials, width), floating=True).to(dtype)
    return TalkerPrompt(embeds, is_media, positions, special[:-2], end=special[-2:-1], pad=special[-1:])
