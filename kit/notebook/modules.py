"""Find the user's own modules that a notebook imports, without running any code."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

_MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+=[ \t]*)?[%!].*", re.MULTILINE)
_WRITTEN = re.compile(r"\s*%%(?:writefile|file) +(?:-a +)?(\S+)")
_IMPORT = re.compile(r"^[ \t]*(from[ \t]+[\w.]+[ \t]+import[ \t]*\([^()]*\)|(?:from|import)[ \t].*)", re.M)


def own_modules(cells: Sequence[str], folder: Path, earlier: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return each file in `folder` that the cells import, directly or through another of these files.

    A file that `folder` lacks is taken from `earlier`, which holds the modules of an earlier bundle.
    """
    # A copy of a file that the notebook writes itself could hide the newer one.
    written = {PurePosixPath(match[1]).as_posix() for cell in cells if (match := _WRITTEN.match(cell))}
    waiting = [name for cell in cells for name in _imports(cell, package=())]
    found: dict[str, bytes] = {}
    while waiting:
        parts = waiting.pop()
        if parts[0] == "kit" or parts[0] in sys.stdlib_module_names:
            continue
        for end in range(1, len(parts) + 1):
            stem = "/".join(parts[:end])
            names = [
                n for n in (f"{stem}/__init__.py", f"{stem}.py") if (folder / n).is_file() or n in earlier
            ]
            if names and (name := names[0]) not in found and name not in written:
                found[name] = (folder / name).read_bytes() if (folder / name).is_file() else earlier[name]
                code = found[name].decode("utf-8-sig", "replace")
                waiting += _imports(code, package=PurePosixPath(name).parent.parts)
    return dict(sorted(found.items()))


def _imports(code: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield each imported name, split at its dots. The last part may be a name inside a module."""
    for node in _nodes(code):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            yield from (base if alias.name == "*" else (*base, alias.name) for alias in node.names)


def _nodes(code: str) -> Iterable[ast.AST]:
    # The platform's Python may accept syntax that this one does not, so the last resort is one line at a
    # time.
    whole = _parse(code) or _parse(_MAGIC.sub(r"\1pass", code))
    trees = [whole] if whole else filter(None, map(_parse, _IMPORT.findall(code)))
    return (node for tree in trees for node in ast.walk(tree))


def _parse(code: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return None
