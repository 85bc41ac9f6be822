"""Which Piper voices a pipeline has, and where their files are."""

import contextlib
import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni import Config, ConfigError
from omni.models import hub

REPOSITORY = "rhasspy/piper-voices"
BUILT_IN = {"ljspeech": "en_US-ljspeech-medium", "john": "en_US-john-medium"}
_PIPER_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(x_low|low|medium|high)")
# For each phoneme type that needs more than piper-tts: the extra, and a module that only it brings.
_EXTRAS = {"pinyin": ("zh", "g2pw"), "japanese": ("ja", "pyopenjtalk"), "thai": ("th", "tltk")}


@dataclass(frozen=True)
class Voice:
    repository: str  # a hub id or a folder
    file: str
    revision: str | None = None

    def fetch(self) -> tuple[Path, dict[str, Any]]:
        """The ONNX file and its settings."""
        return hub.fetch_file(self.repository, self.file, self.revision), self.settings()

    def settings(self) -> dict[str, Any]:
        path = hub.fetch_file(self.repository, f"{self.file}.json", self.revision)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise damaged(path) from None


def damaged(path: Path) -> ConfigError:
    """The hub's cache links to its files, and would link to the same one again."""
    target = f"{path.resolve()}, to which it links," if path.is_symlink() else "it"
    return ConfigError(f"the voice's file {path} is damaged; delete {target} and download it again")


def downloads() -> Path:
    """Where piper-tts keeps what it fetches itself. Its default is the working folder."""
    return Path(hub.cache_home(), "ray-omni", "piper")


def language_of(settings: dict[str, Any]) -> str:
    """A voice's language without its region, such as "en"; empty if its settings name none."""
    code = settings.get("language", {}).get("code") or settings.get("espeak", {}).get("voice") or ""
    return re.split("[-_]", code.rpartition("/")[2])[0].lower()


def configured(config: Config) -> dict[str, Voice]:
    """The two built-in voices, and every other that `voice` or `voices` names."""
    talker = config.stage("talker")
    known = {name.lower() for name in [*BUILT_IN, *config.voices]}
    extra = [name for name in config.voices.values() if isinstance(name, str) and name.lower() not in BUILT_IN]
    extra += [config.voice] if config.voice and config.voice.lower() not in known else []
    voices = {}
    for name, source in (BUILT_IN | {name: name for name in extra}).items():
        if found := _PIPER_NAME.fullmatch(source):
            locale, language, speaker, quality = found.groups()
            file = f"{language}/{locale}/{speaker}/{quality}/{source}.onnx"
            voices[name] = Voice(talker.model or REPOSITORY, file, talker.revision)
        elif source.endswith(".onnx") and Path(source).is_file():
            voices[name] = Voice(str(Path(source).parent), Path(source).name)
        else:
            raise ConfigError(
                f"unknown voice {source!r}; use ljspeech, john, a Piper name such as en_GB-cori-high, "
                "or the path of an .onnx file"
            )
    for name in extra:
        _check_phonemizer(name, voices[name])
    return voices


def _check_phonemizer(name: str, voice: Voice) -> None:
    from huggingface_hub import is_offline_mode

    kind = ""
    with contextlib.suppress(ConfigError):  # the talker reports it, if it stays in the graph
        kind = voice.settings().get("phoneme_type", "")
    if kind not in _EXTRAS:
        return
    extra, module = _EXTRAS[kind]
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f'the voice {name} has {kind} phonemes; run: pip install "piper-tts[{extra}]"')
    if kind == "pinyin" and is_offline_mode() and not (downloads() / "g2pW" / "g2pw.onnx").is_file():
        raise ConfigError(f"the voice {name} needs g2pW in {downloads()}; start it once without HF_HUB_OFFLINE")
