"""The words of a text, with no model."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stages.text import Prose, markup


def words(pieces, wanted=10**9):
    """(what is said, the written offset of each character, the pauses, the warnings)"""
    prose, said = Prose(), ""
    for piece in pieces:
        prose.push(piece)
        said += prose.read(False, wanted)
    while not prose.finished:
        said += prose.read(True, wanted)
    return said, [prose.written(at + 1) for at in range(len(said))], prose.pauses, list(prose.warnings)


CASES = [
    ("2[3] in 1990[4], capital[1][2]. So.[^1] [7] And[1, 2][citation needed]", "2 in 1990, capital. So. And"),
    ("Press [1], take [1, 2] or a[0][1] [sic]", "Press 1, take 1, 2 or a0 1 sic"),
    ("---\ntitle: A. B\n---\n# Hi", "Hi"),
    ("---\nNote: no front matter", "Note: no front matter"),
    ("A\n\n---\nNote: b\n\n---\nC\n===\n", "A Note: b C"),
    ("A <!-- b. C --> d\n<!--\n\n" + "long. " * 900 + "-->e", "A d e"),
    ('<div align="center"><img src="a, b.png">Tom &amp; Ann said &quot;hi&quot;</div>', 'Tom & Ann said "hi"'),
    ("<run now> if x<a and b>c, R&D; or 1 < 2", "<run now> if x<a and b>c, R&D; or 1 < 2"),
    ("<!DOCTYPE html><style>p { a: b }</style>The <script> tag<br>2<sup>3</sup> 1<b>2</b>", "The tag 2^3 1 2"),
    ('[a]: https://example.com "T"\n[Ann]: Hello\n[^1]: A note.', "Ann: Hello A note."),
    ("[![a cat](c.png)](http://x.com/(y)) [the docs][ref] <https://a.com>", "a cat the docs https://a.com"),
    ("![a](data:image/png;base64," + "A" * 9000 + ") b", "a b"),
    ("A\n- ```py\n  x\n\n  ```\nB\n~~~~\n~~~\ny\n~~~~\nC\n```d``` e", "A B C d e"),
    ("~~closed~~ open, ~5 ~~ 6", "open, ~5 ~~ 6"),
    ("***A*** `*b* <i>` \\*c\\* snake_case 2*3 (a+b)*c", "A *b* <i> *c* snake_case 2*3 (a+b)*c"),
    ("---\r\na: b\r\n---\r\n1. \0c\r\n```\r\nd\r\n```\r\ne", "1. c e"),
    ("这是**重要**的", "这是重要的"),
    ("> 1. [x] one\n    - two\n• three\n42.", "1. one two three 42."),
    ("a | b\n--|--\nP(A|B) | d", "a b P(A|B) d"),
    ("$5-$10, US$5 or 5$, $HOME and $PATH, $$, $3 or $4", "$5-$10, US$5 or 5$, $HOME and $PATH, $$, $3 or $4"),
    ("$$\n\\frac{\\pi}{n - 1}\n$$ \\[a \\ne b\\] C:\\times\\to", "π ÷ n − 1 a ≠ b C:\\times\\to"),
    ("unani-\r\n mous so\xadft pre-\nand", "unanimous soft pre- and"),
    ("well-\nknown mother-\nin-law Anglo-\nSaxon", "well-known mother-in-law Anglo-Saxon"),
    ("𝐁𝐨𝐥𝐝 oﬃce ２ x² ½ 你好，", "Bold office 2 x² ½ 你好，"),
]  # fmt: skip


@pytest.mark.parametrize(("written", "said"), CASES, ids=lambda text: ascii(text[:12]))
def test_markup_is_not_said_and_what_only_looks_like_it_is(written, said):
    assert " ".join(words([written])[0].split()) == said
    assert words(written, wanted=3) == words([written])


_MARKS = [
    *"*_`~$\\[]()<>!&;|#-=:^\"{}.,1a \n\r你\xad", "**", "~~", "$$", "```", "---\n", "\n\n", "<!--", "-->", "](", "[^1]",
    "[1]", "<b>", "</p>", "<think>", "</think>", "<sup>", "&amp;", "\\frac", "\\(", "\\)", "\\[", "\\]", "a: b\n",
    " word", "-\n", "1. ", "- ", "http://a.b", "ﬃ",
]  # fmt: skip


@settings(max_examples=200)
@given(st.lists(st.sampled_from(_MARKS), max_size=24), st.integers(1, 9))
def test_nothing_depends_on_how_the_text_arrived(pieces, wanted):
    text = "".join(pieces)
    whole = words([text])
    assert words(pieces, wanted) == words(text) == whole
    assert whole[1] == sorted(whole[1]) and all(0 < end <= len(text) for end in whole[1])


class _Shown(HTMLParser):
    text = ""

    def handle_data(self, data):
        self.text += data


_SPANS = ["{}", "*{}*", "**{}**", "__{}__", "`{}`", "[{}](/a_(b) 'c')", "<b>{}</b>", "<!-- {} -->", "{}&eacute;"]
_BLOCKS = ["{}", "# {}", "- {}", "> {}", "> - {}", "{}\n---", "| {} |\n|---|", "<p>\n\n{}\n\n</p>", "{}\n\n[a]: /b"]


@given(st.lists(st.tuples(st.sampled_from(_BLOCKS), st.lists(st.sampled_from(_SPANS), min_size=1)), max_size=5))
def test_the_words_are_those_that_a_browser_shows_of_the_whole_document(blocks):
    names = (f"w{number}" for number in range(10**6))
    text = "\n\n".join(
        block.format(" ".join(span.format(next(names)) for span in spans) + " end") for block, spans in blocks
    )
    said, ends, _, _ = words([text])
    shown = _Shown()
    shown.feed(MarkdownIt("commonmark").enable("table").disable("html_block").render(text))
    assert said.split() == shown.text.split()
    for word in re.finditer(r"w\d+", said):
        assert re.search(rf"{word[0]}`?\Z", text[: ends[word.end() - 1]])


@pytest.mark.parametrize("unit", ["[^", "[a]( ", "<a ", "<!-- ", "~~a ", "$a ", "`a``", "[a][", "<a b='", "&a"])
def test_the_parser_reads_each_character_a_few_times_at_most(unit, monkeypatch):
    seen, tokens = [], markup._tokens
    monkeypatch.setattr(markup, "_tokens", lambda text: seen.append(len(text)) or tokens(text))
    words([text := "a " + unit * 200])
    assert 0 < sum(seen) <= 6 * len(text)
