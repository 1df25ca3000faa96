"""Port a file or a piece of source, and describe what happened."""

from __future__ import annotations

import codecs
import io
import json
import os
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path

from kit._atomic import atomic_path
from kit.port.cell import Cell
from kit.port.diffs import unified_diff
from kit.port.engine import Outcome, port_cells
from kit.port.result import Finding, Result

MAX_FILE_BYTES = 100_000_000
MAX_CODE_CHARACTERS = 1_000_000
MAX_CELLS = 5_000
_LEVELS = ("todo", "warning", "note")


def port_file(path: str | os.PathLike[str], *, output: str | os.PathLike[str] | None = None) -> Result:
    """Port a notebook or script that was written for a GPU or for an old TPU runtime.

    The input file is never changed, and its code is never run.

    Args:
        path: A `.ipynb` or `.py` file. The program's own modules are looked for in the same folder.
        output: Where to write the ported file, with the same ending as `path`. None writes nothing.

    Returns:
        A `Result` with the ported text, the diff and the findings.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file is not a Python script or notebook, or is too large. Also if `output` is the
            input file, or has another ending.
        OSError: If the input cannot be read, or the output cannot be written.

    Example:
        >>> from pathlib import Path
        >>> from kit.port import port_file
        >>> _ = Path("old.py").write_text("import torch\\nx = torch.ones(2).cuda()\\n")
        >>> port_file("old.py", output="new.py").complete
        True
        >>> Path("new.py").read_text().splitlines()[-1]
        'x = torch.ones(2).to(acc.device)'
    """
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a file. Give the path of a notebook or a Python script.")
    if suffix not in (".ipynb", ".py"):
        raise ValueError(f"{path} is not a notebook or a Python script: its name must end in .ipynb or .py.")
    if output is not None:
        _check_output(file, Path(output).expanduser())
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES // 10**6} MB. Clear its outputs first.")
    raw = file.read_bytes()
    if suffix == ".ipynb":
        result = _port_notebook(file, raw)
        content = result.text.encode() if result.changes else raw
    else:
        mark, source, encoding = _decode(raw)
        if "\0" in source:
            raise ValueError(f"{path} is not a text file. Give a Python script or a notebook.")
        result = _port_script(source, file.name, file.parent)
        content = mark + result.text.encode(encoding)
    if output is not None:
        with atomic_path(output) as partial:
            partial.write_bytes(content)
    return result


def port_source(source: str, *, name: str = "script.py") -> Result:
    """Port a script that is given as a string. Its code is never run.

    A string has no folder, so an import of the program's own module counts as missing. Use `port_file` for
    such a program.

    Args:
        source: The text of the script. A syntax error in it becomes a finding.
        name: The file name to show in the diff and the summary.

    Returns:
        A `Result` with the ported text, the diff and the findings.

    Raises:
        ValueError: If `source` is the JSON of a notebook, or has more than 1,000,000 characters.

    Example:
        >>> from kit.port import port_source
        >>> result = port_source("import torch_xla.core.xla_model as xm\\ndevice = xm.xla_device()\\n")
        >>> result.family, result.text.splitlines()[-1]
        ('xla', 'device = torch_xla.device()')
    """
    return _port_script(source, name, None)


def _port_script(source: str, name: str, folder: Path | None) -> Result:
    _check_size([source], name)
    if source.lstrip().startswith("{") and '"nbformat"' in source:
        raise ValueError(
            f"{name} holds a notebook, not a script. Give it as a file whose name ends in .ipynb."
        )
    outcome = port_cells([source], is_notebook=False, folder=folder)
    text = outcome.cells[0].text
    findings = _findings(outcome, {})
    return Result(
        name, outcome.family.name, text, unified_diff(source, text, name), tuple(outcome.changes), findings
    )


def _port_notebook(file: Path, raw: bytes) -> Result:
    # Importing nbformat can take longer than porting a script.
    from kit.notebook.files import read_notebook
    from kit.port import notebook as notebooks

    notebook = read_notebook(file)
    notebooks.require_python(notebook, file.name)
    entries = notebooks.own_cells(notebook)
    _check_size([entry.source for entry in entries], file.name)
    outcome = port_cells([entry.source for entry in entries], is_notebook=True, folder=file.parent)

    before = {id(entry): entry.source for entry in notebook.cells}
    pairs = list(zip(outcome.cells, entries, strict=True))
    for cell, entry in pairs:
        notebooks.set_source(entry, cell.text)
    if outcome.set_up:
        pairs.insert(0, (outcome.set_up, notebooks.add_set_up(notebook, outcome.set_up.text)))
    places = {id(entry): number for number, entry in enumerate(notebook.cells, 1)}
    numbers = {cell: places[id(entry)] for cell, entry in pairs}
    diff = "".join(
        unified_diff(before.get(id(entry), ""), cell.text, f"{file.name}, cell {numbers[cell]}")
        for cell, entry in pairs
    )
    changes = (*outcome.changes, *notebooks.update_metadata(notebook, outcome.family.wants_tpu))
    original = raw.decode(json.detect_encoding(raw), "replace")
    text = notebooks.to_text(notebook, original) if changes else original
    return Result(file.name, outcome.family.name, text, diff, changes, _findings(outcome, numbers))


def _check_output(file: Path, output: Path) -> None:
    if output.exists() and output.samefile(file):
        raise ValueError(f"{output} is the input, which is never changed. Give the output another name.")
    if output.suffix.lower() != file.suffix.lower():
        raise ValueError(f"The output must be a {file.suffix} file like the input, and {output} is not.")


def _check_size(texts: Sequence[str], name: str) -> None:
    if len(texts) > MAX_CELLS or sum(map(len, texts)) > MAX_CODE_CHARACTERS:
        raise ValueError(
            f"{name} has more than {MAX_CELLS:,} code cells or {MAX_CODE_CHARACTERS:,} characters of "
            "code. Split it, or move data that is written in the code to a file."
        )


def _findings(outcome: Outcome, numbers: Mapping[Cell, int]) -> tuple[Finding, ...]:
    found = {
        Finding(level, code, numbers.get(cell), line, cell.line(line).strip()[:120], message)
        for cell, line, level, code, message in outcome.diagnostics
    }
    return tuple(
        sorted(found, key=lambda f: (_LEVELS.index(f.level), f.cell or 0, f.line, f.code, f.message))
    )


def _decode(raw: bytes) -> tuple[bytes, str, str]:
    """A script's byte order mark, its text and its encoding."""
    marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    mark = next((mark for mark in marks if raw.startswith(mark)), b"")
    try:
        encoding = marks.get(mark) or tokenize.detect_encoding(io.BytesIO(raw).readline)[0]
        return mark, raw.removeprefix(mark).decode(encoding), encoding
    except (SyntaxError, UnicodeError, LookupError):
        # An undeclared Windows code page. Latin-1 gives every byte back as it was.
        return b"", raw.decode("latin-1"), "latin-1"
