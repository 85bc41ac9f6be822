"""What a voice is given to say, with no model."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.text.markup import CELL, ITEM, PARAGRAPH
from tests.stages.text.written import CASES, phrases, read, spoken_form


@pytest.mark.parametrize(("written", "spoken"), CASES)
def test_written_english_is_said_as_a_person_says_it(written, spoken):
    assert spoken_form(written) == spoken


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It has 2[3] rivers. Born in 1990[4].", "It has two rivers. Born in nineteen ninety."),
        ("| May | 3 | 2020 |\n|---|---|---|\n| 10 | - | 12 |", "May three twenty twenty ten twelve"),
        ("Item|Qty|Price\n---|---|---\nMay|3|2020\n10|-|12", "Item Qty Price May three twenty twenty ten twelve"),
        ("Paris [1], in 1990<sup>4</sup>. So x[1] = 5.", "Paris, in nineteen ninety. So x one equals five."),
        ("Solve $2x + 3 = 7$ for $5-$10.", "Solve two x plus three equals seven for five dollars to ten dollars."),
        (r"$\frac{1}{2} \cdot \sqrt{16}$ is \boxed{2}.", "one half times the square root of sixteen is two."),
        (r"\(x^{2} - 1 \leq 10^{-3}\)", "x squared minus one is less than or equal to ten to the power of minus three"),
        ("a unani-\nmous deci-\nsion", "a unanimous decision"),
        ("cafe\u0301", "caf\u00e9"),
    ],
)  # fmt: skip
def test_markup_changes_no_number_and_no_word(written, spoken):
    assert spoken_form(written) == spoken


def number_in(words):
    """Reads number words back, apart from the library that wrote them."""
    ones = "zero one two three four five six seven eight nine ten eleven twelve thir four fif six seven eigh nine"
    values = {word + "teen" * (n > 12): n for n, word in enumerate(ones.split())}
    values |= {
        word + "ty": 10 * n for n, word in enumerate(re.findall(r"\w+", "twen thir for fif six seven eigh nine"), 2)
    }
    total = group = 0
    for word in re.findall(r"\b(?!and\b)\w+", words):
        if scale := {"thousand": 10**3, "million": 10**6, "billion": 10**9}.get(word):
            total = total + group * scale
            group = 0
        else:
            group = group * 100 if word == "hundred" else group + values[word]
    return total + group


@given(st.integers(2, 10**12 - 1), st.integers(2, 99))
def test_an_amount_keeps_its_value(dollars, cents):
    whole, part = re.fullmatch("(.+) dollars (.+) cents", spoken_form(f"${dollars:,}.{cents:02}")).groups()
    assert (number_in(whole), number_in(part)) == (dollars, cents)


@pytest.mark.parametrize(
    "form",
    [
        "$1,250.50", "€1.2 million", "8:05 pm", "July 4, 1776", "3 Feb 2025", "-4 °C", "12 km/h", "1 1/2 lbs",
        "World War II", "Henry VIII", "Dr. Lee", "No. 5", "(415) 555-2671", "x < 3", "a * b", "a@example.de",
        "10 - 12", "80 sq ft", "221 Baker St", "Chapter IV", "5 pm", "https://example.com/" + "long/" * 70,
    ],
    ids=lambda form: form[:20],
)  # fmt: skip
def test_a_form_is_said_alike_wherever_the_limit_of_a_phrase_falls(form):
    for length in range(max(1, 62 - len(form)), 66):
        lead = ("word " * 14)[:length].strip()
        assert spoken_form(f"{lead} {form} word word word").endswith(f" {spoken_form(form)} word word word")


def test_an_amount_in_text_without_spaces_is_not_cut():
    for length in range(54, 66):
        assert any("$1,250.50" in phrase.text for phrase in phrases(["字" * length + "$1,250.50" + "字" * 9]))


_GAPS = [
    " ",
    ", ",
    ". ",
    "\n",
    "\n\n",
    "\n- ",
    "\n# ",
    " and ",
    " some more plain words ",
    " 你好",
    " Привет ",
    "**",
    "-",
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(CASES), st.sampled_from(_GAPS)), max_size=8), st.integers(1, 9))
def test_the_reading_does_not_depend_on_how_the_text_arrived(parts, size):
    text = "".join(written.rstrip(".") + gap for (written, _), gap in parts)
    results = read([text], others=["ru"])
    assert read([text[at : at + size] for at in range(0, len(text), size)], others=["ru"]) == results
    ends = [end for result in results for _, end in result.word_ends]
    assert ends == sorted(set(ends))
    assert all(end <= len(text) for end in ends)


_SCRAPS = [
    *"0123456789$€%°:/.,-+^*'#<=@ ½²٣IVX",
    "May ",
    "pm",
    "th",
    "km",
    "e",
    "00",
    "9" * 30,
    "http://",
    "St. ",
    "ſept",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(_SCRAPS), max_size=14).map("".join))
def test_any_jumble_is_read_and_no_digit_is_left(text):
    assert not re.search(r"\d", spoken_form(text))


def test_other_languages_and_normalize_off_get_the_text_as_written():
    text = "Dr. Lee: $49.95, 15% um 8:05, Henry VIII."
    assert spoken_form(text, voice="de") == spoken_form(text, normalize=False) == text
    assert spoken_form("2 * 3 ist 2**3", voice="de") == "2 × 3 ist 2 ^ 3"


@pytest.mark.parametrize(
    ("text", "pauses"),
    [
        ("One. Two.\nA wrapped line.", [0, 0, 0]),
        ("\n\n# Title\nText. More.", [0, PARAGRAPH, 0]),
        ("Text.\n**Title**\nText.", [0, PARAGRAPH, PARAGRAPH]),
        ("One.\r\n\r\n \r\nTwo.", [0, PARAGRAPH]),
        ("Buy:\n- eggs. Ten.\n2. milk\nThen go.", [0, ITEM, 0, ITEM, ITEM]),
        ("One.\n\n你好\nTwo.", [0, PARAGRAPH]),
        ("Wait... what?", [0]),
        ("| a | b |\n|---|---|\n| c | d |\nText.", [0, CELL, ITEM, CELL, ITEM]),
        ("<h1>Title</h1><ul><li>One</li><li>Two</li></ul>", [0, PARAGRAPH, ITEM]),
    ],
)
def test_layout_gets_its_pauses(text, pauses):
    assert [result.pause for result in read([text]) if result.parts] == pauses


@pytest.mark.parametrize(
    ("text", "voice", "others", "parts", "skipped"),
    [
        ("Say 你好 twice", "en", [], [("en", "Say"), ("en", "twice")], "Han"),
        ("Say 你好 2 times", "en", ["ru", "zh"], [("en", "Say"), ("zh", "你好"), ("en", "two times")], None),
        ("Это стоит $5.", "en", ["uk", "ru"], [("ru", "Это стоит $5.")], None),
        ("Це їжа.", "en", ["ru"], [], "Cyrillic"),
        ("日本語です", "en", ["zh"], [], "Han"),
        ("Привет Bob", "ru", ["en"], [("ru", "Привет Bob")], None),
        ("A café has π seats", "en", [], [("en", "A café has π seats")], None),
    ],
)
def test_another_script_goes_to_a_voice_of_its_language_or_is_skipped(text, voice, others, parts, skipped):
    (result,) = read([text], voice, others)
    assert result.parts == parts
    assert [script for script, _ in result.skipped] == [skipped] * bool(skipped)


def test_a_given_think_block_is_not_spoken_and_a_mention_of_its_mark_is():
    assert spoken_form("<think>\nA secret. It has two sentences.\n</think>\n\nIt is four.") == "It is four."
    assert spoken_form("<think>a secret</think>It is four.") == "It is four."
    assert spoken_form("Write <think> first. Then go on.").endswith("Then go on.")
