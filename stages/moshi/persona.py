"""The rows that open a call to PersonaPlex: a voice, silence, the role's text, and silence again."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni import ConfigError
from stages.moshi.checkpoint import DELAYS

PAD = 3  # the text token of a frame with no word
SILENCE = [948, 243, 1178, 546, 1736, 1030, 1978, 2008]  # Mimi's codes
SINE = [430, 1268, 381, 1611, 1095, 1495, 56, 472]  # for 440 Hz, which stands on the caller's side of a prompt
_SILENT_FRAMES = 6
_TAG = "<system>"
_DELAYED = np.array(DELAYS, bool)


class Voice(NamedTuple):
    embeddings: Tensor  # [rows, width]
    rows: np.ndarray  # [2, 17]: the next row, and the one after it, of which only the delayed tokens are known

    @classmethod
    def read(cls, name: str, data: bytes) -> "Voice":
        """Its `cache` is a ring of rows of tokens."""
        try:
            stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            embeddings = stored["embeddings"].flatten(1)
            ring = stored["cache"][0].T.numpy()
        except (pickle.UnpicklingError, RuntimeError, KeyError, TypeError) as error:
            raise ConfigError(f"the voice {name} cannot be read ({type(error).__name__}); save it again") from None
        return cls(embeddings, ring.take([len(embeddings), len(embeddings) + 1], 0, mode="wrap"))


def prompt_rows(voice: Voice, role: str, tokenizer: Any) -> np.ndarray:
    """[rows, 17], which follow the voice's embeddings."""
    role = " ".join(role.replace(_TAG, " ").split())
    text = [
        *[PAD] * _SILENT_FRAMES,
        *(tokenizer.encode(f"{_TAG} {role} {_TAG}") if role else ()),
        *[PAD] * _SILENT_FRAMES,
    ]
    rows = np.array([[token, *SILENCE, *SINE] for token in text])  # the codes are alike in all, and so when delayed
    rows[0, _DELAYED] = voice.rows[1, _DELAYED]
    return np.concatenate([voice.rows[:1], rows])
