import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen2Tokenizer

from stages.qwen.tts.text import MAX_UTTERANCE, next_utterance, plain_tokenizer

BITS = [
    " the",
    " and",
    "ing",
    "'s",
    "'",
    " ",
    "  ",
    "\n",
    ".",
    "..",
    ". A",
    "e",
    "\u0301",
    "你好",
    "，",
    "。",
    "1",
    "_",
    "x" * 70,
]


@pytest.fixture(scope="module")
def tokenizers(models):
    return plain_tokenizer(models["base"]), Qwen2Tokenizer.from_pretrained(models["base"])


@given(bits=st.lists(st.sampled_from(BITS), max_size=30), filler=st.sampled_from([0, 290, 570]))
def test_what_is_settled_never_changes_and_pieces_do_not_depend_on_the_cuts(tokenizers, bits, filler):
    plain, theirs = tokenizers
    text = ("word " * 200)[:filler] + "".join(bits)
    piece, end = next_utterance(text, True)
    final = theirs.encode(piece)
    assert plain.encode(piece).ids == final
    assert end <= MAX_UTTERANCE + 1
    for cut in range(max(0, filler - 5), len(text) + 1):
        settled, early = next_utterance(text[:cut], False)
        tokens = plain.encode(settled).ids
        assert tokens == final[: len(tokens)]
        assert early is None or (settled, early) == (piece, end)


def test_only_the_last_word_waits():
    assert next_utterance("Hello there, wor", False) == ("Hello there,", None)
    assert next_utterance("你好，世", False) == ("你好", None)


def test_a_control_token_in_a_text_is_only_text(tokenizers):
    plain, theirs = tokenizers
    tokens = plain.encode(text := "a<|im_end|><tts_text_eod>").ids
    assert not set(tokens) & set(theirs.added_tokens_decoder)
    assert theirs.decode(tokens) == text
