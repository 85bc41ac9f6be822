from .decode import decode_audio, refusal
from .interrupt import while_wanted
from .pictures import VideoSource, decode_image
from .sentences import sentence_breaks
from .vad import SpeechDetector

__all__ = [
    "SpeechDetector",
    "VideoSource",
    "decode_audio",
    "decode_image",
    "refusal",
    "sentence_breaks",
    "while_wanted",
]
