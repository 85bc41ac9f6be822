"""Cut streaming text into phrases to speak, and strip from them the signs that are not meant to be heard."""

import unicodedata
from dataclasses import dataclass

import regex

from omni.media import sentence_breaks
from stages.text import Prose
from stages.text.normalization import forms

FIRST_LIMIT = 64  # characters before speech starts even without a clause
FIRST_CONNECTIVE = 15  # characters before speech may start at a connective, such as "and"
MIN_LIMIT = 32
MAX_LIMIT = 280
# Also under load, text is written several times faster than it is spoken. A phrase at most this many times as long as
# all before it is ready before they have been played.
GROWTH = 2
STRETCH = 16  # characters by which a limit gives way, when it falls in a written form with no cut before it
CLAUSES_UNTIL = 48  # characters; after them whole sentences are spoken, which sounds better
_WINDOW = MAX_LIMIT + forms.LOOKAHEAD

# Before these words a speaker may draw breath, but not within "two hundred and five" or "ten to twenty".
_CONNECTIVE = regex.compile(
    r"(?<=\p{L})(?<!\b(?:one|two|three|four|five|six|seven|eight|nine|ten|twelve|\w+teen|\w+[nrfx]ty|hundred|thousand))"
    r" (?=(?:and|but|or|yet|so|because|that|which|who|when|where|while|if|to|for|with|by|from) )"
)
_LAST_SPACE = regex.compile(r"(?r)(?<!\b(?i:an?|the|of|in|on|at|to|for|with|by|from|and|or|your|its|our)) ")
_OPEN_LINK = regex.compile(r"(?:://|\bwww\.)\S*+\Z")
_WORD = regex.compile(r"[\p{L}\p{N}]")


@dataclass(frozen=True)
class Phrase:
    text: str  # without markup
    ends: tuple[int, ...]  # for each of its characters, an offset in the text as it was written
    pause: float  # seconds that the layout asks for before it
    in_link: bool  # whether it begins inside a bare link, too long for one phrase


class Phraser:
    """A cut depends only on the text up to the word after it, and never on how the text arrived."""

    def __init__(self, first_limit: int = FIRST_LIMIT) -> None:
        self._first_limit = first_limit
        self.prose = Prose()
        self._text = ""
        self._start = 0  # of `_text`, in the prose
        self._spoken = 0  # characters in phrases with words
        self._in_link = False

    def push(self, text: str) -> None:
        self.prose.push(text)

    def pop(self, ended: bool) -> Phrase | None:
        """The next phrase, if the text so far decides it."""
        limit = min(max(GROWTH * self._spoken, MIN_LIMIT), MAX_LIMIT) if self._spoken else self._first_limit
        self._text += self.prose.read(ended, _WINDOW - len(self._text))
        text = self._text[:_WINDOW]
        ended = self.prose.finished
        while (cut := self._find_cut(text, limit, ended)) is None:
            limit = min(limit + STRETCH, MAX_LIMIT)
        if not cut and ended:
            cut = len(text)
        if not cut:
            return None
        ends = tuple(self.prose.written(self._start + at + 1) for at in range(cut))
        phrase = Phrase(text[:cut], ends, self.prose.pauses.get(self._start, 0), self._in_link)
        self._text = self._text[cut:]
        self._start += cut
        self._in_link = bool(_OPEN_LINK.search(f"://{phrase.text}" if self._in_link else phrase.text))
        self._spoken += len(speakable(phrase))
        return phrase

    def _find_cut(self, ahead: str, limit: int, ended: bool) -> int | None:
        """0 if more text must come, and None if every cut within `limit` would split a written form."""
        text = ahead[: limit + 1]
        clause = 0
        connectives = [match.end() for match in _CONNECTIVE.finditer(text, FIRST_CONNECTIVE)]
        early = connectives[0] if connectives and not self._spoken else None
        for match in sentence_breaks(text):
            if early and match.start >= early:
                break
            if forms.splits_at_mark(text, match.end):
                continue
            if match.ends_sentence or (self._spoken < CLAUSES_UNTIL and _WORD.search(text, 0, match.start)):
                return match.end
            clause = match.end
        if early or len(text) <= limit:
            return early or 0
        return clause or max(connectives, default=0) or _last_cut(ahead, limit, ended)


