from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from omni.engine.text.detokenizer import Detokenizer

ALPHABET = "ab é你🙂"


def run(pieces, stop=(), decode=None):
    detokenizer = Detokenizer(decode or (lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace")), stop)
    released = []
    for token in range(len(pieces)):
        released += detokenizer.push(token)
        if detokenizer.stopped:
            break
    return released + detokenizer.flush()


@given(
    st.text(ALPHABET),
    st.sets(st.integers(1, 60), min_size=5),
    st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=1),
)
def test_whole_characters_up_to_the_stop_string_wherever_tokens_cut_the_bytes(text, cuts, stop):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    released = run(pieces, stop)
    expected = text.split(stop[0])[0] if stop else text
    assert "".join(release.text for release in released) == expected
    tokens = [token for release in released for token in release.tokens]
    assert tokens == list(range(len(tokens)))
    assert expected.encode().startswith(b"".join(pieces[token] for token in tokens))


def test_a_token_is_held_only_while_it_may_begin_a_stop_string():
    words = ["go ", "EN", "ter"]
    detokenizer = Detokenizer(lambda ids: "".join(words[i] for i in ids), ["END"])
    assert [[r.text for r in detokenizer.push(i)] for i in range(3)] == [["go "], [], ["EN", "ter"]]


def test_a_character_cut_off_by_the_end_is_dropped():
    assert "".join(release.text for release in run([b"a", "你".encode()[:2]])) == "a"


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    words = [" a", "", " b"]
    released = run(words, decode=lambda ids: "".join(words[i] for i in ids).removeprefix(" "))
    assert "".join(release.text for release in released) == "a b"
