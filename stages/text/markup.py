"""What the mark at a place in a text means, as markdown-it reads it.

A parser wants a whole document, and a talker cannot wait for one. So each kind of mark has an extent: the text that
must have come before the parser is asked. No extent looks past its own end, and the parser sees it and one character
more, so the answer cannot depend on how the text arrived.
"""

import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import regex
from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from stages.text import latex

CELL, ITEM, PARAGRAPH = 0.15, 0.3, 0.6  # seconds of silence

# A line is parsed without those above it, so its indent tells nothing, and HTML is read tag by tag.
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable(["code", "html_block"])
PARSER.use(dollarmath_plugin, allow_space=False, allow_digits=False).disable("math_block")
PARSER.use(footnote_plugin, inline=False, move_to_end=False, always_match_refs=True)
_FRONT_MATTER = MarkdownIt("zero").use(front_matter_plugin)


class Meaning(NamedTuple):
    length: int  # as written
    said: str = ""
    pause: float = 0  # around it, or for a line's marks, around the line
    hides_until: str = ""  # a pattern
    warning: str = ""


FRONT_MATTER = regex.compile(r"-{0,3}+(?:(?<=---) ?+(?:\n[\w-]*+(?:(?<=\w):(?:(?s:.)(?<!\n---))*+-?)?)?)?")
LINE_MARKS = regex.compile(
    r"(?:[^\S\n]|[>#*+_=|:•-]|\d++[.)]?)*+"
    r"(?:[`~]{1,2}+(?:[`~].*+)?"  # a fence
    r"|\[[^]\n,;!?]*+(?:\](?::.*+| )?)?"  # a definition, or a task's box
    r"|(?<=(?:\*\*|__)[\d. ]{0,5})[^*_\n,.;!?]{0,64}+[*_:?! ]*+)?"  # a line that is all bold
)
_BULLET = regex.compile(r"•\s*+|\[[ xX]\] ")
_BOLD_LINE = regex.compile(r"(\*\*|__)[^*_]++\1:?\s*+")


def front_matter(text: str) -> Meaning:
    closed = text.endswith("\n---")
    return Meaning(len(text) if closed and _FRONT_MATTER.parse(text)[0].type == "front_matter" else 0)


def line_marks(head: str, following: str) -> Meaning:
    """`following` is the character after the marks, or a line break at the text's end."""
    line, found = (head + following).strip(), dict[str, Any]()
    if not head.strip():
        return Meaning(len(head), pause=0 if line else PARAGRAPH)
    if following == "\n" and (underlined := _underlined(line)):
        return Meaning(len(head), pause=ITEM if underlined == "table_open" else PARAGRAPH)
    tokens = PARSER.parse(line, found)
    kinds = {token.type: token for token in tokens}
    if fence := kinds.get("fence"):
        closer = rf"\n[ \t>]{{0,32}}{fence.markup[:32]}{fence.markup[0]}{{0,32}}[ \t]{{0,32}}(?=\n)"
        return Meaning(len(head), "", PARAGRAPH, closer, "a code block was not spoken")
    if links := found.get("references"):  # but "[Ann]: Hello" is a line of a play
        return Meaning(len(head) * any(regex.search(r"[/#]|\.\w", link["href"]) for link in links.values()))
    content = kinds["inline"].content if "inline" in kinds else ""
    length = (head + following).rfind(content) if content else len(head)
    bullet = _BULLET.match(content)
    numbers = "".join(f"{each.info}{each.markup} " for each in tokens if each.type == "list_item_open" and each.info)
    if kinds.keys() & {"heading_open", "hr"} or (following == "\n" and _BOLD_LINE.fullmatch(line)):
        return Meaning(length, numbers, PARAGRAPH)
    item = bullet or kinds.keys() & {"list_item_open", "footnote_reference_open"} or content.startswith("|")
    return Meaning(length + (bullet.end() if bullet else 0), numbers, ITEM if item else 0)


def _underlined(line: str) -> str | None:
    """What the line would make of the one above it, if it is a table's or a heading's rule."""
    if line.strip("-=|: ") or len(line) < 3:
        return None
    kind = PARSER.parse(f"{regex.sub('[-=]', 'a', line)}\n{line}")[0].type
    return kind if kind in ("table_open", "heading_open") else None


def _tokens(text: str) -> list[Token]:
    return PARSER.parseInline(text)[0].children or []


