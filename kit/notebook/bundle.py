"""Put the kit inside a notebook, so that the file runs without installing or downloading the kit."""

from __future__ import annotations

import base64
import copy
import hashlib
import io
import lzma
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from nbformat import NotebookNode, v4

import kit
from kit.notebook import catalog, first_cell
from kit.notebook.files import KAGGLE_LIMIT_BYTES, KERNELSPEC, code_cells, notebook_size
from kit.notebook.outputs import WIDGET_VIEW

MAKE_AGAIN = "Make the bundle again with `kit bundle`, which also takes a bundle as its input."

_SAMPLE = "kit/data/mnist_sample.npz"
_TITLE = "# @title The kit, bundled"
_CELL = '''\
{title} (version {version}, format 1): run this cell first
def get_kit():
    import base64, io, lzma, os, sys, tempfile, zipfile

    prefix = "kit-{digest}-"
    if prefix in (getattr(sys.modules.get("kit"), "__file__", None) or ""):
        return
    # The package's files: a zip archive, compressed with xz.
    archive = """
{archive}"""
    folder = tempfile.mkdtemp(prefix=prefix)
    zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(archive)))).extractall(folder)
    for name in [name for name in sys.modules if name.split(".")[0] == "kit"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))


get_kit()
import kit'''
_REPOSITORY = re.compile(
    r"(?:git\+)?(?:(?:https?|ssh)://)?(?:[^/@]+@)?(?:www\.)?github\.com[:/]([\w-]+/[\w.-]+?)(?:\.git)?/?"
)
_BADGES = re.compile(r"\A\[!\[Open in Colab\].* \[!\[Open in Kaggle\].*\n*")


@dataclass(frozen=True)
class Bundle:
    notebook: NotebookNode
    outputs_cleared: bool


def is_bundle_cell(code: str) -> bool:
    return code.startswith(_TITLE)


def gets_the_kit(code: str) -> bool:
    """Return whether this is a bundle's cell, or the first cell that it replaces."""
    return first_cell.is_first_cell(code) or is_bundle_cell(code)


def own_code(notebook: NotebookNode) -> list[str]:
    """The source of each code cell, except the cell that holds the kit."""
    return [cell.source for cell in code_cells(notebook) if not is_bundle_cell(cell.source)]


def bundled_files(notebook: NotebookNode) -> dict[str, bytes] | None:
    """Return the content of each file of the kit that a notebook contains, or None if it is no bundle."""
    code = next((cell.source for cell in code_cells(notebook) if is_bundle_cell(cell.source)), None)
    if code is None:
        return None
    try:
        packed = lzma.decompress(base64.b64decode(code.split('"""')[1]))
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (IndexError, ValueError, lzma.LZMAError, zipfile.BadZipFile):
        raise ValueError(f"The kit inside this bundle is damaged. {MAKE_AGAIN}") from None


def package_files() -> dict[str, bytes]:
    """Return the content of each file of this kit, by its name in a bundle."""
    files = {}
    for path in sorted(catalog.PACKAGE.rglob("*")):
        name = path.relative_to(catalog.PACKAGE)
        is_skipped = any(part.startswith(".") or part in ("__pycache__", "notebooks") for part in name.parts)
        if path.is_file() and not is_skipped:
            files[f"kit/{name.as_posix()}"] = path.read_bytes()
    return files


def bundle_notebook(notebook: NotebookNode, *, keep_sample: bool = False) -> Bundle:
    """Return a copy of the notebook that contains the kit and is small enough for Kaggle.

    `keep_sample` adds the MNIST sample and lifts the size limit, which the sample alone exceeds.
    """
    files = package_files()
    if not keep_sample:
        files.pop(_SAMPLE, None)
    elif _SAMPLE not in files:
        raise FileNotFoundError(
            "This copy of the kit has no MNIST sample to keep. Run `kit bundle` from a checkout or a wheel."
        )
    bundled = _with_cell(notebook, _bundle_cell(files))
    if keep_sample or notebook_size(bundled) < KAGGLE_LIMIT_BYTES:
        return Bundle(bundled, outputs_cleared=False)
    for cell in code_cells(bundled):
        cell.outputs, cell.execution_count = [], None
    if notebook_size(bundled) < KAGGLE_LIMIT_BYTES:
        return Bundle(bundled, outputs_cleared=True)
    raise ValueError(
        f"Without outputs the bundle still has {notebook_size(bundled):,} bytes; Kaggle's limit is 1 MB. "
        "Move pasted pictures and data out of the cells, or add --keep-sample if it is only for Colab."
    )


def _insert_cell(notebook: NotebookNode, index: int, cell: NotebookNode) -> None:
    """Give the cell an id that depends only on its content, or none where the format has no ids."""
    cell.id = hashlib.sha256(f"{index}{cell.source}".encode()).hexdigest()[:12]
    if notebook.nbformat_minor < 5:
        del cell["id"]
    notebook.cells.insert(index, cell)


def _with_cell(original: NotebookNode, source: str) -> NotebookNode:
    notebook = copy.deepcopy(original)
    notebook.metadata.setdefault("kernelspec", KERNELSPEC)
    # Saved widgets are large, and Colab writes them in a form that other viewers refuse.
    notebook.metadata.pop("widgets", None)
    for cell in code_cells(notebook):
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET_VIEW, None)
        if gets_the_kit(cell.source):
            cell.source, cell.metadata = first_cell.added_code(cell.source), NotebookNode()
            if not cell.source:
                notebook.cells.remove(cell)
    # The cell goes right after the title, where it separates no code from the text that introduces it.
    has_title = notebook.cells and notebook.cells[0].cell_type != "code"
    _insert_cell(notebook, 1 if has_title else 0, v4.new_code_cell(source, metadata=first_cell.FOLDED))
    return notebook


def _bundle_cell(files: dict[str, bytes]) -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            # A ZipInfo has a fixed date, so the same kit gives the same bundle.
            archive.writestr(zipfile.ZipInfo(name), content)
    text = base64.b64encode(lzma.compress(packed.getvalue())).decode()
    return _CELL.format(
        title=_TITLE,
        version=kit.__version__,
        digest=hashlib.sha256(text.encode()).hexdigest()[:12],
        archive="\n".join(text[start : start + 1000] for start in range(0, len(text), 1000)),
    )


def add_badges(notebook: NotebookNode, *, repository: str, ref: str, saved_as: Path) -> None:
    """Put "Open in Colab" and "Open in Kaggle" links above the title, replacing any earlier ones."""
    found = _REPOSITORY.fullmatch(repository.strip())
    if not found:
        raise ValueError(
            "Colab and Kaggle open notebooks from GitHub only: give https://github.com/OWNER/REPO."
        )
    blob = quote(f"{found[1]}/blob/{ref}/{_path_in_repository(saved_as)}")
    badges = (
        "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"
        f"(https://colab.research.google.com/github/{blob}) "
        "[![Open in Kaggle](https://kaggle.com/static/images/open-in-kaggle.svg)]"
        f"(https://kaggle.com/kernels/welcome?src=https://github.com/{blob})"
    )
    if notebook.cells and notebook.cells[0].cell_type == "markdown":
        title = notebook.cells[0]
        title.source = f"{badges}\n\n{_BADGES.sub('', title.source)}".rstrip("\n")
    else:
        _insert_cell(notebook, 0, v4.new_markdown_cell(badges))


def _path_in_repository(file: Path) -> str:
    file = file.resolve()
    root = next((folder for folder in file.parents if (folder / ".git").exists()), file.parent)
    return file.relative_to(root).as_posix()
