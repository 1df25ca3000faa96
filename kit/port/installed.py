"""Look a dotted name up in an installed package or a neighbouring file, by reading its source.

Importing would run other people's code and could claim the TPU. Reading cannot see names that a module
creates while it runs, so a name counts as missing only where the source rules that out.

jedi cannot do this job. It imports each compiled module that it meets, so looking up `torch.float32` imports
torch, and it does not find names such as `PIL.Image.BICUBIC`.
"""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from kit.runtime.packages import release

# The port is written for these versions or later ones, so an older installation says nothing about it.
_OLDEST = {"keras": (3,), "torch": (2, 8), "torch_xla": (2, 8)}
_CREATES_NAMES = re.compile(
    r"^(    )?def __getattr__\(\w+(: str)?\)|\b(globals|locals|vars)\(\)|\bsys\.modules\[|\bexec\(|__path__"
    r"|lazy_loader|LazyModule\(|^\s+global ",
    re.MULTILINE,
)
# These create names while they run, but spell each one out in their source or type stubs.
_SPELL_OUT_THEIR_NAMES = re.compile(
    r"torch|numpy|tensorflow|pandas|matplotlib\.pyplot|PIL\.Image|sklearn(\.\w+)?"
)
# Accelerator packages add the first two to torch, and its type stubs leave the others out.
_NOT_IN_THE_SOURCE = re.compile(r"torch\.(xla|tpu|u?int[1-7]|\w+_autocast_\w+)")
# Following its star imports would read thousands of files, so only the tables cover it.
_TOO_LARGE = ("transformers",)
# TensorFlow loads these from Keras on first use.
_TENSORFLOW_KERAS = re.compile(r"^tensorflow(\.keras\b|(?=\.(losses|metrics|optimizers|initializers)\b))")
# Decorators that leave a function's arguments as they are.
_PLAIN_DECORATORS = re.compile(r"validate_params|keras_export|set_module|no_grad")
_MAX_STEPS = 100


class Found(NamedTuple):
    """`missing` is the shortest part of the name that does not exist, if it is certain that there is one."""

    missing: str = ""
    # The arguments that the function or class takes by name, if its source lists all of them.
    keywords: frozenset[str] | None = None


class _Module(NamedTuple):
    name: str
    file: Path | None
    folder: Path | None


