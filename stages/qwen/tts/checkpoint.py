"""A checkpoint's configs and weights. transformers has no class for it, and its codec lies in a subfolder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from omni import quote
from omni.models import hub

if TYPE_CHECKING:
    import torch

    from omni.engine import Weights

MODEL_TYPE = "qwen3_tts"
KEPT_VOICES = 64  # whose state the codec keeps


@dataclass(frozen=True)
class TTSCheckpoint:
    model: str
    revision: str | None

    @cached_property
    def raw(self) -> dict[str, Any]:
        return hub.read_config(self.model, self.revision)

    @cached_property
    def codec(self) -> dict[str, Any]:
        return hub.read_json(hub.fetch_file(self.model, "speech_tokenizer/config.json", self.revision))

    @property
    def talker(self) -> dict[str, Any]:
        return dict(self.raw["talker_config"])

    @property
    def kind(self) -> str:
        """base, custom_voice or voice_design."""
        return str(self.raw.get("tts_model_type"))

    def language_problem(self, language: str) -> str | None:
        """A caller may not name a dialect, which comes with its speaker."""
        known = ["auto", *(name for name in self.talker["codec_language_id"] if "dialect" not in name)]
        if language.lower() in known:
            return None
        return f"the talker knows no language {quote(language)}; it has: {', '.join(known)}"

    def fetch(self) -> Path:
        return hub.fetch_checkpoint(self.model, self.revision)

    def fetch_codec(self) -> Path:
        self.codec  # noqa: B018 (it is fetched beside the weights)
        return hub.fetch_file(self.model, "speech_tokenizer/model.safetensors", self.revision).parent

    def weights(self, device: "torch.device", part: str) -> "Weights":
        """talker, speaker_encoder, or the codec's encoder or decoder."""
        from omni.engine import Weights

        return Weights(self.fetch_codec() if part in ("encoder", "decoder") else self.fetch(), device, f"{part}.")


def decoder_config(section: dict[str, Any]) -> Any:
    """For a `Decoder`. The positions are alike on all axes, so the talker's `mrope_section` changes nothing."""
    rope = {"rope_theta": section.get("rope_theta") or section["rope_parameters"]["rope_theta"]}
    return SimpleNamespace(**section | {"rope_parameters": rope})
