"""Start a rehearsal inside the process that runs the user's program.

A kernel loads this module as an IPython extension. A script runs as
`python -m kit.rehearsal.startup SOURCE SCRIPT [ARG...]`, which executes SOURCE as if it were at SCRIPT.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from kit._lines import is_library
from kit.rehearsal import originals
from kit.rehearsal.rewriting import Shortener


def _compiled(file: str) -> CodeType:
    tree = Shortener().visit(ast.parse(Path(file).read_bytes(), file))
    code: CodeType = compile(tree, file, "exec", dont_inherit=True)
    return code


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Bypass the bytecode cache, so that a later, real run does not get the rewritten code."""
        return _compiled(self.path)


class _Finder:
    """Rewrites the user's own modules too, because the training loop is often in one of them."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return None
        if name.partition(".")[0] == "kit" or is_library(spec.origin):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


def _begin() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
    originals.watch()


def load_ipython_extension(shell: Any) -> None:
    _begin()
    shell.ast_transformers.append(Shortener())


def _run_script(source: str, script: str, *arguments: str) -> None:
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    main = ModuleType("__main__")
    main.__file__ = script
    sys.modules[__spec__.name], sys.modules["__main__"] = sys.modules["__main__"], main
    _begin()
    exec(_compiled(source), vars(main))


if __name__ == "__main__":
    _run_script(*sys.argv[1:])
