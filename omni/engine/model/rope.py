"""RoPE's angles, for all of a decoder's kinds of layer at once."""

from typing import Any

import torch
from torch import Tensor

from omni.models.architectures import FULL, SLIDING


class Rope:
    """Where kinds of layer have frequencies of their own, their columns lie side by side."""

    def __init__(self, config: Any, head_dim: int, interleaved: bool, device: torch.device) -> None:
        """With `interleaved`, the axes of multimodal positions alternate, rather than follow each other."""
        parameters = config.rope_parameters
        kinds: list[str | None] = [kind for kind in (FULL, SLIDING) if kind in parameters]
        self._pairs: dict[str | None, range] = {}
        frequencies = torch.zeros(0)
        gains: list[float] = []
        for kind in kinds or [None]:
            own, gain = _frequencies(config, head_dim, kind)
            self._pairs[kind] = range(len(frequencies), len(frequencies) + len(own))
            frequencies = torch.cat([frequencies, own])
            gains += [gain] * len(own)
        self._frequencies = frequencies.to(device)
        self._gains = torch.tensor(gains, device=device)
        self._axes = torch.tensor(_axes(parameters, len(frequencies), interleaved), device=device)
        # LongRoPE has other frequencies for all tokens of a sequence that is longer than this.
        self.short_length: int | None = None
        if parameters.get("rope_type") == "longrope":
            self.short_length = parameters["original_max_position_embeddings"]
            self._long = _frequencies(config, head_dim, None, seq_len=self.short_length + 1)[0].to(device)

    def pairs(self, kind: str) -> range:
        """The columns for that kind of layer."""
        return self._pairs[kind if kind in self._pairs else None]

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions [tokens], or [tokens, 3] for time, height and width -> cos and sin, each [tokens, pairs]

        LongRoPE's long sequences give their positions as negative numbers.
        """
        by_pair = (positions.unsqueeze(1) if positions.ndim == 1 else positions.index_select(1, self._axes)).float()
        angles = by_pair * self._frequencies
        if self.short_length:
            angles = torch.where(by_pair < 0, -by_pair * self._long, angles)
        return angles.cos() * self._gains, angles.sin() * self._gains


def _frequencies(config: Any, head_dim: int, kind: str | None, **options: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters[kind] if kind else config.rope_parameters
    if rope.get("rope_type", "default") == "default":
        dim = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=kind, **options)
    return frequencies, gain


def _axes(parameters: dict[str, Any], pairs: int, interleaved: bool) -> list[int]:
    """For each frequency, the axis of the position that turns it."""
    sections = parameters.get("mrope_section", [pairs, 0, 0])
    if interleaved or parameters.get("mrope_interleaved"):
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(pairs)]
    return [axis for axis, length in enumerate(sections) for _ in range(length)]
