"""The talker's prompt, as ids: a text token, and a frame of codes or a single one, whose embeddings are added."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stages.qwen.tts.checkpoint import TTSCheckpoint
from stages.qwen.tts.settings import TTSSampling

NO_CODE = -1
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
        self._config = checkpoint.raw
        self._talker = checkpoint.talker
        self._tokenizer = tokenizer
        self.pad: int = self._config["tts_pad_token_id"]
        self.end: int = self._config["tts_eos_token_id"]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def prompt(
        self, voice: VoicePrompt, text: Sequence[int], streams: bool, settings: TTSSampling
    ) -> NDArray[np.int64]:
        """[tokens, 1 + groups]. `text` is the tokens that belong in the prompt, the voice's first."""
        talker = self._talker
        start = self._config["im_start_token_id"]
        header = [start, *self.encode("assistant\n")]
        if instructions := getattr(settings, "instructions", ""):
            turn = [start, *self.encode(f"user\n{instructions}"), self._config["im_end_token_id"], *self.encode("\n")]
            header = turn + header
        ids = [[token] for token in header]
        ids += [[self.pad, tag] for tag in self._tags(voice, settings.language.lower())]
        ids.append([self._config["tts_bos_token_id"], talker["codec_pad_id"]])
        if not streams:
            ids += [[token, talker["codec_pad_id"]] for token in text]
            text = ()
        frames = [[talker["codec_bos_id"]], *voice.frames]
        ids += [[text[at] if at < len(text) else self.pad, *frame] for at, frame in enumerate(frames)]
        return np.array([row + [NO_CODE] * (1 + talker["num_code_groups"] - len(row)) for row in ids], np.int64)

    def _tags(self, voice: VoicePrompt, language: str) -> list[int]:
        """The codes that name the language and the speaker."""
        talker = self._talker
        if language in ("auto", "chinese"):
            language = (talker.get("spk_is_dialect") or {}).get(voice.speaker) or language
        named = [] if language == "auto" else [talker["codec_language_id"][language]]
        think = talker["codec_think_id" if named else "codec_nothink_id"]
        tags = [think, talker["codec_think_bos_id"], *named, talker["codec_think_eos_id"]]
        if voice.speaker:
            tags.append(talker["spk_id"][voice.speaker])
        elif voice.x_vector is not None:
            tags.append(X_VECTOR)
        return tags