_INLINE_ELEMENTS = regex.compile(
    "a|abbr|audio|b|big|button|cite|code|del|em|font|i|img|input|ins|kbd|label|mark|meta|picture|pre|q|s|samp|script"
    "|small|span|strong|style|sub|sup|svg|time|tt|u|var|video|wbr"
)
_TAG = regex.compile(r"<(?P<closes>/?)(?P<name>[\w:-]*+)(?P<attributes>[^>]*?)\s*+/?>")
_TAG_PAUSES = {"td": CELL, "th": CELL, "br": CELL} | dict.fromkeys(["li", "tr", "dt", "dd", "div"], ITEM)
_BETWEEN_BLOCKS = regex.compile(r"(?r)(?:\n|\A|>)[^\S\n]*\Z")


def _html(before: str, text: str, following: str) -> Meaning | None:
    apart, tokens = _BETWEEN_BLOCKS.search(before), _tokens(text)
    if apart and text.startswith("<!--") and not text.endswith("-->"):
        return Meaning(len("<!--"), hides_until="-->")
    if tokens[0].markup == "autolink":
        return Meaning(len(text), tokens[1].content)
    if tokens[0].type != "html_inline":
        return None
    length = len(tokens[0].content)
    if text[1] in "!?" or not (tag := _TAG.match(text)):
        return Meaning(length)
    name, opens = tag["name"].lower(), not tag["closes"]
    if apart and opens and name in ("think", "script", "style"):  # within a sentence the tag is only mentioned
        warning = "a <think> block was not spoken" * (name == "think")
        return Meaning(length, hides_until=f"(?i)</{name}>", warning=warning)
    known = name in block_names or name == "br" or _INLINE_ELEMENTS.fullmatch(name)
    if opens and "=" not in tag["attributes"] and (tag["attributes"] or not known):  # <run now>, or x<a and b>c
        return None
    if opens and name == "sup" and regex.search(r"(?:\d|\b\w)\Z", before) and regex.match(r"[\dn−-]", following):
        return Meaning(length, "^")
    return Meaning(length, pause=_TAG_PAUSES.get(name, PARAGRAPH * (name in block_names)))


def _entity(before: str, text: str, following: str) -> Meaning:
    return Meaning(len(text), _tokens(text)[0].content)


def _code(before: str, text: str, following: str) -> Meaning:
    if (first := _tokens(text)[0]).type == "code_inline":
        return Meaning(len(text), first.content)
    return Meaning(len(text) - len(text.lstrip("`")))


def _struck(before: str, text: str, following: str) -> Meaning | None:
    return Meaning(len(text)) if _tokens(text)[0].type == "s_open" else None


def _dollars(before: str, text: str, following: str) -> Meaning | None:
    if len(text) > 4 and text.startswith("$$") and text.endswith("$$"):
        return Meaning(len(text), latex.plain(text[2:-2]))
    if before[-1:].isalnum() and before[-1].isascii():  # 5$, US$5
        return None
    first = _tokens(text + following)[0]
    return Meaning(len(text), latex.plain(first.content)) if first.type == "math_inline" else None


def _backslash(before: str, text: str, following: str) -> Meaning | None:
    if text[:2] + text[-2:] in (r"\(\)", r"\[\]"):
        return Meaning(len(text), "" if _cites(before, text.replace("\\", "")) else latex.plain(text[2:-2]))
    if latex.COMMAND.match(text) and not regex.search(r"\\\w+\Z|:\Z", before):  # but not in a Windows path
        return Meaning(len(text), f" {latex.plain(text)} ")
    if text[1:2].isalpha():
        return None
    return Meaning(1) if following == "\n" and text == "\\" else Meaning(len(text[:2]), _tokens(text[:2])[0].content)


_CITATION = regex.compile(r"\[(?:[1-9]\d{0,2}(?:[,–-] ?\d{1,3})*|(?:note|nb) \d+|citation needed|edit)\]")
_CITED = regex.compile(r"(?r)(?:[^\s(\[=]|[\d.\]] )(?<!\[[a-z0]\])\Z")


def _cites(before: str, text: str) -> bool:
    """Apart from a word, as in "press [1]" or "the list [1, 2]", numbers in brackets are meant to be read."""
    return bool(_CITATION.fullmatch(text) and _CITED.search(before))


def _opening_bracket(before: str, text: str, following: str) -> Meaning:
    """The bracket alone, unless it opens a note's mark: a link's label is read as it comes."""
    is_note = _tokens(text)[0].type == "footnote_ref" or (following != "(" and _cites(before, text))
    return Meaning(len(text) if is_note else 1)


def _closing_bracket(before: str, text: str, following: str) -> Meaning:
    if text.startswith("](") and not regex.search(r"[)\s]", text + following):  # a picture's data, longer than REACH
        return Meaning(len(text), hides_until=r"\)|(?=\s)")
    is_reference = regex.fullmatch(r"\]\[[^]]*\]", text) and not regex.search(r"\[\w?\d*\Z", before)  # not a[i][j]
    return Meaning(len(text) if is_reference or _tokens(f"[a{text}")[0].type == "link_open" else 1)


