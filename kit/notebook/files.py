"""Read and write .ipynb files, however they were saved. A plain document needs only the standard library."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit._atomic import write_text
from kit._extras import require_extra

if TYPE_CHECKING:
    from nbformat import NotebookNode

# A notebook's JSON, in format 4 and with the source of each cell as one string. A NotebookNode is one too.
Document = dict[str, Any]

# Kaggle refuses a notebook of this size or more. See https://github.com/JovianHQ/kernel-run/issues/2
KAGGLE_LIMIT_BYTES = 1_000_000
READ_LIMIT_BYTES = 200_000_000
KERNELSPEC = {"display_name": "Python 3", "language": "python", "name": "python3"}


def read_notebook(path: str | os.PathLike[str]) -> NotebookNode:
    from nbformat import v4

    document = read_document(path)
    try:
        notebook: NotebookNode = v4.to_notebook_json(document)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _not_a_notebook(path) from None
    return notebook


def read_document(path: str | os.PathLike[str]) -> Document:
    """Read a notebook as format 4, filling in required fields that the file omits."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a notebook.")
    if not file.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if file.stat().st_size > READ_LIMIT_BYTES:
        raise ValueError(f"{path} is over {READ_LIMIT_BYTES // 10**6} MB. Clear its outputs first.")
    raw = file.read_bytes()
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        document = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a notebook: {_why_unreadable(raw, error)}") from None
    try:
        return _as_format_4(document)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _not_a_notebook(path) from None


def _not_a_notebook(path: str | os.PathLike[str]) -> ValueError:
    return ValueError(
        f"{path} is JSON, but not a notebook of format 3 or 4 with a list of cells. "
        "Save it again from Jupyter, Colab or Kaggle."
    )


def notebook_text(notebook: NotebookNode) -> str:
    """Serialise a notebook with the same formatting as Jupyter uses."""
    from nbformat import v4

    text: str = v4.writes(notebook)
    return text + "\n"


def write_notebook(notebook: NotebookNode, path: str | os.PathLike[str]) -> None:
    write_text(path, notebook_text(notebook))


def code_cells(notebook: Document) -> list[Any]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def _as_format_4(document: Document) -> Document:
    document["metadata"] = dict(document.get("metadata") or {})
    if document.get("nbformat") == 3:
        return _upgraded(document)
    if document.setdefault("nbformat", 4) != 4 or not isinstance(document["cells"], list):
        raise ValueError
    document.setdefault("nbformat_minor", 4)
    for cell in document["cells"]:
        cell["source"] = "".join(cell.get("source") or "")
        cell["metadata"] = dict(cell.get("metadata") or {})
        if cell["cell_type"] == "code":
            cell["outputs"] = [dict(output) for output in cell.get("outputs") or []]
            cell.setdefault("execution_count", None)
    return document


def _upgraded(format_3: Document) -> Document:
    require_extra("run", "nbformat")
    import nbformat

    try:
        return dict(nbformat.convert(nbformat.v3.to_notebook_json(format_3), 4))
    except nbformat.ValidationError:
        raise ValueError from None


def _why_unreadable(raw: bytes, error: Exception) -> str:
    start = raw[:200].removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "the file is empty. Download or save it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`."
    if b"\n<<<<<<< " in b"\n" + raw:
        return "it holds a git merge conflict. Resolve that first."
    if start.startswith(b"<"):
        return "it is a web page. Download the raw .ipynb file instead."
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text. Save it again from Jupyter, Colab or Kaggle."
    return f"it is not complete JSON ({error}). If it was cut off, download it again."
