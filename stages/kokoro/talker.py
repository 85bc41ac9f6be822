"""Text to the inputs of Kokoro's generator."""

import numpy as np
from numpy.typing import NDArray
from piper import PhonemeType, PiperConfig, PiperVoice

from omni import ConfigError, Payload, StageContext
from omni.models import hub
from stages.kokoro.files import LANGUAGES, Files
from stages.speaking.onnx_files import extract, read_model, session_of
from stages.speaking.phonemes import Phonemizer
from stages.speaking.settings import PhraseSampling
from stages.speaking.talker import PhraseTalker
from stages.text.phrases import Phraser

_FIRST_LIMIT = 40  # characters. A phrase is decoded whole, so the first is short
_FIRST_NODES = ("/decoder/decoder/generator/LeakyRelu", "/decoder/decoder/generator/noise_convs.0/Conv")
_STYLES = (510, 256)  # a voice has one for each count of phonemes; the generator takes its first half
_PAUSES = dict.fromkeys(".!?…", 0.25) | dict.fromkeys(",;:—", 0.1)  # seconds, in place of the model's own silence
_ENGLISH = str.maketrans({"r": "ɹ", "x": "k", "ɬ": "l", "ʲ": "j"})  # espeak's sounds that its training text lacks


class KokoroTalker(PhraseTalker):
    def __init__(self, context: StageContext, files: Files) -> None:
        super().__init__(context)
        model = read_model(files.onnx(), "Kokoro")
        inputs = {node.name: node.input[0] for node in model.graph.node if node.name in _FIRST_NODES}
        if len(inputs) != len(_FIRST_NODES):
            raise ConfigError(f"{files.onnx()} is not onnx-community's export of Kokoro v1.0; use that one")
        front = extract(model, ["input_ids", "style", "speed"], *(inputs[name] for name in _FIRST_NODES))
        # Fused operators are no faster here, and round the pitch differently, whose running sum is the phase.
        self._session = session_of(front, context, optimized=False)
        self._vocabulary: dict[str, int] = hub.read_json(files.tokenizer())["model"]["vocab"]
        self._styles = {name: _read_styles(files, name) for name in files.voices}
        self._phonemizers = {letter: _phonemizer(language) for letter, language in LANGUAGES.items()}
        self.languages = {name: LANGUAGES[name[0]][:2] for name in files.voices}
        voice = files.voices[0]
        self.synthesize(voice, self.phonemes(voice, "Hello."), 0, PhraseSampling())

    def phraser(self) -> Phraser:
        return Phraser(_FIRST_LIMIT)

    def phonemes(self, voice: str, text: str) -> list[str]:
        phonemes = "".join(self._phonemizers[voice[0]](text)).strip()
        return list(phonemes.translate(_ENGLISH) if self.languages[voice] == "en" else phonemes)

    def synthesize(self, voice: str, phonemes: list[str], seed: int, settings: PhraseSampling) -> Payload:
        ids = [self._vocabulary[phoneme] for phoneme in phonemes if phoneme in self._vocabulary]
        style = self._styles[voice][max(0, len(ids) - 1)]
        feed = {
            "input_ids": np.array([[0, *ids, 0]]),
            "style": style[None],
            "speed": np.array([settings.speed], np.float32),
        }
        latents, harmonics = (np.ascontiguousarray(each[0].T) for each in self._session.run(None, feed))
        pause = np.array([_PAUSES.get(phonemes[-1], 0) / settings.speed], np.float32)
        return {"latents": latents, "harmonics": harmonics, "style": style[:128], "pause_after": pause}


def _read_styles(files: Files, voice: str) -> NDArray[np.float32]:
    styles = np.fromfile(files.voice(voice), "<f4")
    if styles.size < np.prod(_STYLES) or styles.size % _STYLES[1]:
        raise hub.damaged(files.voice(voice), f"a voice is {_STYLES[0]} rows of {_STYLES[1]} floats")
    return styles.reshape(-1, _STYLES[1])


def _phonemizer(language: str) -> Phonemizer:
    """Through a Piper voice with no model, since espeak has one state in a process, and piper-tts its lock."""
    config = PiperConfig(0, 1, 0, language, {}, PhonemeType.ESPEAK)
    return Phonemizer(PiperVoice(None, config))
