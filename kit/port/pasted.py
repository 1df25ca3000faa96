"""Repair what pasting from a web page does to code: look-alike characters, indentation and bare commands.

Strings and comments keep their text. A repair of characters is kept only if the cell then parses.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

from kit.port.cell import LINE_END, Cell, is_magic, mask

SUMMARY = "pasted code is repaired: look-alike characters, stray indentation and bare shell commands"

_WIDE_SPACE = "\u3000"
_SPACES = "\xa0\u202f\u205f" + "".join(map(chr, range(0x2000, 0x200B)))
_PLAIN = {
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F) if chr(code - 0xFEE0) not in "\"'#"},
    **dict.fromkeys(map(ord, _SPACES + _WIDE_SPACE), " "),
    **dict.fromkeys(map(ord, "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\xad"), ""),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2013\u2212"), "-"),
}
_DOUBLE, _SINGLE = "\u201c\u201d\uff02", "\u2018\u2019\uff07"
_TOKEN = re.compile(
    rf"""(?P<comment>[#\uff03][^\r\n]*)
      | (?P<string>\"\"\"(?:\\.|[^\\])*?(?:\"\"\"|\Z) | '''(?:\\.|[^\\])*?(?:'''|\Z)
          # Since Python 3.12, a field of an f-string may hold the string's own kind of quote.
          | (?<=[fF])(?P<quote>["'])(?:\\.|\{{[^{{}}\r\n]*\}}(?=[^\r\n]*?(?P=quote))|[^\\\r\n])*?
            (?:(?P=quote)|(?=[\r\n])|\Z)
          | "(?:\\\r\n|\\.|[^"\\\r\n])*"? | '(?:\\\r\n|\\.|[^'\\\r\n])*'?)
      | (?P<triple>[{_DOUBLE}]{{3}}.*?[{_DOUBLE}]{{3}})
      | (?P<double>[{_DOUBLE}][^{_DOUBLE}"\r\n]*[{_DOUBLE}])
      | (?P<single>[{_SINGLE}][^{_SINGLE}'\r\n]*[{_SINGLE}])
      | (?P<end>\r\n|\r|\n)
      | (?P<code>\\(?:\r\n|\r|\n)|\w+|.)""",
    re.VERBOSE | re.DOTALL,
)
_INDENT = re.compile(r"(?:[^\S\r\n]|[\u200b\ufeff])*")
_COMMAND = re.compile(r"(?:\\\r?\n|[^\r\n])*")
_UNQUOTED_SPACE = re.compile(rf"""("[^"]*"|'[^']*')|[{_SPACES}]""")


def repair(cell: Cell, is_notebook: bool) -> Cell:
    if cell.magic:
        return cell
    if not cell.text.isascii():
        cell = _with_plain_characters(cell)
    if cell.error:
        cell = _with_aligned_docstrings(cell)
    text = cell.text if cell.error else _for_any_ipython(cell.text, is_notebook)
    return cell if text == cell.text else Cell(text)


def _with_plain_characters(cell: Cell) -> Cell:
    # People type a full-width space for one, two or four plain ones, so the blocks must not depend on that.
    texts = dict.fromkeys(_plain_text(cell.text, width) for width in (4, 2, 1))
    cells = (cell if text == cell.text else Cell(text) for text in texts)
    readable = [new for new in cells if not new.error]
    return readable[0] if len(set(map(_shape, readable))) == 1 else cell


def _with_aligned_docstrings(cell: Cell) -> Cell:
    """Indent each docstring like the code below it. It cannot open a block, so this is the only repair."""
    kinds, texts = map(list, zip(*_pieces(cell.text + "\n"), strict=True))
    lines = [
        at for at, kind in enumerate(kinds) if kind == "indent" and kinds[at + 1] not in ("end", "comment")
    ]
    for header, docstring, body in zip(lines, lines[1:], lines[2:], strict=False):
        is_docstring = texts[header + 1] in ("def", "class") and texts[docstring + 1][:3] in ('"""', "'''")
        if is_docstring and len(texts[body]) > len(texts[header]):
            texts[docstring] = texts[body]
    text = "".join(texts)[:-1]
    return cell if text == cell.text or (aligned := Cell(text)).error else aligned


def _shape(cell: Cell) -> tuple[int, ...]:
    places = {node: index for index, node in enumerate(cell.nodes)}
    return tuple(places[cell.parents[node]] for node in cell.nodes[1:])


def _pieces(text: str) -> Iterator[tuple[str, str]]:
    """Split the text into (kind, text) pairs. This works on code that Python's tokenizer rejects."""
    at, depth, is_line_start = 0, 0, True
    while at < len(text):
        if is_line_start:
            indent = _match(_INDENT, text, at)[0]
            yield "indent", indent
            at, is_line_start = at + len(indent), False
            line = _match(_COMMAND, text, at)[0]
            if not depth and is_magic(line.translate(_PLAIN)):
                yield "magic", line
                at += len(line)
            continue
        token = _match(_TOKEN, text, at)
        kind, at = str(token.lastgroup), token.end()
        yield kind, token[0]
        plain = token[0].translate(_PLAIN) if kind == "code" else ""
        if plain in ("(", "[", "{"):
            depth += 1
        elif plain in (")", "]", "}"):
            depth = max(0, depth - 1)
        is_line_start = kind == "end"


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    match = pattern.match(text, at)
    assert match is not None
    return match


def _plain_text(text: str, width: int) -> str:
    return "".join(_plain_piece(kind, piece, width) for kind, piece in _pieces(text))


def _plain_piece(kind: str, piece: str, width: int) -> str:
    if kind == "indent":
        return piece.replace(_WIDE_SPACE, " " * width).translate(_PLAIN)
    if kind == "magic":
        # A file's name may hold full-width characters, so only the first sign and the spaces change.
        return piece[0].translate(_PLAIN) + _UNQUOTED_SPACE.sub(lambda match: match[1] or " ", piece[1:])
    if kind == "comment":
        return "#" + piece[1:]
    if quote := {"triple": '"""', "double": '"', "single": "'"}.get(kind):
        return quote + piece[len(quote) : -len(quote)] + quote
    return piece.translate(_PLAIN) if kind == "code" else piece


def invalid_characters(text: str) -> Iterator[tuple[int, str]]:
    """The line and description of the first character in each line that cannot stand in Python code."""
    line, reported = 1, 0
    for kind, piece in _pieces(text):
        code = piece if kind in ("code", "indent") else piece[:1]
        wrong = [c for c in code if not c.isascii() and not (code[0] + c).isidentifier()]
        if wrong and kind != "magic" and line > reported:
            reported = line
            yield line, _describe(wrong[0])
        line += len(LINE_END.findall(piece))


def _describe(character: str) -> str:
    quotes = {**dict.fromkeys(_DOUBLE, '"'), **dict.fromkeys(_SINGLE, "'"), "\uff03": "#"}
    plain = quotes.get(character) or character.translate(_PLAIN)
    name = unicodedata.name(character, "unnamed character").lower()
    if unicodedata.east_asian_width(character) == "F":
        name = "full-width space" if plain == " " else f"full-width {character}"
    fixes = {"": "Delete it.", " ": "Type plain spaces instead.", character: "Delete or retype it."}
    fix = fixes.get(plain, f"Type a plain {plain} instead.")
    return f"This line has the character U+{ord(character):04X} ({name}) outside a string or comment. {fix}"


def _for_any_ipython(text: str, is_notebook: bool) -> str:
    """Rewrite what only some versions of IPython accept, or accept only in a cell of one line.

    IPython 9 removes the indentation that all lines share, where earlier versions removed the first line's.
    It runs a command without `%` or `!` only if the cell has one line. See `leading_indent` and
    `InteractiveShell.transform_cell` in https://github.com/ipython/ipython/tree/main/IPython/core.
    """
    masked, lines = mask(text), re.split(r"(?<=\n)|(?<=\r)(?!\n)", text)
    shifts = [
        shift
        for shift, line in zip(masked.shifts, lines, strict=True)
        if line.strip() and not line.lstrip().startswith("%%")
    ]
    keeps_indent = is_notebook and all(shifts)
    for index, line in enumerate(lines):
        if index in masked.bare_commands and (len(text.splitlines()) > 1 or line.lstrip().startswith("pip3")):
            command = line.lstrip(" \t")
            sign = "%" if re.match(r"(pip|conda|cd)\b", command) else "!"
            line = line[: len(line) - len(command)] + sign + command
        is_kept = keeps_indent or index in masked.inside_strings
        lines[index] = line if is_kept else line[masked.shifts[index] :]
    return "".join(lines)
