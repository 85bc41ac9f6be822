"""The declared type of a stage's input or output."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from omni.errors import ConfigError, quote
from omni.types.payload import is_tensor
from omni.types.values import Audio, Completion, PartialTranscription, Speech, Transcription

_PYTHON_TYPES: dict[str, type] = {"any": object, "text": str, "bytes": bytes, "list": list, "dict": dict}
_DTYPE_STEMS = ("bool", "int", "uint", "float", "bfloat", "complex")


@dataclass(frozen=True)
class Port:
    """`type` is any, text, bytes, list, dict, audio, tensor, or a dtype such as float32.

    An audio value arrives as an omni.Audio. It may also be sent as a dict of that class's fields.
    A `detailed` text port promises a Completion with its tokens, or a Transcription when timestamps are asked for.
    An input with `stream` may stay open: a request that names it in `open` sends it in pieces while it runs.
    Tensor ports take torch tensors and NumPy arrays alike. In `shape`, -1 stands for any length.
    With a shape, `bytes` is a tensor too: a NumPy array of dtype object that holds byte strings.
    """

    type: str = "any"
    shape: tuple[int, ...] | None = None
    optional: bool = False
    detailed: bool = False
    stream: bool = False

    def __post_init__(self) -> None:
        if not (self._is_tensor or self.type in _PYTHON_TYPES or self.type == "audio"):
            known = ", ".join([*_PYTHON_TYPES, "audio", "tensor"])
            raise ConfigError(f"unknown port type {quote(self.type)}; use {known} or a dtype such as float32")
        if self.shape is not None and not self._is_tensor:
            raise ConfigError(f"a {self.type} port has no shape; remove it or name a dtype")
        if self.shape is not None:
            if not (isinstance(self.shape, list | tuple) and all(isinstance(n, int) and n >= -1 for n in self.shape)):
                raise ConfigError(f"a port's shape is a tuple of lengths, with -1 for any, not {quote(self.shape)}")
            object.__setattr__(self, "shape", tuple(self.shape))

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type} {list(self.shape)}"

    @property
    def _is_tensor(self) -> bool:
        return (
            self.shape is not None
            if self.type == "bytes"
            else self.type == "tensor" or self.type.startswith(_DTYPE_STEMS)
        )

    def accepts(self, other: "Port") -> bool:
        """Whether some value fits both ports. Each value is checked again when it is sent."""
        if "any" in (self.type, other.type):
            return True
        if not (self._is_tensor and other._is_tensor):
            return self.type == other.type and self._is_tensor == other._is_tensor
        if self.type != other.type and "tensor" not in (self.type, other.type):
            return False
        if self.shape is None or other.shape is None:
            return True
        pairs = zip(self.shape, other.shape, strict=False)
        return len(self.shape) == len(other.shape) and all(a == b or -1 in (a, b) for a, b in pairs)

    def checked(self, name: str, value: Any) -> Any:
        """`value` in the form that a stage gets. Raises TypeError if it does not fit."""
        found = type(value).__name__
        if self.type == "audio":
            if isinstance(value, Audio | dict):
                return _as_audio(name, value)
        elif self.type == "text":
            text = value.text if isinstance(value, Completion | Transcription | PartialTranscription) else value
            if isinstance(text, str):
                text.encode()  # raises for a lone surrogate
                return value
        elif not self._is_tensor:
            if isinstance(value, _PYTHON_TYPES[self.type]):
                return value
        elif isinstance(value, np.ndarray | np.generic) or is_tensor(value):
            dtype = str(value.dtype).removeprefix("torch.")
            dtype = "bytes" if dtype == "object" or dtype.startswith("|S") else dtype
            actual = Port(dtype if dtype.startswith(_DTYPE_STEMS) else "tensor", tuple(value.shape))
            if self.type in ("tensor", dtype) and self.accepts(actual):
                return value
            found = f"{dtype} {list(value.shape)}"
        raise TypeError(f"{quote(name)} must be {self}, not {found}")


def _as_audio(name: str, value: Audio | dict[str, Any]) -> Audio:
    fields = value if isinstance(value, dict) else vars(value)
    samples = fields.get("samples")
    rate = fields.get("sample_rate")
    if samples is None or not isinstance(rate, Integral) or rate < 1:
        raise TypeError(f"{quote(name)} must be audio, with `samples` and a whole `sample_rate` above 0")
    samples = np.asarray(samples.detach().cpu() if is_tensor(samples) else samples)
    if samples.dtype.kind == "f":
        samples = samples.astype(np.float32, copy=False)
    Port("float32", (-1,)).checked(f"{name}.samples", samples)
    if "text_end" in fields:
        return Speech(samples, int(rate), int(fields["text_end"]))
    return Audio(samples, int(rate))
