"""Cut streaming text into phrases to speak, and strip from them what is not meant to be heard."""

from dataclasses import dataclass

import regex

from omni.media import sentence_breaks

FIRST_LIMIT = 64  # characters before speech starts even without a clause
FIRST_JOINT = 15  # characters before speech may start at a joint
MIN_LIMIT, MAX_LIMIT = 32, 280
# Also under load, text is written several times faster than it is spoken. A phrase at most this many times as long as
# all before it is ready before they have been played.
GROWTH = 2
CLAUSES_UNTIL = 48  # characters; after them whole sentences are spoken, which sounds better

# Before these words a speaker may draw breath, but not within "two hundred and five" or "ten to twenty".
_JOINT = regex.compile(
    r"(?<=\p{L})(?<!\b(?:one|two|three|four|five|six|seven|eight|nine|ten|twelve|\w+teen|\w+[nrfx]ty|hundred|thousand))"
    r" (?=(?:and|but|or|yet|so|because|that|which|who|when|where|while|if|to|for|with|by|from) )"
)
_LAST_SPACE = regex.compile(r"(?r)(?<!\b(?i:an?|the|of|in|on|at|to|for|with|by|from|and|or|your|its|our)) ")
_OPEN_ADDRESS = regex.compile(r"\]\([^)\s]*\Z")
_WORD = regex.compile(r"[\p{L}\p{N}]")


@dataclass(frozen=True)
class Phrase:
    start: int  # in the whole text
    text: str
    starts_line: bool
    in_address: bool  # whether it begins inside a link's address


class Phraser:
    """A cut depends only on the text up to the word after it, and never on how the text arrived."""

    def __init__(self) -> None:
        self._text = ""  # not yet cut
        self._start = 0
        self._spoken = 0  # characters in phrases with words
        self._starts_line = True
        self._in_address = False

    def push(self, text: str) -> None:
        self._text += text

    def pop(self, ended: bool) -> Phrase | None:
        """The next phrase, if the text so far decides it."""
        limit = min(max(GROWTH * self._spoken, MIN_LIMIT), MAX_LIMIT) if self._spoken else FIRST_LIMIT
        cut = self._find_cut(self._text[: limit + 1], limit) or (len(self._text) if ended else 0)
        if not cut:
            return None
        phrase = Phrase(self._start, self._text[:cut], self._starts_line, self._in_address)
        self._text, self._start = self._text[cut:], self._start + cut
        self._starts_line = phrase.text.endswith("\n") or (self._starts_line and phrase.text.isspace())
        self._in_address = bool(_OPEN_ADDRESS.search("](" * self._in_address + phrase.text))
        self._spoken += len(speakable(phrase))
        return phrase

    def _find_cut(self, text: str, limit: int) -> int:
        clause, joints = 0, [found.end() for found in _JOINT.finditer(text, FIRST_JOINT)]
        early = joints[0] if joints and not self._spoken else None
        for found in sentence_breaks(text):
            if early and found.start >= early:
                break
            if found.ends_sentence or (self._spoken < CLAUSES_UNTIL and _WORD.search(text, 0, found.start)):
                return found.end
            clause = found.end
        if early or len(text) <= limit:
            return early or 0
        space = _LAST_SPACE.search(text, 0, limit)
        return clause or max(joints, default=0) or (space.end() if space else text.rfind(" ", 0, limit) + 1) or limit


_LINE_MARKS = regex.compile(r"^\s*(?:(?:```|~~~).*|(?:(?:#{1,6}|[-+*•]|\[[ xX]\])\s+|>\s*)+)")
_SILENT = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\]\([^)\s]*\)?|!(?=\[)", ""),  # a link's address; its label is kept
        (r"</?(?:br|b|i|u|em|strong|p|code|sub|sup)\s*/?>", " "),
        (r"(?<=\d)\*\*(?=\d)", " to the power of "),
        (r"(?<=\d)\*(?=\d)|(?<=\w) \* (?=\w)", " times "),
        (
            r"[©®™]|[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\u200d\ufe0f\u20e3\ufffd]",
            " ",
        ),
        (r"[\U000e0020-\U000e007f]|[*`\[\]\\]|~~", ""),  # brackets too: Piper reads [[...]] as phonemes
        (r"[_|•\p{Cc}]|(?<!\w)#+(?!\d)|[-=]{3,}", " "),
    ]
]


def speakable(phrase: Phrase) -> str:
    """The phrase without Markdown marks and emoji; empty if no word is left."""
    text = _LINE_MARKS.sub("", phrase.text) if phrase.starts_line else "](" * phrase.in_address + phrase.text
    for pattern, replacement in _SILENT:
        text = pattern.sub(replacement, text)
    text = regex.sub(r" (?=[.,!?;:](?: |$))", "", " ".join(text.split()))
    return text if _WORD.search(text) else ""
