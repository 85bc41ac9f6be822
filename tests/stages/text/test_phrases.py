import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.text.phrases import MAX_LIMIT, Phraser, speakable
from tests.stages.text import written
from tests.stages.text.test_prose import words

OPENING = "This opening sentence has enough words in it before its end. "


def cut(pieces):
    return list(written.phrases(pieces))


def spoken_phrases(text):
    return [spoken for phrase in cut([text]) if (spoken := speakable(phrase))]


def test_speech_starts_at_the_first_clause_and_goes_on_by_sentences():
    for text, first in [("Well, I", "Well, "), ("- **Well, I", "Well, "), ("Just $5, an", "Just $5, ")]:
        phraser = Phraser()
        phraser.push(text)
        assert phraser.pop(ended=False).text == first
    assert spoken_phrases(OPENING + "Later, clauses stay whole! Do they? Yes.")[1:] == [
        "Later, clauses stay whole!",
        "Do they?",
        "Yes.",
    ]


def test_without_a_clause_speech_starts_at_a_joint_and_a_long_phrase_ends_at_one():
    text = "Salt and pepper are tasty because they wake the tongue and make any plain dish seem far richer."
    assert spoken_phrases(text) == [
        "Salt and pepper are tasty",
        "because they wake the tongue",
        text[text.index("and make") :],
    ]
    assert len(spoken_phrases("There are two hundred and fifty of them.")) == 1
    assert spoken_phrases("It is among the very most famous capital cities in all of the modern world.")[0].endswith(
        "in all"
    )


@pytest.mark.parametrize(
    "sentence",
    [
        "Dr. Smith met Mrs. Jones at St. Paul's.",
        "It costs $3.50 or 1,000.25 yen at 10:30.",
        "The U.S. Army, e.g. Bravo company, left at 5 p.m. Monday.",
        "J. R. R. Tolkien wrote No. 5, etc. and more.",
        "1. Boil the water.",
        "See example.com now.",
    ],
)
def test_abbreviations_and_decimals_end_no_sentence(sentence):
    assert spoken_phrases(f"{OPENING}{sentence} Next.")[1:] == [sentence, "Next."]


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("## A **bold** and _quiet_ `plan`", "A bold and quiet plan"),
        ("- one\n* two\n> three\n\n---\n| a | b |\n|---|:-:|", "one two three a b"),
        ("See [the docs](https://example.com/a_b) ![a cat](c.png).", "See the docs a cat."),
        ("See [this](https://example.com/" + "long/" * 30 + ") now.", "See this now."),
        ("Hi 👋🏽 there 👨‍👩‍👧 🇫🇷 ❤️!", "Hi there!"),
        ("🙂🙂", ""),
        ("C# is #1 and 2 * 3 is -6", "C# is #1 and 2 times 3 is -6"),
        ("2**3 or 3 * x", "2 to the power of 3 or 3 times x"),
        ("Well—that", "Well— that"),
        ("[[h@loU]]", "h@loU"),
    ],
)
def test_markdown_and_emoji_are_not_read(text, spoken):
    assert " ".join(spoken_phrases(text)) == spoken


fragments = [
    "Dr",
    " and ",
    "some more words",
    "word",
    "Word",
    "3",
    ".",
    ". ",
    ", ",
    " ",
    "\n",
    "**",
    '"',
    "?",
    "🙂",
    "。",
    "](",
    ")",
    "x" * 40,
    "$1,250.50",
    "July 4",
    "VIII",
    "I",
    "No",
    "-",
    "https://",
]


@given(st.lists(st.sampled_from(fragments), max_size=80))
def test_cuts_depend_on_the_text_and_not_on_how_it_arrived(pieces):
    text = "".join(pieces)
    phrases = cut([text])
    assert cut(pieces) == cut(text) == phrases
    assert "".join(phrase.text for phrase in phrases) == words([text])[0]
    assert all(len(phrase.text) <= MAX_LIMIT + 1 for phrase in phrases)
