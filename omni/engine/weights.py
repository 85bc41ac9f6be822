"""Read a checkpoint's tensors one at a time, and account for every one."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni import hub
from omni.errors import ConfigError


class Weights:
    """The tensors whose names start with `prefix`, known by the rest of their names."""

    def __init__(self, folder: Path, device: torch.device, prefix: str = "") -> None:
        self.device = device
        self._folder = folder
        self._prefix = prefix
        self._unread: dict[str, Path] = {}
        for path in hub.weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            except SafetensorError as error:
                raise ConfigError(f"{path} is damaged ({error}); delete it and download it again") from None
            self._unread |= {name.removeprefix(prefix): path for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str) -> Tensor:
        if name not in self._unread:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the weight {self._prefix}{name}")
        # Opened anew each time, and copied: a file that stays mapped keeps all that was read in memory.
        with safe_open(self._unread.pop(name), "pt") as file:
            return file.get_tensor(self._prefix + name).to(self.device, copy=True)

    def take_optional(self, name: str) -> Tensor | None:
        return self.take(name) if name in self else None

    def check_all_used(self) -> None:
        # Old checkpoints store the rotary table, which follows from the config.
        if unused := sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq")):
            raise ConfigError(
                f"the checkpoint in {self._folder} has {len(unused)} weights that its config does not explain, "
                f"such as {self._prefix}{unused[0]}"
            )
