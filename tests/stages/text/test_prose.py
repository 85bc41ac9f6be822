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
    prose = Prose()
    spoken = ""
    for piece in pieces:
        prose.push(piece)
        spoken += prose.read(False, wanted)
    while not prose.finished:
        spoken += prose.read(True, wanted)
    return spoken, [prose.written(at + 1) for at in range(len(spoken))], prose.pauses, list(prose.warnings)


CASES = [
    ("2[3] in 1990[4], capital[1][2]. So.[^1] [7] And[1, 2][citation needed]", "2 in 1990, capital. So. And"),
    ("Press [1], take [1, 2] or a[0][1] [sic]", "Press 1, take 1, 2 or a 0 1 sic"),
    ("---\ntitle: A. B\n---\n# Hi", "Hi"),
    ("---\nNote: no front matter", "Note: no front matter"),
    ("A\n\n---\nNote: b\n\n---\nC\n===\n", "A Note: b C"),
    ("A <!-- b. C --> d\n<!--\n\n" + "long. " * 900 + "-->e", "A d e"),
    ('<div align="center"><img src="a, b.png">Tom &amp; Ann said &quot;hi&quot;</div>', 'Tom & Ann said "hi"'),
    ("<run now> if x<a and b>c, R&D; or 1 < 2", "<run now> if x<a and b>c, R&D; or 1 < 2"),
    ("<!DOCTYPE html><style>p { a: b }</style>The <script> tag<br>2<sup>3</sup> 1<b>2</b>", "The <script> tag 2^3 1 2"),
    ('[a]: https://example.com "T"\n[Ann]: Hello\n[^1]: A note.', "Ann: Hello A note."),
    ("[![a cat](c.png)](http://x.com/(y)) [the docs][ref] <https://a.com>", "a cat the docs https://a.com"),
    ("![a](data:image/png;base64," + "A" * 9000 + ") b", "a b"),
    ("A\n- ```py\n  x\n\n  ```\nB\n~~~~c\n~~~\ny\n~~~~\nC\n```d``` e", "A B C d e"),
    ("~~closed~~ open, ~5 ~~ 6", "open, ~5 ~~ 6"),
    ("***A*** `*b* <i>` \\*c\\* snake_case 2*3 (a+b)*c", "A *b* <i> *c* snake_case 2*3 (a+b)*c"),
    ("---\r\na: b\r\n---\r\n1. \0c\r\n```\r\nd\r\n```\r\ne", "1. c e"),
    ("这是**重要**的", "这是重要的"),
    ("> 1. [x] one\n    - two\n• three\n42.", "1. one two three 42."),
    ("a | b\n--|--\nc|d\n\nP(A|B) | d", "a b c d P(A|B) d"),
    ("$5-$10, US$5 or 5$, $HOME and $PATH, $$, $3 or $4", "$5-$10, US$5 or 5$, $HOME and $PATH, $$, $3 or $4"),
    ("$$\n\\frac{\\pi}{n - 1}\n$$ \\[a \\ne b\\] C:\\times\\to", "π ÷ n − 1 a ≠ b C:\\times\\to"),
    ("unani-\r\n mous so\xadft pre-\nand", "unanimous soft pre- and"),
    ("well-\nknown mother-\nin-law Anglo-\nSaxon", "well-known mother-in-law Anglo-Saxon"),
    ("𝐁𝐨𝐥𝐝 oﬃce ２ x² ½ 你好，", "Bold office 2 x² ½ 你好，"),
    ("Tags:\n<script> runs code.\n<p> makes a paragraph.", "Tags: <script> runs code. makes a paragraph."),
    ("Para one.\n\n<!-- note\n\nPara two. <!-- b --> Three.", "Para one. note Para two. Three."),
    ("<style> is CSS. So:\n<style>a {}</style> Done.\n<script>", "<style> is CSS. So: Done. <script>"),
    ("Sure! <think>secret plan</think> Done. Hello <script>var a=1;</script>", "Sure! Done. Hello"),
    ("<a b=c>A</a> <input disabled value='1'>B <br> C <b>D</b> E <script>\nf\n</script>", "A B C D E"),
    ("Price range:\n~~~~~~~~~~~~\nThe hotel is nice.\n~~~\nGo.", "Price range: The hotel is nice. Go."),
    ("long-\ner full-\ny high-\nest a-\nbove short-\nened x-\nray", "longer fully highest above shortened x-ray"),
    ("It is the capital [1]. In Paris [2][3], and", "It is the capital . In Paris , and"),
    ("Press [1]. Take option [2], or [3][4]. A list [1, 2].", "Press 1. Take option 2, or 3 4. A list 1, 2."),
    ("In 1990<sup>4</sup> it fell.<sup>5,6</sup> 10<sup>4</sup>", "In 1990 it fell. 10^4"),
    ("x[1] = 5, row[1][2] = y[3], matrix[row][col], word[s]", "x 1 = 5, row 1 2 = y 3, matrix row col, words"),
    ("Tickets: $5-10$.", "Tickets: $5-10."),
    ("$2x$, $42$, $2 + 2$ and $3 \\cdot (4)$", "2 x, 42, 2 + 2 and 3 × (4)"),
    ("---\nTitle: My talk\nHello, all.\n\nMore here.\n\n---\nBye.", "Title: My talk Hello, all. More here. Bye."),
    ("\ufeff---\n# why\ntags:\n- a\n\nb: |\n  c d\n---\nHi", "Hi"),
    ("\ufeff---\n# Title\n- a\n---\nHi", "Title a Hi"),
    ("[Bob]: yes/no\n[Host]: 3.5\n[a]: docs/b.md 'c d'\n[//]: # (e)", "Bob: yes/no Host: 3.5"),
    *((text, text) for text in [
        "<style> is a tag for CSS. It goes in the head.", "If a -> <!-- then all. Next sentence.",
        "When x<y and z=3 we get w>2.", "If a<b and b=c then c>a.", "Dear <Name>, your <Address> is <Link>.",
        "Use the <table> element", "Pay $20 (US$) now", "$3/lb, 4$ each",
    ]),
]  # fmt: skip


