"""Which voices a Kokoro checkpoint has, and where its files are."""

from dataclasses import dataclass
from pathlib import Path

from omni import ConfigError
from omni.models import hub

DEFAULT_VOICE = "af_heart"
# espeak's language, by a voice's first letter. The Japanese and Chinese voices were trained on other phonemes.
LANGUAGES = {"a": "en-us", "b": "en", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br"}
_RELEASED = {
    "af": "alloy aoede bella heart jessica kore nicole nova river sarah sky",
    "am": "adam echo eric fenrir liam michael onyx puck santa",
    "bf": "alice emma isabella lily",
    "bm": "daniel fable george lewis",
    "ef": "dora",
    "em": "alex santa",
    "ff": "siwis",
    "hf": "alpha beta",
    "hm": "omega psi",
    "if": "sara",
    "im": "nicola",
    "pf": "dora",
    "pm": "alex santa",
}


@dataclass(frozen=True)
class Files:
    model: str  # a hub id or a folder
    revision: str | None

    @property
    def voices(self) -> list[str]:
        """The default comes first."""
        names = [f"{kind}_{name}" for kind, names in _RELEASED.items() for name in names.split()]
        if Path(self.model).is_dir():
            names = [path.stem for path in Path(self.model).glob("voices/*.bin") if path.stem[0] in LANGUAGES]
        if not names:
            raise ConfigError(f"the folder {self.model} has no voices; add files such as voices/{DEFAULT_VOICE}.bin")
        return sorted(names, key=lambda name: (name != DEFAULT_VOICE, name))

    def onnx(self) -> Path:
        return hub.fetch_file(self.model, "onnx/model.onnx", self.revision)

    def tokenizer(self) -> Path:
        return hub.fetch_file(self.model, "tokenizer.json", self.revision)

    def voice(self, name: str) -> Path:
        return hub.fetch_file(self.model, f"voices/{name}.bin", self.revision)

    def fetch(self) -> list[Path]:
        return [self.tokenizer(), *map(self.voice, self.voices), self.onnx()]
