"""The talker's input rows, as ids: a text token, and a frame of codes or a single one, whose embeddings are added."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stages.qwen.tts.checkpoint import TTSCheckpoint

NONE = -1
X_VECTOR = -2  # in place of a code


@dataclass
class VoicePrompt:
    speaker: str | None = None
    x_vector: NDArray[np.float32] | None = None
    # For cloning in context: speech to go on from, and its words.
    tokens: list[int] = field(default_factory=list)
    frames: list[list[int]] = field(default_factory=list)


class PromptBuilder:
    def __init__(self, checkpoint: TTSCheckpoint, tokenizer: Tokenizer) -> None:
        self._top = checkpoint.raw
        self._own = checkpoint.talker
        self._tokenizer = tokenizer
        self.pad: int = self._top["tts_pad_token_id"]
        self.end: int = self._top["tts_eos_token_id"]

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def rows(
        self, voice: VoicePrompt, text: Sequence[int], whole: bool, language: str, instructions: str
    ) -> NDArray[np.int64]:
        """[rows, 1 + groups]. `text` is the tokens that belong in the prompt, the voice's first."""
        top = self._top
        own = self._own
        start = self._top["im_start_token_id"]
        header = [start, *self.tokens("assistant\n")]
        if instructions:
            header = [start, *self.tokens(f"user\n{instructions}"), top["im_end_token_id"], *self.tokens("\n"), *header]
        if language in ("auto", "chinese"):
            language = (own.get("spk_is_dialect") or {}).get(voice.speaker) or language
        named = [] if language == "auto" else [own["codec_language_id"][language]]
        think = own["codec_think_id" if named else "codec_nothink_id"]
        tags = [think, own["codec_think_bos_id"], *named, own["codec_think_eos_id"]]
        tags += [own["spk_id"][voice.speaker]] if voice.speaker else [X_VECTOR] * (voice.x_vector is not None)
        rows = [[token] for token in header] + [[self.pad, tag] for tag in tags]
        rows.append([top["tts_bos_token_id"], own["codec_pad_id"]])
        if whole:
            rows = rows + [[token, own["codec_pad_id"]] for token in text]
            text = ()
        sound = [[own["codec_bos_id"]], *voice.frames]
        rows += [[text[at] if at < len(text) else self.pad, *codes] for at, codes in enumerate(sound)]
        return np.array([row + [NONE] * (1 + own["num_code_groups"] - len(row)) for row in rows], np.int64)
