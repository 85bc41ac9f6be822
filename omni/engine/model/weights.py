"""Read a checkpoint's tensors one at a time, and account for every one."""

import copy
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omni.engine.model import lora
from omni.engine.quantization import formats
from omni.engine.quantization.formats import WHOLE, Shard
from omni.engine.quantization.quantized import Kind, Matrix, quantize
from omni.errors import ConfigError, quote
from omni.models import hub
from omni.models.quantization import MARKS, Scheme, scheme_of

_PIECE = 4 << 20  # values; a file stays in memory as far as it was read, so it is closed after about this many
_HEAD = "lm_head.weight"
_TABLE = "model.embed_tokens.weight"


class _Stored(NamedTuple):
    path: Path
    name: str  # in that file
    target: str  # what an adapter calls it


class Weights:
    """The tensors whose names start with `prefix`, known by the rest of their names.

    If the folder holds an adapter too, each comes with that merged in.
    """

    scheme: Scheme | None = None

    def __init__(self, folder: Path, device: torch.device, prefix: str = "") -> None:
        self.device = device
        self._folder = folder
        self._prefix = prefix
        self._unread: dict[str, _Stored] = {}
        self._open: dict[Path, Any] = {}
        self._mapped = 0  # values read through the open files
        self.scheme = scheme_of(hub.name_of(folder) or str(folder), hub.read_json(folder / "config.json"))
        stored = set(hub.weight_map(folder))
        for path in hub.weight_files(folder, prefix):
            try:
                with safe_open(path, "pt") as file:
                    stored.update(names := file.keys())
            except SafetensorError as error:
                raise hub.damaged(path, error) from None
            self._unread |= {
                name.removeprefix(prefix): _Stored(path, name, name) for name in names if name.startswith(prefix)
            }
        self._changes: dict[str, lora.Update | Tensor] = {}
        changes = lora.read(folder) if (folder / hub.ADAPTER_WEIGHTS).exists() else {}
        stays_tied = hub.read_json(folder / hub.ADAPTER_CONFIG).get("ensure_weight_tying")
        is_tied = _HEAD not in stored and _TABLE in self._unread
        if is_tied and (_HEAD in changes or (_TABLE in changes and not stays_tied)):
            self._unread[_HEAD] = self._unread[_TABLE]._replace(target=_HEAD)  # peft changes one and not the other
            stored.add(_HEAD)
        for name, change in changes.items():
            layer = name.removesuffix("weight")
            if any(f"{outer}{layer}{mark}" in stored for outer in ("", "thinker.") for mark in MARKS):
                problem = f"changes {quote(name)}, which is quantized, so it cannot be merged"
                raise lora.refusal(folder, f"{problem}; serve its base, and name it under thinker.adapters")
            if not (targets := stored & {name, f"thinker.{name}"}):
                problem = f"changes {quote(name)}, which the checkpoint lacks: it is for another base, or a part"
                raise lora.refusal(folder, f"{problem} that is not supported; merge it with peft's merge_and_unload")
            self._changes[min(targets)] = change

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def is_adapted(self, name: str) -> bool:
        return self._prefix + name in self._changes

    def renamed(self, prefixes: Mapping[str, str]) -> Self:
        """Keep only the tensors under these prefixes, each with the prefix that it maps to."""
        self._unread = {
            new + name.removeprefix(old): place
            for name, place in self._unread.items()
            for old, new in prefixes.items()
            if name.startswith(old)
        }
        return self

    def copy(self) -> Self:
        """To read the same tensors a second time."""
        twin = copy.copy(self)
        twin._unread = dict(self._unread)
        twin._changes = dict(self._changes)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """For another process, which opens the files anew and sets its own `device`."""
        return vars(self) | {"_open": {}}

    def is_quantized(self, layer: str) -> bool:
        return any(f"{layer}.{mark}" in self for mark in MARKS)

    def matrix(self, layer: str, shard: Shard = WHOLE, quantization: Kind | None = None) -> Matrix:
        """A linear layer's weight, as small as the checkpoint has it or as `quantization` makes it."""
        if not self.is_quantized(layer):
            weight = self._take(f"{layer}.weight", None, shard)
            return quantize(weight, quantization) if quantization else weight
        try:
            if not self.scheme:
                raise ValueError("config.json has no quantization_config; copy it from the original")
            return formats.read(StoredLayer(self, layer), self.scheme, shard)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            where = f"{self._prefix}{layer} in {self._folder}"
            raise ConfigError(f"the quantized layer {where} cannot be read: {error}") from None

    def take(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A quantized layer's weight comes widened. `matrix` keeps it small."""
        layer = name.removesuffix(".weight")
        if layer == name or not self.is_quantized(layer):
            return self._take(name, dtype, WHOLE)
        matrix = self.matrix(layer)
        return matrix if isinstance(matrix, Tensor) else matrix.widened(dtype or torch.float32)

    def _take(self, name: str, dtype: torch.dtype | None, shard: Shard) -> Tensor:
        if name not in self._unread:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the weight {self._prefix}{name}")
        path, name, target = self._unread.pop(name)
        if (change := self._changes.pop(target, None)) is None:
            return self._copy(path, name, dtype, shard)
        shape = tuple(self._read(path, name).shape)
        theirs = tuple(change.shape)
        if shape != theirs:
            raise lora.refusal(self._folder, f"was made for another base: {name} is {shape} here, not {theirs}")
        changed = change if isinstance(change, Tensor) else change.applied_to(self._copy(path, name, torch.float32))
        return shard.of(changed).contiguous().to(self.device, dtype, copy=shard.ranks > 1)

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._read(*self._unread[name][:2]).shape)

    def _copy(self, path: Path, name: str, dtype: torch.dtype | None, shard: Shard = WHOLE) -> Tensor:
        stored = shard.of(self._read(path, name))
        tensor = torch.empty(stored.shape, dtype=dtype or stored.dtype, device=self.device)
        target = torch.atleast_1d(tensor)
        rows = max(1, _PIECE * len(target) // max(1, tensor.numel() * shard.ranks))
        for start in range(0, len(target), rows):
            stored = shard.of(self._read(path, name)) if start else torch.atleast_1d(stored)
            target[start : start + rows] = piece = stored[start : start + rows]
            self._mapped += piece.numel() * shard.ranks
            # To open a file with many experts takes 40 ms, and beside a GPU the host's memory is not the limit.
            if 2 * self._mapped >= _PIECE * (1 if self.device.type == "cpu" else 128):
                self._open = {}
                self._mapped = 0
        return tensor

    def _read(self, path: Path, name: str) -> Tensor:
        """A view of the mapped file, which takes no memory until it is touched."""
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        return self._open[path].get_tensor(name)

    def module(self, build: Callable[[], Any], prefix: str, dtype: torch.dtype) -> Any:
        """A transformers module with its parameters from here. None is ever allocated or initialised."""
        builder = threading.get_ident()

        def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return nn.Parameter(parameter.to("meta")) if threading.get_ident() == builder else None

        # Not the meta device for all of it, since the buffers are computed and not stored.
        with nn.modules.module.register_module_parameter_registration_hook(hollow):
            module = build()
        module.load_state_dict({name: self.take(prefix + name, dtype) for name in module.state_dict()}, assign=True)
        return module.to(self.device).eval().requires_grad_(False)

    def check_all_used(self) -> None:
        # Old checkpoints store the rotary table, which follows from the config. `mtp` only drafts tokens.
        if unused := sorted(name for name in self._unread if not re.fullmatch(r".*\.inv_freq|mtp\..*", name)):
            raise ConfigError(
                f"the checkpoint in {self._folder} has {len(unused)} weights that its config does not explain, "
                f"such as {self._prefix}{unused[0]}"
            )


class StoredLayer(NamedTuple):
    """A `formats.Layer` in a checkpoint."""

    weights: Weights
    name: str

    def shape(self, name: str) -> tuple[int, ...] | None:
        whole = f"{self.name}.{name}"
        return self.weights._shape(whole) if whole in self.weights else None

    def take(self, name: str, shard: Shard = WHOLE) -> Tensor:
        return self.weights._take(f"{self.name}.{name}", None, shard)
