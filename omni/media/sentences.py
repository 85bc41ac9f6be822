"""Where a text that is still coming may be cut, so that each part can be spoken by itself."""

import regex

MAX_PART = 400  # characters; a text with no mark is cut at a space

# A mark counts once the next word has begun, so that neither "3.14" nor "Dr. Li" is cut.
_SENTENCE = (
    r"""(?<!\b(?:\p{Lu}|\d{1,2}|Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e))[.!?…]+["'”’)\]*]*[^\S\n]+(?=[^\s\p{Ll}])|[。！？\n]"""
)
_ENDS = {False: regex.compile(_SENTENCE), True: regex.compile(_SENTENCE + r"|[,;:][^\S\n]+(?=\S)|[，；：]")}


def first_part(text: str, clauses: bool = False) -> int:
    """The length of the first sentence or clause, or 0 if it has not ended. It never depends on later text."""
    if found := _ENDS[clauses].search(text[: MAX_PART + 1]):
        return int(found.end())
    return text.rfind(" ", 0, MAX_PART) + 1 or MAX_PART if len(text) > MAX_PART else 0
