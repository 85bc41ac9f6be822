"""Text to Piper latents."""

from omni import Payload, StageContext
from stages.piper.model import TextEncoderFlow
from stages.piper.settings import SpeechSampling
from stages.piper.voices import VoiceFiles
from stages.speaking.talker import PhraseTalker


class PiperTalker(PhraseTalker):
    sampling = SpeechSampling

    def __init__(self, context: StageContext, voices: dict[str, VoiceFiles]) -> None:
        super().__init__(context)
        self.voices = {name: TextEncoderFlow(*voice.fetch(), context) for name, voice in voices.items()}
        self.languages = {name: voice.language for name, voice in self.voices.items()}
        for voice in self.voices.values():
            voice.latents(voice.phonemes("Hello there."), seed=0, temperature=1, speed=1)

    def phonemes(self, voice: str, text: str) -> list[str]:
        return self.voices[voice].phonemes(text)

    def synthesize(self, voice: str, phonemes: list[str], seed: int, settings: SpeechSampling) -> Payload:
        return {"latents": self.voices[voice].latents(phonemes, seed, settings.temperature, settings.speed)}
