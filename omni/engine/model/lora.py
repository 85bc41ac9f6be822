"""A LoRA adapter as peft saves it."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from omni.errors import ConfigError, quote
from omni.models import hub

_KEY = re.compile(r"(?P<module>.+?)\.(?P<kind>lora_A|lora_B|lora_magnitude_vector)(?:\.weight)?")
# Settings that change what an adapter computes, and leave no tensor of their own to be refused by.
_VARIANTS = ("fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config")
# The ways to start that leave the base's weights alone. Others, such as PiSSA, changed them when training began.
_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Update:
    """To one matrix [outputs, inputs], in float32."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], scaled
    magnitude: Tensor | None  # [outputs], of DoRA

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def applied_to(self, weight: Tensor) -> Tensor:
        merged = weight.float().addmm_(self.up.to(weight.device), self.down.to(weight.device))
        if self.magnitude is not None:
            merged *= (self.magnitude.to(weight.device) / merged.norm(dim=1))[:, None]
        return merged


def refusal(folder: Path, problem: str) -> ConfigError:
    # Such a folder is `hub`'s, with links to the user's own.
    if folder.name.startswith("adapted-") and (folder / hub.ADAPTER_CONFIG).is_symlink():
        folder = (folder / hub.ADAPTER_CONFIG).readlink().parent
    return ConfigError(f"the adapter {hub.name_of(folder) or folder} {problem}")


def read(folder: Path) -> dict[str, Update | Tensor]:
    """By the name of the weight that each changes or, as a whole tensor, replaces."""
    config = hub.read_json(folder / hub.ADAPTER_CONFIG)
    _check(folder, config)
    try:
        tensors = load_file(folder / hub.ADAPTER_WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise refusal(folder, f"cannot be read ({error}); save it again, as safetensors") from None
    changes: dict[str, Update | Tensor] = {}
    modules: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        key = key.removeprefix("base_model.model.")
        if found := _KEY.fullmatch(key):
            modules[found["module"]][found["kind"]] = tensor.float().clone()  # the file may be written again
        else:
            changes[_stored_name(key.replace(".base_layer.", "."))] = tensor.clone()
    for module, parts in modules.items():
        down = parts.get("lora_A")
        up = parts.get("lora_B")
        if down is None or up is None or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise refusal(folder, f"has {quote(module)}, which is no pair of matrices; leave it out of target_modules")
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        divisor = math.sqrt(len(down)) if config.get("use_rslora") else len(down)
        scale = next(alphas, config.get("lora_alpha", 8)) / divisor
        changes[_stored_name(f"{module}.weight")] = Update(down, up * scale, parts.get("lora_magnitude_vector"))
    if not changes:
        raise refusal(folder, "holds no weights; save it again")
    return changes


def _check(folder: Path, config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise refusal(folder, f"is of the type {quote(config.get('peft_type'))}; only LORA is supported")
    used = [name for name in _VARIANTS if config.get(name)]
    start = str(config.get("init_lora_weights") or False)
    if start.lower() not in _STARTS:
        used.append(start)
    if used:
        raise refusal(folder, f"uses {used[0]}, which is not supported; merge it with peft's merge_and_unload")


def _stored_name(name: str) -> str:
    """Trainers wrap the whole model or its thinker, and transformers' modules are not named as its checkpoints are."""
    name = name.removeprefix("thinker.").replace("model.language_model.", "model.", 1)
    name = name.removeprefix("language_model.")
    return re.sub(r"^model\.(?=visual\.|audio_tower\.)", "", name)
