"""Markdown in which tags and images are just text. web_ui.js undoes this for the clipboard."""

import re

from markdown_it import MarkdownIt

# Invisible. Gradio looks for formulas before it reads the Markdown, so it would find them in code and among prices.
MATHS_MARK = "\u2063"
CANDIDATE = "\ud800"  # in no valid text. It stands before a bracket of maths until its partner is looked for
DELIMITERS = [
    {"left": MATHS_MARK + left, "right": right + MATHS_MARK, "display": is_display}
    for left, right, is_display in (("$$", "$$", True), ("\\[", "\\]", True), ("\\(", "\\)", False), ("$", "$", False))
]
BLOCKS = MarkdownIt("js-default").disable("inline")
ACTIVE = r"(?P<active><|!(?=\[)|&(?=#?\w+;))"
BRACKET, ESCAPED = r"(?P<bracket>\$\$|\\[][()])", r"\\."
CODE = r"(?P<ticks>`+)(?!`)(?:.{0,2000}?[^`](?P=ticks)(?!`))?"  # bounded, or stray ticks would take minutes
# As in Pandoc, no digit follows a formula. Spaces within its dollars are taken only where it looks like maths.
FORMULA = r"(?P<formula>\$(?:(?!\s)[^$`\n]*[^$`\s\\]| (?:[a-zA-Z]|(?=[^$`\n]*[\\^_=])[^$`\n]+) )\$(?![\w$]))"
REFERENCE = re.compile(r"&#00000(33|38|60|96);")
INLINE = re.compile("|".join([BRACKET, ESCAPED, CODE, FORMULA, ACTIVE]), re.DOTALL)
CLOSING, ENDS_FORMULA = {"$$": "$$", "\\[": "\\]", "\\(": "\\)"}, re.compile(r"`|~~~|\n\s*\n")
DIAGRAM = re.compile(r"\A.*?```mermaid")  # Gradio would take such a block for HTML, and then draw it
WITHIN_FORMULA, CELL_BORDER = re.compile(ACTIVE), re.compile(r"((?<!\\)\|)")
STARTS_HTML = re.compile(r"[\r\n][ \t>]*<")  # such a line ends a paragraph, even within backticks
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def inert(text: str) -> str:
    text = text.replace(MATHS_MARK, "")
    if not re.search(r"[<&$\\]|!\[|```mermaid", text):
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
            elif block.type == "fence":
                source = DIAGRAM.sub(rf"\g<0>{MATHS_MARK}", source)
            pieces += [_inline("".join(lines[done:start])), source]
            done = end
    return _with_formulas_marked("".join([*pieces, _inline("".join(lines[done:]))]))


def portable(text: str) -> str:
    """For any other viewer. A code block that was cut short is closed, or it would swallow all that follows."""
    text = REFERENCE.sub(lambda found: f"&#{int(found[1])};", inert(text)).replace(MATHS_MARK, "")
    last = BLOCKS.parse(f"{text}\n\nNext")[-1]
    return f"{text}\n{last.markup}" if last.type == "fence" else text


def fenced(text: str) -> str:
    """A code block, which shows any text as it is."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return "\n".join([fence, text.removesuffix("\n"), fence])


def escaped(text: str) -> str:
    """As one line of text."""
    return re.sub(r"[][\\`*_<>&#!~$|]", r"\\\g<0>", " ".join(text.split()))


def _with_formulas_marked(text: str) -> str:
    """Apart from `_inline`, since a formula's lines may look like a list or a heading, and so be several blocks."""
    pieces, start = text.split(CANDIDATE), None
    for index, piece in enumerate(pieces[1:], 1):
        if start is not None and piece[:2] == CLOSING[pieces[start][:2]]:
            formula = "".join(pieces[start:index]).replace(MATHS_MARK, "")
            if (body := formula[2:].strip()) and not ENDS_FORMULA.search(body):
                pieces[start:index] = [MATHS_MARK + formula, *[""] * (index - start - 1)]
                pieces[index], start = piece[:2] + MATHS_MARK + piece[2:], None
                continue
            start = None
        if start is None and piece[:2] in CLOSING:
            start = index
        if ENDS_FORMULA.search(piece[2:].strip()):
            start = None
    return "".join(pieces)


def _inline(source: str) -> str:
    return INLINE.sub(_defused, source)


def _defused(found: re.Match[str]) -> str:
    if found.lastgroup == "bracket":
        return CANDIDATE + found[0]
    if found.lastgroup == "formula":
        return MATHS_MARK + WITHIN_FORMULA.sub(_as_reference, found[0]) + MATHS_MARK
    if found.lastgroup == "ticks" and STARTS_HTML.search(found[0]):
        return re.sub(f"`|{ACTIVE}", _as_reference, found[0])
    return _as_reference(found) if found.lastgroup == "active" else found[0]


def _as_reference(found: re.Match[str]) -> str:
    # The zeros tell these from references that the text itself has.
    return f"&#{ord(found[0]):07};"
