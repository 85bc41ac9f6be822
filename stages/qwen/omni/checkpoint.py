"""Where one stage's config and weights come from."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni import ConfigError
from omni.models import Sizing, hub
from stages.qwen.omni import sizes

if TYPE_CHECKING:
    import torch

    from omni.engine import Weights


@dataclass(frozen=True)
class OmniCheckpoint:
    model: str
    revision: str | None
    part: str  # thinker, talker, code2wav or token2wav

    @cached_property
    def raw(self) -> dict[str, Any]:
        return hub.read_config(self.model, self.revision)

    @property
    def thinker_only(self) -> bool:
        """Whether it was saved from the thinker's class, as fine-tuning scripts do."""
        return str(self.raw.get("model_type")).endswith("_thinker")

    @property
    def speaks(self) -> bool:
        return not self.thinker_only and self.raw.get("enable_audio_output", True) and "talker_config" in self.raw

    @property
    def section(self) -> dict[str, Any]:
        """This part's section of config.json."""
        return dict(self.raw if self.thinker_only else self.raw[f"{self.part}_config"])

    @property
    def decoder(self) -> dict[str, Any]:
        return self.section.get("text_config", self.section)

    def check(self, model_type: str) -> None:
        if self.raw.get("model_type") not in (model_type, f"{model_type}_thinker"):
            raise ConfigError(f"{self.model} is a {self.raw.get('model_type')} model, not a {model_type} one")
        if self.part != "thinker" and not self.speaks:
            raise ConfigError(f"{self.model} has no {self.part}; name a checkpoint that speaks")

    def sizing(self) -> Sizing:
        inside = ("model.", "thinker.model.") if self.thinker_only else (f"{self.part}.model.",)
        return Sizing.read(self.model, self.revision, self.decoder, sizes.parameters(self.part, self.section), *inside)

    def fetch(self) -> Path:
        needed = ["preprocessor_config.json"] if self.part == "thinker" else []
        return hub.fetch_checkpoint(self.model, self.revision, "" if self.thinker_only else f"{self.part}.", needed)

    def config(self) -> Any:
        """This part's transformers config, with the class's defaults filled in."""
        from transformers import AutoConfig

        logging.getLogger("transformers.modeling_rope_utils").setLevel(logging.ERROR)  # it doubts the released keys
        whole = AutoConfig.from_pretrained(self.fetch())
        return whole if self.thinker_only else getattr(whole, f"{self.part}_config")

    def weights(self, device: "torch.device") -> "Weights":
        from omni.engine import Weights

        weights = Weights(self.fetch(), device, f"{self.part}.")
        bare = self.thinker_only and "model.norm.weight" not in weights
        return Weights(self.fetch(), device) if bare else weights
