"""Put the kit inside a notebook, so that the file runs without installing or downloading the kit."""

from __future__ import annotations

import base64
import copy
import hashlib
import io
import json
import lzma
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import kit
from kit.notebook import catalog, first_cell
from kit.notebook.files import KAGGLE_LIMIT_BYTES, KERNELSPEC, Document, code_cells
from kit.notebook.metadata import preselect
from kit.notebook.modules import own_modules
from kit.notebook.outputs import WIDGET_VIEW

MAKE_AGAIN = "Make the bundle again with `kit bundle`, which also takes a bundle as its input."

_SAMPLE = "kit/data/mnist_sample.npz"
# A bundle has these packages only if its code names them. Otherwise a module of that name says so.
_OPTIONAL = ("kaggle", "port")
_LEFT_OUT = 'raise ImportError("This bundle leaves out kit.{}. Import it in a cell, and bundle that again.")'
_TITLE = "# @title The kit, bundled"
_CELL = '''\
{title} (version {version}, format 1): run this cell first
def get_kit():
    import base64, io, lzma, os, sys, tempfile, zipfile

    prefix = "kit-{digest}-"
    if prefix in (getattr(sys.modules.get("kit"), "__file__", None) or ""):
        return
    # The kit and the notebook's own modules: a zip archive, compressed with xz.
    archive = """
{archive}"""
    folder = tempfile.mkdtemp(prefix=prefix)
    zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(archive)))).extractall(folder)
    for name in [name for name in sys.modules if name.split(".")[0] == "kit"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))


get_kit()
import kit.notebook.session
kit.notebook.session.begin({arguments})
import kit'''
_REPOSITORY = re.compile(
    r"(?:git\+)?(?:(?:https?|ssh)://)?(?:[^/@]+@)?(?:www\.)?github\.com[:/]([\w-]+/[\w.-]+?)(?:\.git)?/?"
)
_BADGES = re.compile(r"\A\[!\[Open in Colab\].* \[!\[Open in Kaggle\].*\n*")


@dataclass(frozen=True)
class Bundle:
    """A notebook without its first cell, and the files that go into the cell that replaces it."""

    notebook: Document
    accelerator: str | None
    modules: dict[str, bytes]
    archive: str
    is_limited: bool

    @property
    def code(self) -> list[str]:
        """The source of each code cell and of each of the user's modules."""
        return _code(self.notebook, self.modules)

    def render(self, *, outputs: bool = True, **session: Any) -> tuple[str, bool]:
        """Return the file's text, and whether it has the outputs. `session` goes to `session.begin`."""
        notebook, arguments = copy.deepcopy(self.notebook), {"accelerator": self.accelerator, **session}
        source = _CELL.format(
            title=_TITLE,
            version=kit.__version__,
            digest=hashlib.sha256(self.archive.encode()).hexdigest()[:12],
            archive=self.archive,
            arguments=", ".join(f"{name}={value!a}" for name, value in arguments.items()),
        )
        # The cell goes right after the title, where it separates no code from the text that introduces it.
        has_title = notebook["cells"] and notebook["cells"][0]["cell_type"] != "code"
        insert_cell(notebook, 1 if has_title else 0, "code", source, **first_cell.FOLDED)
        for cell in () if outputs else code_cells(notebook):
            cell.update(outputs=[], execution_count=None)
        text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n"
        if (size := len(text.encode())) < KAGGLE_LIMIT_BYTES or not self.is_limited:
            return text, outputs
        if outputs:
            return self.render(outputs=False, **session)
        raise ValueError(
            f"Without outputs the bundle still has {size:,} bytes; Kaggle's limit is 1 MB. Move pasted "
            "pictures and data out of the cells and modules, or add --keep-sample if it is only for Colab."
        )


def is_bundle_cell(code: str) -> bool:
    return code.startswith(_TITLE)


def gets_the_kit(code: str) -> bool:
    """Return whether this is a bundle's cell, or the first cell that it replaces."""
    return first_cell.is_first_cell(code) or is_bundle_cell(code)


