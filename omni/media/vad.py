"""How likely it is that somebody speaks, by Silero VAD."""

import functools
import os
from importlib.metadata import distribution
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni.media.interrupt import while_wanted

_BATCH = 256  # frames in one call


@functools.cache
def _model() -> Any:
    """Read as a file, since importing the package would import torch."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


class SpeechDetector:
    """Follows one recording at 16 kHz."""

    FRAME = 512  # samples in one step of the model
    CONTEXT = 64  # samples before a frame that the model also sees

    def __init__(self) -> None:
        self._state = [np.zeros((1, 1, 128), np.float32)] * 2

    def probabilities(self, samples: NDArray[np.float32]) -> list[float]:
        """For each whole frame after the first CONTEXT samples. The next call goes on from the last of them."""
        if len(samples) < self.CONTEXT + self.FRAME:
            return []
        frames = np.lib.stride_tricks.sliding_window_view(samples, self.CONTEXT + self.FRAME)[:: self.FRAME]
        probabilities: list[float] = []
        for start in while_wanted(range(0, len(frames), _BATCH)):
            inputs = {"input": frames[start : start + _BATCH].copy(), "h": self._state[0], "c": self._state[1]}
            values, *self._state = _model().run(["speech_probs", "hn", "cn"], inputs)
            probabilities += values.ravel().tolist()
        return probabilities
