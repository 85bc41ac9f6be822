"""The pauses that a talker's chunk asks its codec for."""

import numpy as np
from numpy.typing import NDArray

from omni import InvalidRequest, Payload

MAX_PAUSE = 5.0  # seconds


def silence(chunk: Payload, port: str, rate: int) -> NDArray[np.float32]:
    """Empty if the chunk has no pause on that port."""
    seconds = float(chunk.get(port, [0])[0])
    if not 0 <= seconds <= MAX_PAUSE:
        raise InvalidRequest(f"{port} must be from 0 to {MAX_PAUSE:g} seconds, not {seconds:g}", "inputs")
    return np.zeros(round(seconds * rate), np.float32)