@pytest.mark.parametrize(("written", "spoken"), CASES, ids=lambda text: ascii(text[:12]))
def test_markup_is_not_said_and_what_only_looks_like_it_is(written, spoken):
    assert " ".join(words([written])[0].split()) == spoken
    assert words(written, wanted=3) == words([written])


@pytest.mark.parametrize(
    ("written", "spoken", "warns"),
    [
        ("\n<think>Cut off. While", "", True),
        ("A\n```python\ncut = off", "A", True),
        ("A\n```\nx = 1\n```", "A", True),
        ("Here:\n```\nx = 1```\nThat sets x.", "Here: That sets x.", True),
        ("> ```\n> code\n\nProse after.", "Prose after.", True),
        ("- ```py\n  code\n\n  more\n\nProse after.", "Prose after.", True),
        ("1. A\n   ```py\n   code\n2. B", "1. A 2. B", True),
        ("A\n```\nNever closed. " + "More. " * 40, "A Never closed." + " More." * 40, False),
        ("```So it begins.\nAnd ends.", "So it begins. And ends.", False),
        ("```\nStray.\n```py\ncode\n```\nEnd.", "Stray. End.", True),
        ("> <think> is a tag. More.", "<think> is a tag. More.", False),
    ],
    ids=lambda value: ascii(value)[:14],
)
def test_code_and_reasoning_are_left_out_with_a_warning_or_else_are_said(written, spoken, warns):
    text, _, _, warnings = words([written])
    assert " ".join(text.split()) == spoken
    assert bool(warnings) == warns
    assert words(written, wanted=3) == words([written])


@pytest.mark.parametrize(
    "text",
    [
        "[Ann]: Hello there, how are you. I am fine.",
        "Use the ` key to open the console, then type it. It is simple.",
        "That is $$ pricey, I think. But good.",
        "[Intro music playing softly in the background. And then more words follow.",
        "---\nTitle: My talk\nHello everyone. Welcome to it.",
        "The <script> tag runs code. It is simple.",
    ],
)
def test_a_mark_that_may_never_close_holds_up_no_more_than_its_sentence(text):
    prose = Prose()
    prose.push(text)
    assert prose.read(False, 1000).endswith(text[-10:])


_MARKS = [
    *"*_`~$\\[]()<>!&;|#-=:^\"{}.,1a \n\r你\xad", "**", "~~", "$$", "```", "---\n", "\n\n", "<!--", "-->", "](", "[^1]",
    "[1]", "<b>", "</p>", "<think>", "</think>", "<sup>", "&amp;", "\\frac", "\\(", "\\)", "\\[", "\\]", "a: b\n",
    " word", "-\n", "1. ", "- ", "http://a.b", "ﬃ", "\n```", "\n```a b",
    "\n> ```a\n", "\n  ~~~a\n", "<style>", "</style>", "[a]: ", "word. A", "\n-|-\n", "\ufeff", "1990",
]  # fmt: skip


@settings(max_examples=200)
@given(st.lists(st.sampled_from(_MARKS), max_size=24), st.integers(1, 9))
def test_nothing_depends_on_how_the_text_arrived(pieces, wanted):
    text = "".join(pieces)
    whole = words([text])
    assert words(pieces, wanted) == words(text) == whole
    assert whole[1] == sorted(whole[1])
    assert all(0 < end <= len(text) for end in whole[1])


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
    spoken, ends, _, _ = words([text])
    shown = _Shown()
    shown.feed(MarkdownIt("commonmark").enable("table").disable("html_block").render(text))
    assert spoken.split() == shown.text.split()
    for word in re.finditer(r"w\d+", spoken):
        assert re.search(rf"{word[0]}`?\Z", text[: ends[word.end() - 1]])


@pytest.mark.parametrize("unit", ["[^", "[a]( ", "<a ", "<!-- ", "~~a ", "$a ", "`a``", "[a][", "<a b='", "&a"])
def test_the_parser_reads_each_character_a_few_times_at_most(unit, monkeypatch):
    seen = []
    tokens = markup._tokens
    monkeypatch.setattr(markup, "_tokens", lambda text: seen.append(len(text)) or tokens(text))
    words([text := "a " + unit * 200])
    assert 0 < sum(seen) <= 6 * len(text)
