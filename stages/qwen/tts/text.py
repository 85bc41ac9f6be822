"""A text that is still coming, as utterances and their tokens. Neither depends on how the text was cut."""

from pathlib import Path

import regex
from tokenizers import Tokenizer

from omni.media import sentence_breaks

MIN_UTTERANCE = 300
MAX_UTTERANCE = 600  # characters
# Where Qwen's pre-tokenizer always splits, so that no token before it can change. It searches from the end.
_SPLIT = regex.compile(r"(?r)(?<=\S)(?= )|(?<=\p{L})(?=\p{P})")


def plain_tokenizer(folder: Path) -> Tokenizer:
    """With no added tokens, so that `<|im_end|>` in a text is only text."""
    from transformers import Qwen2Tokenizer

    whole = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    plain = Tokenizer(whole.model)
    plain.normalizer = whole.normalizer
    plain.pre_tokenizer = whole.pre_tokenizer
    return plain


def next_utterance(text: str, ended: bool) -> tuple[str, int | None]:
    """The part of the first utterance whose tokens are settled, and where the utterance ends, if that is known."""
    head = text[: MAX_UTTERANCE + 1]
    end = next((mark.end for mark in sentence_breaks(head) if mark.ends_sentence and mark.start >= MIN_UTTERANCE), None)
    split = _SPLIT.search(head)
    settled = split.start() if split else 0
    if end is None and len(head) > MAX_UTTERANCE:
        end = settled or MAX_UTTERANCE
    elif end is None and ended:
        end = len(head)
    return (head[:settled].strip(), None) if end is None else (head[:end].strip(), end)