def bundled_files(notebook: Document) -> dict[str, bytes] | None:
    """Return the content of each file that a notebook contains, or None if it is no bundle."""
    code = next(filter(is_bundle_cell, _code(notebook, {})), None)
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


def make_bundle(
    original: Document, folder: Path, *, accelerator: str | None, keep_sample: bool = False
) -> Bundle:
    """Pack the kit, and the modules in `folder` that the notebook imports.

    `keep_sample` adds the MNIST sample and lifts the size limit, which the sample alone exceeds.
    """
    notebook = _without_first_cell(original)
    preselect(notebook["metadata"], accelerator)
    try:
        earlier = bundled_files(original) or {}
    except ValueError:  # Bundling again is how a damaged bundle is repaired.
        earlier = {}
    modules = own_modules(_code(notebook, {}), folder, earlier)
    files, code = package_files(), "\n".join(_code(notebook, modules))
    if not keep_sample:
        files.pop(_SAMPLE, None)
    elif _SAMPLE not in files:
        raise FileNotFoundError(
            "This copy of the kit has no MNIST sample to keep. Run `kit bundle` from a checkout or a wheel."
        )
    for part in _OPTIONAL:
        if not re.search(rf"\bkit(?:\W{{1,9}}|\s+import\s[\w\s,(]{{0,200}}\b){part}\b", code):
            files = {name: content for name, content in files.items() if not name.startswith(f"kit/{part}/")}
            files[f"kit/{part}.py"] = _LEFT_OUT.format(part).encode()
    return Bundle(notebook, accelerator, modules, _archive(files | modules), is_limited=not keep_sample)


def _code(notebook: Document, modules: dict[str, bytes]) -> list[str]:
    cells = [cell["source"] for cell in code_cells(notebook)]
    return [*cells, *(content.decode(errors="replace") for content in modules.values())]


def insert_cell(notebook: Document, index: int, kind: str, source: str, **metadata: Any) -> None:
    """Give the cell an id that depends only on its content, or none where the format has no ids."""
    cell: dict[str, Any] = {"cell_type": kind, "source": source, "metadata": metadata}
    if kind == "code":
        cell.update(outputs=[], execution_count=None)
    if notebook["nbformat_minor"] >= 5:
        cell["id"] = hashlib.sha256(f"{index}{source}".encode()).hexdigest()[:12]
    notebook["cells"].insert(index, cell)


def _without_first_cell(original: Document) -> Document:
    notebook = copy.deepcopy(original)
    # Kaggle fails to start a notebook that names a kernel of the user's own machine.
    notebook["metadata"]["kernelspec"] = KERNELSPEC
    # Saved widgets are large, and Colab writes them in a form that other viewers refuse.
    notebook["metadata"].pop("widgets", None)
    for cell in code_cells(notebook):
        for output in cell["outputs"]:
            output.get("data", {}).pop(WIDGET_VIEW, None)
        if gets_the_kit(cell["source"]):
            cell.update(source=first_cell.added_code(cell["source"]), metadata={})
            if not cell["source"]:
                notebook["cells"].remove(cell)
    return notebook


def _archive(files: dict[str, bytes]) -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            # A ZipInfo has a fixed date, so the same kit gives the same bundle.
            archive.writestr(zipfile.ZipInfo(name), content)
    text = base64.b64encode(lzma.compress(packed.getvalue())).decode()
    return "\n".join(text[start : start + 1000] for start in range(0, len(text), 1000))


def add_badges(notebook: Document, *, repository: str, ref: str, saved_as: Path) -> None:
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
    if notebook["cells"] and (title := notebook["cells"][0])["cell_type"] == "markdown":
        title["source"] = f"{badges}\n\n{_BADGES.sub('', title['source'])}".rstrip("\n")
    else:
        insert_cell(notebook, 0, "markdown", badges)


def _path_in_repository(file: Path) -> str:
    file = file.resolve()
    root = next((folder for folder in file.parents if (folder / ".git").exists()), file.parent)
    return file.relative_to(root).as_posix()
