"""Markdown in which tags and images are just text. page.js undoes this for the clipboard and for editing."""

import re

from markdown_it import MarkdownIt

MATHS_MARK = "\u2063"  # invisible. It tells the dollars around a formula from those of a price
DELIMITERS = [
    {"left": "$$", "right": "$$", "display": True},
    {"left": "\\[", "right": "\\]", "display": True},
    {"left": "\\(", "right": "\\)", "display": False},
    {"left": f"{MATHS_MARK}$", "right": f"${MATHS_MARK}", "display": False},
]
BLOCKS = MarkdownIt("js-default").disable("inline")
ACTIVE = r"(?P<active><|!(?=\[)|&(?=#?\w+;))"
ESCAPED = r"\\."
CODE = r"(?P<ticks>`+)(?!`)(?:.{0,2000}?[^`](?P=ticks)(?!`))?"  # bounded, or stray ticks would take minutes
# As in Pandoc, no digit follows a formula. Spaces within its dollars are taken only where it looks like maths.
FORMULA = r"\$\$|(?P<formula>\$(?:(?!\s)[^$`\n]*[^$`\s\\]| (?:[a-zA-Z]|(?=[^$`\n]*[\\^_=])[^$`\n]+) )\$(?![\w$]))"
INLINE = re.compile("|".join([ESCAPED, CODE, FORMULA, ACTIVE]), re.DOTALL)
WITHIN_FORMULA, CELL_BORDER = re.compile(ACTIVE), re.compile(r"((?<!\\)\|)")
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def inert(text: str) -> str:
    if not re.search(r"[<&$]|!\[", text):
        return text
    lines, pieces, done = LINE.findall(text), [], 0
    for block in BLOCKS.parse(text):
        if block.map and block.map[0] >= done and block.type in ("fence", "code_block", "inline", "tr_open"):
            start, end = block.map
            source = "".join(lines[start:end])
            if block.type == "inline":
                source = _inline(source)
            elif block.type == "tr_open":
                source = "".join(map(_inline, CELL_BORDER.split(source)))
            pieces += [_inline("".join(lines[done:start])), source]
            done = end
    return "".join([*pieces, _inline("".join(lines[done:]))])


def original(text: str) -> str:
    return re.sub(r"&#00000(33|38|60);", lambda found: chr(int(found[1])), text.replace(MATHS_MARK, ""))


def _inline(source: str) -> str:
    return INLINE.sub(_defused, source)


def _defused(found: re.Match[str]) -> str:
    if found.lastgroup == "formula":
        return MATHS_MARK + WITHIN_FORMULA.sub(_defused, found[0]) + MATHS_MARK
    # The zeros tell these from references that the text itself has.
    return f"&#{ord(found[0]):07};" if found.lastgroup == "active" else found[0]
