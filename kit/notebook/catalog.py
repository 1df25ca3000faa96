"""Where the kit's own notebooks are: beside the package in a checkout, inside it in a wheel."""

from __future__ import annotations

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
IN_CHECKOUT = (PACKAGE.parent / "notebooks" / "scripts").is_dir()
NOTEBOOKS = (PACKAGE.parent if IN_CHECKOUT else PACKAGE) / "notebooks"
SCRIPTS = NOTEBOOKS / "scripts"


def names() -> list[str]:
    return sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))


def locate(target: str) -> Path:
    """The file at `target`, or else the kit's notebook of that name."""
    path = Path(target).expanduser()
    if path.is_file():
        return path
    name = target.removesuffix(".ipynb")
    if name in names():
        return NOTEBOOKS / f"{name}.ipynb"
    problem = "is a folder" if path.is_dir() else "does not exist"
    raise FileNotFoundError(
        f"{target} {problem}. Give a file, or one of the kit's notebooks: {', '.join(names())}."
    )
