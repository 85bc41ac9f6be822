"""Text and sound as Jupyter shows them. All text is escaped, and none of it is read as TeX."""

import base64
from html import escape

import numpy as np
from numpy.typing import NDArray

from omni.media.encode import encode

_WAV_SECONDS = 20  # a longer player holds MP3, to keep the notebook small


def text(value: str, style: str = "") -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;{style}">{escape(value)}</div>'


def aside(value: str) -> str:
    return text(value, "opacity:.7;font-size:90%")


def player(samples: NDArray[np.float32], rate: int) -> str:
    format, kind = ("wav", "wav") if len(samples) <= _WAV_SECONDS * rate else ("mp3", "mpeg")
    data = base64.b64encode(encode(samples, rate, format)).decode()
    return f'<audio controls src="data:audio/{kind};base64,{data}"></audio>'