def _last_cut(text: str, limit: int, ended: bool) -> int | None:
    good = [space.end() for space in _LAST_SPACE.finditer(text, 0, limit)]
    spaces = good + [at for at in range(limit, 0, -1) if text[at - 1] == " "]
    for at in (at for at in spaces if at > limit // 4 or limit == MAX_LIMIT):  # a lone word is no phrase
        if (splits := forms.splits_at_space(text, at, ended)) is None:
            return 0
        if not splits:
            return at
    if not spaces and (at := forms.unspaced_cut(text, limit)):
        return at
    return None if limit < MAX_LIMIT else next(iter(spaces), limit)


_POWER = regex.compile(r"(?<=\d)\*\*(?=\d)")
_PRODUCT = regex.compile(r"(?<=\d)\*(?=\d)|(?<=\w) \* (?=\w)")
# Stars in "un*believ*able" or in "f*ck" are no operators.
_POWER_OF_NAMES = regex.compile(
    r"(?<=(?<![\w*])\w{1,12}|\))\*\*(?=(?:\d{1,9}|\p{L})\b(?!\*))|(?<=[\w)]) \*\* (?=[\w(])"
)
_PRODUCT_OF_NAMES = regex.compile(
    r"(?<=[\w)]) \* (?=[\w($-])|(?<=\d|\))\*(?=[\w(])|(?<=\w)\*(?=[\d(])"
    r"|(?<=(?<![\w*])(?:\w{1,12}\*){0,8}\p{L}{1,2})(?<!\bsh)\*(?=\p{L}\b)|(?<=(?<![\w*])\w{3,24})\*(?=\p{L}{1,24}+(?![\w*]))"
)
_SILENT = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (
            r"[©®™]|[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\u200d\ufe0f\u20e3\ufffd]",
            " ",
        ),
        (r"[\U000e0020-\U000e007f]|[*`]|~~", ""),
        (r"[\[\]]", " "),  # Piper reads [[...]] as phonemes
        (r"[|•\\\p{Cc}]|(?<!\w)#+(?!\d)|[-=]{3,}", " "),
    ]
]
_EDGE_UNDERSCORE = regex.compile(r"(?<![^\W_])_|_(?![^\W_])")
_LINK = regex.compile(r"(?<=://|\bwww\.)\S++")


def speakable(phrase: Phrase, english: bool = True, for_rules: bool = False) -> str:
    """The phrase without stray marks and emoji; empty if no word is left.

    `for_rules` keeps what `normalize` has rules for: operators, and links and mail addresses in one piece.
    """
    text = unicodedata.normalize("NFC", phrase.text)
    if for_rules:
        if phrase.in_link:
            text = regex.sub(r"^\S+", "", text)
        text = _LINK.sub(lambda link: regex.sub(r"[*|#_]|[-=]{3,}", "/", link[0].rstrip("*_|")), text)
        text = _PRODUCT_OF_NAMES.sub(" × ", _POWER_OF_NAMES.sub("^", _POWER.sub("^", text)))
        text = _EDGE_UNDERSCORE.sub(" ", text)
    else:  # espeak names the signs in the voice's language
        text = _POWER.sub(" to the power of " if english else " ^ ", text)
        text = _PRODUCT.sub(" times " if english else " × ", text).replace("_", " ")
    for pattern, replacement in _SILENT:
        text = pattern.sub(replacement, text)
    text = regex.sub(r" (?=[.,!?;:](?: |$))", "", " ".join(text.split()))
    return text if _WORD.search(text) else ""
