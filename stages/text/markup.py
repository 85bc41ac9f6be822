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

from stages.text import latex
from stages.text.tables import alternatives

# Seconds of silence around a table's cell, a list's item and a paragraph.
CELL = 0.15
ITEM = 0.3
PARAGRAPH = 0.6

# A line is parsed without those above it, so its indent tells nothing, and HTML is read tag by tag.
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable(["code", "html_block"])
PARSER.use(dollarmath_plugin, allow_space=False, allow_digits=False).disable("math_block")
PARSER.use(footnote_plugin, inline=False, move_to_end=False, always_match_refs=True)


class Mark(NamedTuple):
    length: int  # as written
    spoken: str = ""
    pause: float = 0  # around it, or for a line's marks, around the line
    hides_until: str = ""  # a pattern; if its group `again` matches, the next such mark came first and none closes this
    unclosed: str | None = None  # spoken if nothing closes the mark, and then it hides nothing; None hides all the rest
    warning: str = ""  # if it hid something
    opens_table: bool = False


_WITHIN_PARAGRAPH = r"(?<!\n[^\S\n]{0,8}\n)"
_WITHIN_SENTENCE = r"(?<!\p{L}{2}[.!?]\s{1,2}\p{Lu}|[。！？])"
_YAML_LINE = r"\n(?:[\w.-]++:(?:[ \t].*+)?|(?:[ \t#\]}]|- ).*+|(?=\n))"
FRONT_MATTER = regex.compile(rf"\ufeff?+-{{0,3}}+(?:(?<=---) ?+(?:{_YAML_LINE})*+(?:\n[\w.-]*+)?)?")
_TITLE = r"""(?:"[^"\n]*+"?|'[^'\n]*+'?|\([^)\n]*+\)?)"""
LINE_MARKS = regex.compile(
    r"(?:[^\S\n]|[>#*+_=|:•-]|\d++[.)]?)*+"
    r"(?:[`~]{1,2}+(?:[`~].*+)?"  # a fence
    rf"|\[(?:[^]\n,;!?]{_WITHIN_SENTENCE})*+"
    rf"(?:\](?:: *+(?:\S{_WITHIN_SENTENCE})*+ *+{_TITLE}? *+| )?)?"  # a definition, or a task's box
    r"|(?<=(?:\*\*|__)[\d. ]{0,5})[^*_\n,.;!?]{0,64}+[*_:?! ]*+)?"  # a line that is all bold
)
_BULLET = regex.compile(r"•\s*+|\[[ xX]\] ")
_BOLD_LINE = regex.compile(r"(\*\*|__)[^*_]++\1:?\s*+")
_DESTINATION = regex.compile(r"\A(?:\w+://|mailto:|\.{0,2}/|#(?!\d))|\w\.[a-z]{2,4}(?:[/#?]|\Z)")
_LANGUAGE = regex.compile(r"[\w+#.-]++(?:[ :]\S*[=.{].*)?|\{.*")  # perhaps with a file's name or attributes


def front_matter(text: str) -> Mark:
    if regex.match(r".*+(?:\n#.*+)*+\n[\w.-]++:", text) and text.endswith("\n---"):
        return Mark(len(text))
    return Mark(1 if text.startswith("\ufeff") else 0)


def line_marks(head: str, following: str) -> Mark:
    """`following` is the character after the marks, or a line break at the text's end."""
    line = (head + following).strip()
    env = dict[str, Any]()
    if not head.strip():
        return Mark(len(head), pause=0 if line else PARAGRAPH)
    if following == "\n" and (underlined := _underlined(line)):
        is_table = underlined == "table_open"
        return Mark(len(head), pause=ITEM if is_table else PARAGRAPH, opens_table=is_table)
    tokens = PARSER.parse(line, env)
    kinds = {token.type: token for token in tokens}
    if fence := kinds.get("fence"):
        return _fence(head, fence)
    if links := env.get("references"):  # but "[Ann]: Hello" is a line of a play
        is_definition = any(_DESTINATION.search(link["href"]) for link in links.values())
        return Mark(len(head) if is_definition else 0)
    content = kinds["inline"].content if "inline" in kinds else ""
    length = (head + following).rfind(content) if content else len(head)
    bullet = _BULLET.match(content)
    numbers = "".join(f"{item.info}{item.markup} " for item in tokens if item.type == "list_item_open" and item.info)
    if kinds.keys() & {"heading_open", "hr"} or (following == "\n" and _BOLD_LINE.fullmatch(line)):
        return Mark(length, numbers, PARAGRAPH)
    is_item = bullet or kinds.keys() & {"list_item_open", "footnote_reference_open"} or content.startswith("|")
    return Mark(length + (bullet.end() if bullet else 0), numbers, ITEM if is_item else 0)


