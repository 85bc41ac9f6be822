"""Which Piper voices a pipeline has, and where their files are."""

import contextlib
import importlib.util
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
class VoiceFiles:
    repository: str  # a hub id or a folder
    file: str
    revision: str | None = None

    def fetch(self) -> tuple[Path, dict[str, Any]]:
        """The ONNX file and its settings."""
        return hub.fetch_file(self.repository, self.file, self.revision), self.settings()

    def settings(self) -> dict[str, Any]:
        return hub.read_json(hub.fetch_file(self.repository, f"{self.file}.json", self.revision))


def downloads() -> Path:
    """Where piper-tts keeps what it fetches itself. Its default is the working folder."""
    return Path(hub.cache_home(), "ray-omni", "piper")


def language_of(settings: dict[str, Any]) -> str:
    """A voice's language without its region, such as "en"; empty if its settings name none."""
    code = settings.get("language", {}).get("code") or settings.get("espeak", {}).get("voice") or ""
    return re.split("[-_]", code.rpartition("/")[2])[0].lower()


def is_piper(model: str) -> bool:
    """Whether MODEL is a voice, or the official collection. Neither has a config.json that would say so."""
    return model == REPOSITORY or _locate(model, REPOSITORY, None) is not None


def is_collection(config: Config, model: str) -> bool:
    """Whether a hub id or folder is laid out like the official collection. It then has no config.json."""
    with contextlib.suppress(ConfigError):
        hub.read_config(model, config.stage("talker").revision)
        return False
    with contextlib.suppress(ConfigError):
        return bool(next(iter(configured(config, model).values())).settings())
    return False


def configured(config: Config, model: str | None = None) -> dict[str, VoiceFiles]:
    """The voice that `model` is, or else the two built-in ones. Then every other that `voice` or `voices` names."""
    is_one = model is not None and _locate(model, REPOSITORY, None) is not None
    repository = REPOSITORY if is_one or model is None else model
    sources = {Path(str(model)).name.removesuffix(".onnx"): str(model)} if is_one else dict(BUILT_IN)
    built_in = {name.lower() for name in sources}
    extra = [name for name in config.voices.values() if isinstance(name, str) and name.lower() not in built_in]
    if config.voice and config.voice.lower() not in built_in | {name.lower() for name in config.voices}:
        extra.append(config.voice)
    sources |= {name: BUILT_IN.get(name.lower(), name) for name in extra}
    voices = {}
    for name, source in sources.items():
        if (voice := _locate(source, repository, config.stage("talker").revision)) is None:
            raise ConfigError(
                f"unknown voice {source!r}; use ljspeech, john, a Piper name such as en_GB-cori-high, "
                "or the path of an .onnx file"
            )
        if source not in BUILT_IN.values():
            _check_phonemizer(name, voice)
        voices[name] = voice
    return voices


def _locate(source: str, repository: str, revision: str | None) -> VoiceFiles | None:
    if match := _PIPER_NAME.fullmatch(source):
        locale, language, speaker, quality = match.groups()
        return VoiceFiles(repository, f"{language}/{locale}/{speaker}/{quality}/{source}.onnx", revision)
    if source.endswith(".onnx") and Path(source).is_file():
        return VoiceFiles(str(Path(source).parent), Path(source).name)
    return None


def _check_phonemizer(name: str, voice: VoiceFiles) -> None:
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