@dataclass
class _Source:
    text: str
    package: str
    # For each global name, the dotted name that it was imported from or the statement that defines it.
    bindings: dict[str, list[str | ast.AST]] = field(default_factory=dict)
    stars: list[str] = field(default_factory=list)

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    @cached_property
    def creates_names(self) -> bool:
        return bool(_CREATES_NAMES.search(self.text))

    def read(self, statements: list[ast.stmt]) -> None:
        pending: list[ast.AST] = list(statements)
        for node in pending:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._bind(node.name, node)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    first = alias.name.partition(".")[0]
                    self._bind(alias.asname or first, alias.name if alias.asname else first)
            elif isinstance(node, ast.ImportFrom):
                self._read_import(node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bind(node.id, node)
            else:
                pending += ast.iter_child_nodes(node)

    def _read_import(self, node: ast.ImportFrom) -> None:
        above = self.package.rsplit(".", node.level - 1)[0] if node.level else ""
        origin = ".".join(filter(None, [above, node.module]))
        for alias in node.names:
            if alias.name == "*":
                self.stars.append(origin)
            else:
                self._bind(alias.asname or alias.name, f"{origin}.{alias.name}")

    def _bind(self, name: str, value: str | ast.AST) -> None:
        self.bindings.setdefault(name, []).append(value)


@lru_cache(maxsize=512)
def _read(file: Path, package: str, _modified: int) -> _Source | None:
    try:
        source = _Source(importlib.util.decode_source(file.read_bytes()), package)
        if file.suffix == ".py":  # Of a stub, which can be very long, only the words are needed.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source.read(ast.parse(source.text).body)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return source


def _source(module: _Module, suffix: str) -> _Source | None:
    if not module.file or not (file := module.file.with_suffix(suffix)).is_file():
        return None
    package = module.name if module.folder else module.name.rpartition(".")[0]
    return _read(file, package, file.stat().st_mtime_ns)


def _in_folder(folder: Path | None, name: str) -> _Module | None:
    last = name.rpartition(".")[2]
    if folder is None or len(last) > 100:
        return None
    start = folder / last / "__init__.py"
    if start.is_file() or start.with_suffix(".pyi").is_file():
        return _Module(name, start, start.parent)
    if any((folder / f"{last}{suffix}").is_file() for suffix in (".py", ".pyi", *EXTENSION_SUFFIXES)):
        return _Module(name, folder / f"{last}.py", None)
    return _Module(name, None, folder / last) if (folder / last).is_dir() else None


@cache
def _is_too_old(package: str) -> bool:
    try:
        return package in _OLDEST and release(importlib.metadata.version(package)) < _OLDEST[package]
    except importlib.metadata.PackageNotFoundError:
        return False


def _installed(package: str) -> _Module | None:
    try:
        spec = importlib.util.find_spec(package)  # For a name without dots this imports nothing.
    except (ImportError, ValueError):
        return None
    if spec is None or _is_too_old("keras" if package == "tensorflow" else package):
        return None
    is_readable = package not in _TOO_LARGE and (spec.origin or "").endswith(".py")
    file = Path(str(spec.origin)) if is_readable else None
    return _Module(package, file, file.parent if file and spec.submodule_search_locations else None)


class Installed:
    """The packages on this machine, and the modules in `folders`, where the program keeps its own."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self._folders = folders
        self._packages: dict[str, _Module | None] = {}
        self._found: dict[str, Found] = {}
        self._steps = 0
        self._source = cache(_source)

    def _beside(self, package: str) -> _Module | None:
        return next(filter(None, (_in_folder(folder, package) for folder in self._folders)), None)

    def _package(self, name: str) -> _Module | None:
        if name not in self._packages:
            beside = self._beside(name)
            # As in Python, a folder without __init__.py does not hide an installed package.
            self._packages[name] = beside if beside and beside.file else _installed(name) or beside
        return self._packages[name]

    def has(self, package: str) -> bool:
        return self._package(package) is not None

    def local_source(self, name: str) -> str:
        """The source of the modules beside the program that importing this dotted name runs."""
        first, *rest = name.split(".")
        modules = [self._beside(first)]
        for part in rest:
            if above := modules[-1]:
                modules.append(_in_folder(above.folder, f"{above.name}.{part}"))
        sources = [self._source(module, ".py") for module in modules if module]
        return "\n".join(source.text for source in sources if source)

    def look_up(self, name: str) -> Found:
        if name not in self._found:
            self._steps = 0
            real = _TENSORFLOW_KERAS.sub("keras._tf_keras.keras", name)
            place, rest = self._follow(real)
            if place is None:
                self._found[name] = Found(missing=name.rsplit(".", len(rest) - 1)[0])
            else:
                self._found[name] = Found(keywords=None if rest else _keywords(place))
        return self._found[name]

    def star_may_bind(self, module: str, name: str) -> bool | None:
        """Whether `from module import *` gives this name. None means that reading cannot tell."""
        if self.look_up(f"{module}.{name}").missing:
            return False
        self._steps = 0
        place, rest = self._follow(f"{module}.{name}")
        return True if place != "" and not rest else None

    def _follow(self, name: str) -> tuple[_Module | ast.AST | str | None, list[str]]:
        """What the name leads to, and the parts left over. None is missing, and "" is unknown."""
        first, *rest = name.split(".")
        place: _Module | ast.AST | str | None = self._package(first) or ""
        while rest and isinstance(place, _Module):
            place = self._member(place, rest[0])
            if place is not None:
                rest = rest[1:]
        return place, rest

    def _member(self, module: _Module, name: str) -> _Module | ast.AST | str | None:
        self._steps += 1
        full = f"{module.name}.{name}"
        if self._steps > _MAX_STEPS or name.startswith("__") or _NOT_IN_THE_SOURCE.fullmatch(full):
            return ""
        source = self._source(module, ".py")
        inner, values = _in_folder(module.folder, full), source.bindings.get(name) if source else None
        values = [value for value in values or () if not (inner and value == full)]
        if values:
            place = self._meaning(values)
            # A function can share its name with the module that holds it, and then either may be meant.
            return ast.Pass() if inner and not isinstance(place, _Module) else place
        if inner:
            return inner
        if (stub := self._source(module, ".pyi")) and name in stub.words:
            return ast.Pass()
        if source is None:
            return None if module.folder and not module.file else ""
        places = list(self._from_stars(source, name))
        if any(places):
            return places[-1]
        if _SPELL_OUT_THEIR_NAMES.fullmatch(module.name):
            return "" if name in source.words else None
        return "" if places or source.creates_names else None

    def _meaning(self, values: list[str | ast.AST]) -> _Module | ast.AST:
        """What a bound name stands for. `ast.Pass` stands for something that exists but is not known."""
        if any(value != values[0] for value in values):
            return ast.Pass()
        if not isinstance(values[0], str):
            return values[0]
        place, rest = self._follow(values[0])
        return place if isinstance(place, _Module | ast.AST) and not rest else ast.Pass()

    def _from_stars(self, source: _Source, name: str) -> Iterator[_Module | ast.AST | str]:
        for origin in reversed(source.stars):
            module, rest = self._follow(origin)
            place = self._member(module, name) if isinstance(module, _Module) and not rest else ""
            if place is not None:
                yield place
            if place:
                return


def _keywords(definition: object) -> frozenset[str] | None:
    if isinstance(definition, ast.ClassDef):
        methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
        is_plain = "__new__" not in methods and not definition.keywords and _is_plain(definition)
        definition = methods.get("__init__") if is_plain else None
    if not isinstance(definition, ast.FunctionDef) or definition.args.kwarg or not _is_plain(definition):
        return None
    return frozenset(given.arg for given in (*definition.args.args, *definition.args.kwonlyargs))


def _is_plain(definition: ast.ClassDef | ast.FunctionDef) -> bool:
    return all(
        _PLAIN_DECORATORS.search(ast.unparse(getattr(decorator, "func", decorator)))
        for decorator in definition.decorator_list
    )
