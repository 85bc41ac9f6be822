"""Read a checkpoint's tensors one at a time, and account for every one."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omni.errors import ConfigError
from omni.models import hub

_PIECE = 8 << 20  # values; a file stays in memory as far as it was read, so it is closed after this many


class Weights:
    """The tensors whose names start with `prefix`, known by the rest of their names."""

    def __init__(self, folder: Path, device: torch.device, prefix: str = "") -> None:
        self.device = device
        self._folder = folder
        self._prefix = prefix
        self._unread: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}
        self._mapped = 0  # values read through the open files
        for path in hub.weight_files(folder, prefix):
            try:
                with safe_open(path, "pt") as file:
                    names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            except SafetensorError as error:
                raise ConfigError(f"{path} is damaged ({error}); delete it and download it again") from None
            self._unread |= {name.removeprefix(prefix): path for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._unread:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the weight {self._prefix}{name}")
        path, name = self._unread.pop(name), self._prefix + name
        stored = self._read(path, name)
        tensor = torch.empty(stored.shape, dtype=dtype or stored.dtype, device=self.device)
        for start in range(0, tensor.numel(), _PIECE):
            piece = self._read(path, name).view(-1)[start : start + _PIECE] if start else stored.view(-1)[:_PIECE]
            tensor.view(-1)[start : start + _PIECE] = piece
            self._mapped += piece.numel()
            if self._mapped >= _PIECE:
                self._open, self._mapped = {}, 0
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
        # Old checkpoints store the rotary table, which follows from the config.
        if unused := sorted(name for name in self._unread if not name.endswith(".inv_freq")):
            raise ConfigError(
                f"the checkpoint in {self._folder} has {len(unused)} weights that its config does not explain, "
                f"such as {self._prefix}{unused[0]}"
            )
