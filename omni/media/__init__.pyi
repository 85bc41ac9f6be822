from .decode import decode_audio, file_bytes, refusal
from .interrupt import while_wanted
from .pictures import VideoSource, decode_image
from .sentences import sentence_breaks
from .vad import SpeechDetector
from .voice import decode_voice, voice_digest

__all__ = [
    "SpeechDetector",
    "VideoSource",
    "decode_audio",
    "decode_image",
    "decode_voice",
    "file_bytes",
    "refusal",
    "sentence_breaks",
    "voice_digest",
    "while_wanted",
]