def _fence(head: str, fence: Token) -> Mark:
    container, run, _ = head.partition(fence.markup)
    length = len(container + run)
    named = _LANGUAGE.fullmatch(fence.info.strip())
    sign = run[:1]
    if sign == "~" and not named:  # a rule
        return Mark(length, pause=PARAGRAPH)
    start = r"\n[ \t>]{0,32}" if sign == "~" else ""  # tildes end lines of code too
    closer = rf"{start}{run[:32]}{sign}{{0,32}}+[ \t]{{0,32}}+(?![^\n])"
    if ">" in container:  # a line outside the quote or the list item ends it too
        closer += rf"|(?=\n[ \t]{{0,32}}+{sign}{{0,2}}+[^>{sign}])"
    elif len(container) > 1:
        closer += rf"|(?=\n ?+{sign}{{0,2}}+[^\s{sign}])"
    if not named:  # so that a stray fence does not hide the prose before a real one
        closer += rf"|(?P<again>\n[^\p{{L}}\n`]{{0,32}}+{run[:32]}`{{0,32}}+ {{0,32}}+[^`\s])"
    return Mark(length, "", PARAGRAPH, closer, None if named else "", "a code block was not spoken")


def _underlined(line: str) -> str | None:
    """What the line would make of the one above it, if it is a table's or a heading's rule."""
    if line.strip("-=|: ") or len(line) < 3:
        return None
    kind = PARSER.parse(f"{regex.sub('[-=]', 'a', line)}\n{line}")[0].type
    return kind if kind in ("table_open", "heading_open") else None


# Given the text before a mark, its extent, and the character after that. None leaves its first character as text.
InlineReader = Callable[[str, str, str], Mark | None]
INLINE: list[tuple[Any, Any, InlineReader]] = []


def _inline(first: str, rest: str = "") -> Callable[[InlineReader], None]:
    """Registers the reader of one kind of mark, with patterns for its first character and the rest of its extent.

    An unclosed mark's extent ends soon after the next of its kind, or the parser would read the same text many times.
    """
    return lambda read: INLINE.append((regex.compile(first, regex.V1), regex.compile(rest), read))


def _tokens(text: str) -> list[Token]:
    return PARSER.parseInline(text)[0].children or []


_QUOTED = r"""(?<==)(?:"[^"]*+"?|'[^']*+'?)"""
_COMMENT = r"!--(?:(?s:.)(?<!-->|<!--))*+>?"
_INLINE_ELEMENTS = regex.compile(alternatives("inline_elements"))
_HIDING = ("think", "script", "style")
_TAG = regex.compile(r"<(?P<closes>/?)(?P<name>[\w:-]*+)(?P<attributes>[^>]*?)\s*+/?>")
_TAG_PAUSES = {"td": CELL, "th": CELL, "br": CELL} | dict.fromkeys(["li", "tr", "dt", "dd", "div"], ITEM)
_BETWEEN_BLOCKS = regex.compile(r"(?r)(?:\n|\A|<[/!]?[a-zA-Z][^<>]*>|-->)[^\S\n]*\Z")
_VALUES = regex.compile(r"""\A\s*+[^\s=]++\s*+=|=\s*+["']""")
_MID_SENTENCE = regex.compile(r"(?r)(?:[^\s.!?>] |\()\Z")
_NO_BASE = regex.compile(r"(?r)(?:\b(?:1[1-9]|20)\d\d|[.,;])\Z")  # of a power: a year, or a clause's end


@_inline("<", rf"(?:{_COMMENT}|[a-zA-Z/!?](?:{_QUOTED}|[^<>,](?<![.!?] ){_WITHIN_PARAGRAPH})*+>?)?")
def _html(before: str, text: str, following: str) -> Mark | None:
    if text.startswith("<!--") and not text.endswith("-->") and _BETWEEN_BLOCKS.search(before):
        return Mark(len("<!--"), hides_until="-->|(?P<again><!--)", unclosed="")
    tokens = _tokens(text)
    if tokens[0].markup == "autolink":
        return Mark(len(text), tokens[1].content)
    if tokens[0].type != "html_inline":
        return None
    length = len(tokens[0].content)
    if text[1] in "!?" or not (tag := _TAG.match(text)):
        return Mark(length)
    name = tag["name"].lower()
    pause = _TAG_PAUSES.get(name, PARAGRAPH if name in block_names else 0)
    if tag["closes"] or name == "br":
        return Mark(length, pause=pause)
    if tag["attributes"] and not _VALUES.search(tag["attributes"]):  # <run now>, or x<y and z=3 or w>2
        return None
    if not tag["attributes"] and _is_word(before, tag["name"], following):
        return None
    if name in _HIDING:
        return _hiding(before, text[:length], name)
    if name == "sup" and _NO_BASE.search(before) and following.isdigit():  # a citation
        return Mark(length, hides_until=r"(?![\d,])")
    if name == "sup" and regex.search(r"(?:\d|\b\w)\Z", before) and regex.match(r"[\dn−-]", following):
        return Mark(length, "^")
    return Mark(length, pause=pause)


