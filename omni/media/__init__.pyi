from .decode import decode_audio, file_bytes, refusal
from .encode import Resampler
from .interrupt import while_wanted
from .pictures import VideoSource, decode_image
from .sentences import sentence_breaks
from .vad import SpeechDetector
from .voice import VoiceCache, decode_voice

__all__ = [
    "Resampler",
    "SpeechDetector",
    "VideoSource",
    "VoiceCache",
    "decode_audio",
    "decode_image",
    "decode_voice",
    "file_bytes",
    "refusal",
    "sentence_breaks",
    "while_wanted",
]