def _picture(before: str, text: str, following: str) -> Meaning | None:
    return Meaning(1) if following == "[" else None


# No dictionary is at hand, so a compound is told by the parts that most often make one.
_FIRST_PART = regex.compile(
    r"(?ir)(?:-\p{L}+|\b(?:\p{L}|self|well|ill|non|half|high|low|long|short|full|cross|one|two|three|four|five|first"
    r"|second|third|(?:twen|thir|for|fif|six|seven|eigh|nine)ty))\Z"
)
_SECOND_PART = regex.compile(r"\p{Lu}|\p{L}+-(?!\s)|(?:based|free|like|known|made|term|time|scale|old|up|off|out)\b")


def _hyphen(before: str, text: str, following: str) -> Meaning | None:
    """At a line's end."""
    rest = text[1:].lstrip()
    if not rest:
        return Meaning(1) if text[0] == "\xad" else None
    length = len(text) - len(rest)
    if rest in ("and", "or"):  # pre- and post-war
        return Meaning(length, "- ")
    compound = text[0] != "\xad" and (_FIRST_PART.search(before) or _SECOND_PART.match(rest + following))
    return Meaning(length, "-" if compound else "")


def _styled(before: str, text: str, following: str) -> Meaning:
    return Meaning(len(text), unicodedata.normalize("NFKC", text))


def _invisible(before: str, text: str, following: str) -> Meaning:
    return Meaning(len(text))


_WITHIN_PARAGRAPH = r"(?<!\n[^\S\n]{0,8}\n)"
_QUOTED = r"""(?<==)(?:"[^"]*+"?|'[^']*+'?)"""
# After a price, the next clause or word shows that no formula has begun, so speech need not wait for the line's end.
_NOT_PROSE = r"(?<!\$[^\\$]{0,200}(?: \p{L}{2,20} \p{L}{2}|\p{Lo}))(?<!\$\d[^\\$]{0,200}(?: \p{L}{3}|[.,;:!?] \p{L}))"
_FORMULA = rf"(?:(?<=\\)\$|[^$\n]{_NOT_PROSE}){{0,200}}+"
_COMMENT = r"!--(?:(?s:.)(?<!-->|<!--))*+>?"
_ADDRESS = r"\([^()\n]*+(?:\([^()\n]*+(?:\)[^()\n]*+)?){0,3}+\)?"
# An unclosed mark's extent ends soon after the next of its kind, or the parser would read the same text many times.
# For each kind: its first character, the rest of its extent, and what reads it. None leaves that character as text.
INLINE: list[tuple[str, str, Callable[[str, str, str], Meaning | None]]] = [
    ("<", rf"(?:{_COMMENT}|[a-zA-Z/!?](?:{_QUOTED}|[^<>,](?<![.!?] ){_WITHIN_PARAGRAPH})*+>?)?", _html),
    ("&", r"#?[a-zA-Z\d]{0,32}+;?", _entity),
    ("`", r"(?:`++(?:[^`\n]|(?<!`)`)*+|[^`\n]*+)`*+", _code),
    ("~", rf"(?:~(?:[^\s~](?:[^~]{_WITHIN_PARAGRAPH}|(?<!~)~)*+~?)?)?", _struck),
    (
        r"\$",
        rf"(?:\$(?:[^$.,;)](?:[^$]{_WITHIN_PARAGRAPH})*+\${{0,2}})?|{_FORMULA}\$?)",
        _dollars,
    ),
    (
        r"\\",
        rf"(?:[(\[](?:(?s:.)(?<![^\\]\\[()\[\]]){_WITHIN_PARAGRAPH})*+[)\]]?"
        r"|[a-zA-Z]++(?P<braces>\{(?:[^{}\n]|(?&braces))*+\}?)*+|.)?",
        _backslash,
    ),
    (r"\[", r"(?:\^[^][\s]*+|[\w ,–-]{0,16}+)\]?", _opening_bracket),
    (r"\]", rf"(?:{_ADDRESS}|\[[^]\n]{{0,64}}+\]?)?", _closing_bracket),
    (r"(?<![^\W_])!", "", _picture),
    (r"(?<=\p{L})[-‐\xad]", r" {0,2}+(?:\n[^\S\n]*+(?:\p{L}++-?)?)?", _hyphen),
    (r"[[\p{L}\p{Nd}]&&[\p{Latin}\p{Common}]&&[\p{dt=font}\p{dt=wide}\p{dt=compat}]]", "", _styled),
    (r"[\xad\u2060\ufeff]", "", _invisible),
]
