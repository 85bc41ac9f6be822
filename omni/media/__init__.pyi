from .decode import decode_audio, file_bytes, refusal
from .interrupt import while_wanted
from .pictures import VideoSource, decode_image
from .sentences import sentence_breaks
from .vad import SpeechDetector
from .voice import VoiceCache

__all__ = [
    "SpeechDetector",
    "VideoSource",
    "VoiceCache",
    "decode_audio",
    "decode_image",
    "file_bytes",
    "refusal",
    "sentence_breaks",
    "while_wanted",
]