def _is_word(before: str, name: str, following: str) -> bool:
    """Whether a bare opening tag is a placeholder, as in "Dear <Name>", or is mentioned: "the <table> element"."""
    element = name.lower()
    known = element in block_names or element in _HIDING or _INLINE_ELEMENTS.fullmatch(element)
    if not known or name not in (element, name.upper()):
        return True
    stands_alone = following in " .,;:!?)" or (following == "\n" and element not in _HIDING)
    return stands_alone and bool(_MID_SENTENCE.search(before))


def _hiding(before: str, tag: str, name: str) -> Mark:
    warning = "a <think> block was not spoken" if name == "think" else ""
    if name == "think" and not before.lstrip("\ufeff").strip():  # a reply may be cut off while it reasons
        return Mark(len(tag), hides_until="(?i)</think>", warning=warning)
    return Mark(len(tag), hides_until=rf"(?i)</{name}>|(?P<again><{name}[\s>])", unclosed=tag, warning=warning)


@_inline("&", r"#?[a-zA-Z\d]{0,32}+;?")
def _entity(before: str, text: str, following: str) -> Mark:
    return Mark(len(text), _tokens(text)[0].content)


@_inline("`", rf"(?:`++(?:[^`\n]{_WITHIN_SENTENCE}|(?<!`)`)*+|(?:[^`\n]{_WITHIN_SENTENCE})*+)`*+")
def _code(before: str, text: str, following: str) -> Mark:
    if (first := _tokens(text)[0]).type == "code_inline":
        return Mark(len(text), first.content)
    return Mark(len(text) - len(text.lstrip("`")))


@_inline("~", rf"(?:~(?:[^\s~](?:[^~]{_WITHIN_PARAGRAPH}|(?<!~)~)*+~?)?)?")
def _strikethrough(before: str, text: str, following: str) -> Mark | None:
    return Mark(len(text)) if _tokens(text)[0].type == "s_open" else None


# After a price, the next clause or word shows that no formula has begun, so speech need not wait for the line's end.
_NOT_PROSE = r"(?<!\$[^\\$]{0,200}(?: \p{L}{2,20} \p{L}{2}|\p{Lo}))(?<!\$\d[^\\$]{0,200}(?: \p{L}{3}|[.,;:!?] \p{L}))"
_FORMULA = rf"(?:(?<=\\)\$|[^$\n]{_NOT_PROSE}){{0,200}}+"
# What tells $2x$ from "$3/lb, 4$": a command, a relation, a variable, an operation, or one term alone.
_MATHS = regex.compile(r"[\\=^]|(?<!\p{L})\p{L}(?!\p{L})|\d ?[+*×<>] ?\d|\A(?:[\w./]|,\d{3})++\Z")


@_inline(r"\$", rf"(?:\$(?:[^$.,;)](?:[^$]{_WITHIN_PARAGRAPH}{_WITHIN_SENTENCE})*+\${{0,2}})?|{_FORMULA}\$?)")
def _dollars(before: str, text: str, following: str) -> Mark | None:
    if len(text) > 4 and text.startswith("$$") and text.endswith("$$"):
        return Mark(len(text), latex.plain(text[2:-2]))
    if regex.search(r"\$\d[\d.,–-]*+(?<=\d)\Z", before) and not (text + following)[1].isdigit():  # $5-10$ says it twice
        return Mark(1)
    if before[-1:].isalnum() and before[-1].isascii():  # 5$, US$5
        return None
    first = _tokens(text + following)[0]
    if first.type != "math_inline":
        return None
    balanced = sum(map(text.count, "([")) == sum(map(text.count, ")]"))
    if text[1].isdigit() and not (balanced and _MATHS.search(first.content)):
        return None
    return Mark(len(text), latex.plain(first.content))


@_inline(
    r"\\",
    rf"(?:[(\[](?:(?s:.)(?<![^\\]\\[()\[\]]){_WITHIN_PARAGRAPH})*+[)\]]?"
    r"|[a-zA-Z]++(?P<braces>\{(?:[^{}\n]|(?&braces))*+\}?)*+|.)?",
)
def _backslash(before: str, text: str, following: str) -> Mark | None:
    if text[:2] + text[-2:] in (r"\(\)", r"\[\]"):
        cites = _citations(before, text.replace("\\", "") + following)
        return Mark(len(text), "" if cites else latex.plain(text[2:-2]))
    if latex.COMMAND.match(text) and not regex.search(r"\\\w+\Z|:\Z", before):  # but not in a Windows path
        return Mark(len(text), f" {latex.plain(text)} ")
    if text[1:2].isalpha():
        return None
    if text == "\\" and following == "\n":  # a hard line break
        return Mark(1)
    return Mark(len(text[:2]), _tokens(text[:2])[0].content)


