"""Put ported code back into a notebook, and repair what would keep it from opening or from getting a TPU."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import nbformat
from nbformat import NotebookNode

from kit.notebook import first_cell, metadata
from kit.notebook.files import code_cells
from kit.port.result import Change

_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"


def own_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in code_cells(notebook) if not first_cell.is_first_cell(cell.source)]


def require_python(notebook: NotebookNode, name: str) -> None:
    if not isinstance(notebook.metadata, dict):
        raise ValueError(f"{name} is not a notebook: its metadata is not an object. Save it again.")
    language = metadata.section(notebook.metadata, "kernelspec").get("language") or "python"
    if "python" not in str(language).lower():
        raise ValueError(f"{name} is a notebook in {language}. Only Python can be ported.")


def set_source(cell: NotebookNode, text: str) -> None:
    if text != cell.source:
        # The outputs came from other code.
        cell.update(source=text, outputs=[], execution_count=None)


def add_set_up(notebook: NotebookNode, text: str) -> NotebookNode:
    """Insert the cell that obtains the kit, unless it is there, and then the set-up cell."""
    cells = notebook.cells
    at = next(index for index, cell in enumerate(cells) if cell.cell_type == "code")
    if not first_cell.is_first_cell(cells[at].source):
        cells.insert(at, _code_cell(first_cell.source(), **first_cell.FOLDED))
    cells.insert(at + 1, added := _code_cell(text))
    return added


def _code_cell(text: str, **settings: object) -> NotebookNode:
    cell: NotebookNode = nbformat.from_dict(
        {"cell_type": "code", "execution_count": None, "metadata": settings, "outputs": [], "source": text}
    )
    return cell


def update_metadata(notebook: NotebookNode, wants_tpu: bool) -> Iterator[Change]:
    settings = notebook.metadata
    if wants_tpu:
        before = json.dumps(settings, sort_keys=True)
        metadata.preselect(settings, "tpu")
        settings["kaggle"].pop("dockerImageVersionId", None)
        if json.dumps(settings, sort_keys=True) != before:
            yield Change("metadata", 1, "Colab and Kaggle open the notebook on a TPU, with no pinned image")
    if "widgets" in settings and _repair_widgets(settings):
        yield Change("widgets", 1, "metadata.widgets is laid out as notebook viewers require")


def _repair_widgets(settings: dict[str, Any]) -> bool:
    widgets = metadata.section(settings, "widgets")
    saved = widgets.get(_WIDGET_STATE)
    if not isinstance(saved, dict):
        return "state" not in widgets and settings.pop("widgets") is not None
    if "state" in saved:
        return False
    # Colab saves the widgets themselves at the level where viewers look for "state".
    state = {key: value for key, value in saved.items() if isinstance(value, dict)}
    settings["widgets"][_WIDGET_STATE] = {"state": state, "version_major": 2, "version_minor": 0}
    return True


def _identify(cells: Sequence[NotebookNode]) -> None:
    taken = {str(cell.get("id")) for cell in cells}
    fresh = (name for number in range(1, 2 * len(cells) + 2) if (name := f"kit-{number}") not in taken)
    seen = set()
    for cell in cells:
        if not isinstance(cell.get("id"), str) or cell.id in seen:
            cell["id"] = next(fresh)
        seen.add(cell.id)


def to_text(notebook: NotebookNode, original: str) -> str:
    """The notebook as JSON, with the original file's indentation, escapes and line ends."""
    minor = notebook.nbformat_minor if isinstance(notebook.nbformat_minor, int) else 4
    if minor >= 5 or any("id" in cell for cell in notebook.cells):
        # Kaggle writes ids into format 4.4, which forbids them.
        notebook.nbformat_minor = max(minor, 5)
        _identify(notebook.cells)
    indent = re.match(r"\s*\{\r?\n([ \t]*)", original)
    in_lines = not re.search(r'"source"\s*:\s*"[^"]', original)
    document = nbformat.v4.rwbase.split_lines(notebook) if in_lines else notebook
    text = json.dumps(
        document,
        indent=indent[1] if indent else None,
        separators=(",", ": " if indent else ":"),
        ensure_ascii=original.isascii() and "\\u" in original,
    )
    text = text.encode(errors="backslashreplace").decode()  # half a surrogate pair goes back to its escape
    if original.endswith("\n"):
        text += "\n"
    return text.replace("\n", "\r\n") if "\r\n" in original else text