_CITATIONS = regex.compile(
    r"(?:\[(?:[1-9]\d{0,2}(?:[,–-] ?\d{1,3})*|(?:note|nb) \d+|citation needed|edit)\])++(?!\(| ?[=+])"
)
_CITED = regex.compile(r"(?r)(?:[^\s(\[\]=]|\\\]|\[\^\w+\]|[\d.\]] )(?<!(?<![\w'’])[a-z])\Z")  # but x[1] is an index
_WORD_THAT_NEEDS_NO_NUMBER = regex.compile(rf"(?ir)[\p{{L}})\"”] (?<!\b{alternatives('takes_a_number')} )\Z")
_INDEXED = r"[a-zA-Z\d_\]]"
_ADDRESS = r"\([^()\n]*+(?:\([^()\n]*+(?:\)[^()\n]*+)?){0,3}+\)?"
_EDITED = regex.compile(r"\[(?:e?[sd]|ing)\]|\[\w+\]\p{L}")  # word[s], colo[u]r


def _citations(before: str, text: str) -> int:
    """The length of those that start `text`. In "press [1]." or "the list [1, 2]" the numbers are meant to be read."""
    ends_clause = regex.match(r"\[\d+\][.,\[]", text) and _WORD_THAT_NEEDS_NO_NUMBER.search(before)
    match = _CITATIONS.match(text)
    return int(match.end()) if match and (ends_clause or _CITED.search(before)) else 0


@_inline(r"\[", r"\^[^][\s]*+\]?|(?:[\w ,–-]{1,16}+\]\[){0,32}+[\w ,–-]{0,16}+(?:\] ?)?")
def _opening_bracket(before: str, text: str, following: str) -> Mark:
    """The bracket alone, unless it opens a note's mark: a link's label is read as it comes."""
    if _tokens(text)[0].type == "footnote_ref":
        return Mark(len(text))
    if length := _citations(before, text + following):
        return Mark(length)
    is_index = regex.match(_INDEXED, before[-1:]) and not _EDITED.match(text + following)
    return Mark(1, " " if is_index else "")


@_inline(r"\]", rf"(?:{_ADDRESS}|\[[^]\n]{{0,64}}+\]?)?")
def _closing_bracket(before: str, text: str, following: str) -> Mark:
    if text.startswith("](") and not regex.search(r"[)\s]", text + following):  # an image's data, too long for a mark
        return Mark(len(text), hides_until=r"\)|(?=\s)")
    is_index = regex.search(rf"(?r)(?:{_INDEXED}\[[^][]*|\[\w?\d*)\Z", before)  # matrix[row][col]
    is_reference = regex.fullmatch(r"\]\[[^]]*\]", text) and not is_index
    return Mark(len(text) if is_reference or _tokens(f"[a{text}")[0].type == "link_open" else 1)


@_inline(r"(?<![^\W_])!")
def _image(before: str, text: str, following: str) -> Mark | None:
    return Mark(1) if following == "[" else None


_FIRST_PART = regex.compile(rf"(?ir)(?:-\p{{L}}+|\b(?:[^\W\d_a]|{alternatives('compound_starts')}))\Z")
_SECOND_PART = regex.compile(r"\p{Lu}|\p{L}+-(?!\s)|(?:based|free|like|known|made|term|time|scale|old|up|off|out)\b")
_SUFFIX = regex.compile(r"(?:e[nr])?(?:e[dnr]|es|est|ing|ish(?:ly|ness)?|l?y|ness|less|ary|age|th|teen(?:th)?)s?")


@_inline(r"(?<=\p{L})[-‐\xad]", r" {0,2}+(?:\n[^\S\n]*+(?:\p{L}++-?)?)?")
def _hyphen(before: str, text: str, following: str) -> Mark | None:
    """At a line's end."""
    rest = text[1:].lstrip()
    if not rest:
        return Mark(1) if text[0] == "\xad" else None
    length = len(text) - len(rest)
    if rest in ("and", "or"):  # pre- and post-war
        return Mark(length, "- ")
    by_first = _FIRST_PART.search(before) and not _SUFFIX.fullmatch(rest)
    compound = text[0] != "\xad" and (by_first or _SECOND_PART.match(rest + following))
    return Mark(length, "-" if compound else "")


@_inline(r"[[\p{L}\p{Nd}]&&[\p{Latin}\p{Common}]&&[\p{dt=font}\p{dt=wide}\p{dt=compat}]]")
def _styled(before: str, text: str, following: str) -> Mark:
    return Mark(len(text), unicodedata.normalize("NFKC", text))


@_inline(r"[\xad\u2060\ufeff]")
def _invisible(before: str, text: str, following: str) -> Mark:
    return Mark(len(text))
