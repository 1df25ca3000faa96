"""Describe any value, following its attributes, its code and the variables that the code uses."""

from __future__ import annotations

import enum
import functools
import json
import os
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from kit.checkpoints.identity import objects, source
from kit.checkpoints.identity.comparing import (
    CODE,
    CONTENT,
    FILES,
    KIND,
    PATH,
    PROJECTIONS,
    ROWS,
    UNKNOWN,
    Tree,
)
from kit.checkpoints.identity.hashing import digest, hash_array, hash_files
from kit.checkpoints.identity.objects import Batched, Options, Unknown, attributes_of
from kit.checkpoints.identity.variables import is_about_the_machine, is_clock_reading, values_read

_MOST_PARTS, _MOST_NUMBERS, _LONGEST_TEXT = 64, 8, 120
# A copy of a whole library, outside an installation, looks like the user's own code.
_MOST_FUNCTIONS = 500
_DEVICE = re.compile(r"(cpu|cuda|mps|xla|tpu|gpu)(:\d+)?")
_FILE_NAME = re.compile(r"[^\n\0]{1,1000}\.\w{1,8}")
_CHANGING = {UNKNOWN: "it changes during training"}
_TOO_LARGE = "over 4 GB of files, so only their sizes count"


class Describer:
    """Describes one value. Other parts of the run, given in `known` by their id, are only named.

    Inside a dataset, a path stands for the contents of its files. Elsewhere it may be an output, so only its
    last part counts. Folders that contain one of `outputs` are never read.
    """

    def __init__(
        self,
        known: Mapping[int, str] | None = None,
        outputs: Collection[Path] = (),
        arrays: dict[int, tuple[Any, Tree]] | None = None,
    ) -> None:
        self._known, self._outputs = known or {}, [Path.cwd(), *(path.resolve() for path in outputs)]
        self._arrays = {} if arrays is None else arrays
        self._seen: dict[int, Any] = {}
        self._functions = 0
        # These last for one description only, because a notebook may change a class afterwards.
        self._members, self._mentioned = functools.cache(objects.members), functools.cache(objects.mentioned)
        self._changing = functools.cache(objects.changing)
        self.reached: set[str] = set()  # The known parts, and the attribute names, that the value uses.

    def describe(self, value: Any, in_data: bool = False) -> Tree:
        try:
            return self._value(value, in_data)
        except MemoryError:
            raise
        except Exception as error:  # The value may be anything, such as a closed file or a lazy proxy.
            return {UNKNOWN: f"reading it raised {type(error).__name__}"}

    def _value(self, value: Any, in_data: bool) -> Tree:
        if isinstance(value, Unknown):
            return {UNKNOWN: value.reason}
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, str | os.PathLike):
            return self._text(value, in_data)
        if isinstance(value, np.generic):
            return self.describe(value.item())
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, bytes | bytearray):
            return {KIND: "bytes", CONTENT: hash_array(np.frombuffer(value, np.uint8))[0]}
        if id(value) in self._seen:
            return {UNKNOWN: ""} if isinstance(value, list | dict) else {KIND: self._kind(value)}
        if isinstance(value, Mapping | list | tuple | set | frozenset | deque):
            self._seen[id(value)] = value
            try:
                return self._collection(value, in_data)
            finally:
                del self._seen[id(value)]
        if (table := self._table(value, in_data)) is not None:
            return table
        self._seen[id(value)] = value
        return {KIND: self._kind(value), **self._thing(value, in_data)}

    def _part(self, value: Any, in_data: bool) -> Tree:
        if id(value) in self._known:
            self.reached.add(self._known[id(value)])
            return self._known[id(value)]
        return self.describe(value, in_data)

    def parts(self, named: Iterable[tuple[str, Any]], in_data: bool = False) -> dict[str, Tree]:
        return {
            name: self._part(value, in_data or name.endswith("name_or_path"))
            for name, value in named
            if not (is_about_the_machine(name, value) or is_clock_reading(value))
        }

    def _text(self, value: str | os.PathLike[str], in_data: bool) -> Tree:
        text = str(os.fspath(value))
        exists = len(text) < 1000 and os.path.exists(text)  # noqa: PTH110
        if not isinstance(value, str) or source.is_absolute_path(text) or (in_data and exists):
            found = {KIND: "a path", PATH: PurePath(text).name}
            if not exists:
                return found
            return found | (self._files(Path(text)) if in_data else {UNKNOWN: "the contents of that path"})
        if _DEVICE.fullmatch(text) and not in_data:
            return "a device"
        return text if len(text) <= _LONGEST_TEXT else {KIND: "a text", CONTENT: digest(text)}

    def _files(self, path: Path) -> dict[str, Tree]:
        if any(output.is_relative_to(path.resolve()) for output in self._outputs):
            return {UNKNOWN: "the folder also holds the program's own files"}
        paths = [str(path)] if path.is_file() else []
        for folder, inner, names in os.walk(path):
            inner[:] = [name for name in inner if not name.startswith(".")]
            paths += filter(os.path.isfile, (f"{folder}{os.sep}{name}" for name in names if name[0] != "."))
        entries, were_read = hash_files(paths)
        files = {name[len(str(path)) + 1 :]: entry for name, entry in zip(paths, entries, strict=True)}
        return {FILES: files} if were_read else {FILES: files, UNKNOWN: _TOO_LARGE}

    def _collection(self, value: Any, in_data: bool) -> Tree:
        if isinstance(value, Mapping):
            if isinstance(value, Options):
                return {KIND: "a dict", **self.parts(((f"[{k!r}]", v) for k, v in value.items()), in_data)}
            if len(value) > _MOST_PARTS:
                return self._long(sorted(value.items(), key=lambda pair: str(pair[0])), in_data)
            parts: dict[str, Tree] = {}
            for key, item in value.items():  # It may be a config, whose paths are not all data.
                parts |= self.parts([(f"[{self._key(key)}]", item)], in_data and not _is_path(item))
            return {KIND: "a dict", CONTENT: digest(str(sorted(map(self._key, value)))), **parts}
        items = list(value)
        if isinstance(value, set | frozenset):
            items.sort(key=lambda item: _as_text(Describer().describe(item)))
        if len(items) > _MOST_NUMBERS and set(map(type, items)) == {float}:
            return self._array(np.array(items), False)
        if len(items) > _MOST_PARTS:
            return self._long(items, in_data)
        parts = {f"[{at}]": self._part(item, in_data) for at, item in enumerate(items)}
        return {KIND: f"a list of {len(items)}", ROWS: len(items), **parts}

    def _key(self, key: Any) -> str:
        is_word = isinstance(key, str) and not source.is_absolute_path(key)
        return repr(key) if is_word else _as_text(self._part(key, False))

    def _long(self, items: list[Any], in_data: bool) -> Tree:
        """Describe a long list by one digest."""
        paths: list[str] = []
        reasons: set[str] = set()

        def plain(item: Any) -> Any:
            if isinstance(item, str | PurePath):
                if in_data and _FILE_NAME.fullmatch(text := str(item)) and os.path.isfile(text):  # noqa: PTH113
                    return paths.append(text)
                is_path = isinstance(item, PurePath) or (
                    source.is_absolute_path(item) and _FILE_NAME.fullmatch(item)
                )
                return PurePath(item).name if is_path else item
            if type(item) in (list, tuple):
                return item if set(map(type, item)) <= {int, float} else list(map(plain, item))
            if type(item) is dict:
                return [[str(key), plain(each)] for key, each in item.items()]
            if type(item) is int:
                return item
            if _is_array(item) and item.shape and getattr(item.dtype, "kind", "") not in ("O", "U", "T"):
                return [str(tuple(item.shape)), hash_array(item, to_numpy, projects=False)[0]]
            tree = self._part(item, in_data)
            if isinstance(tree, dict) and UNKNOWN in tree:
                reasons.add(tree[UNKNOWN])
            return tree

        content = [digest(json.dumps(plain(items[at : at + 1000]))) for at in range(0, len(items), 1000)]
        entries, were_read = hash_files(paths)
        found = {KIND: "a list", ROWS: len(items), CONTENT: digest(str([content, entries]))}
        reasons |= set() if were_read else {_TOO_LARGE}
        return found | {UNKNOWN: min(reasons)} if reasons else found

    def _table(self, value: Any, in_data: bool) -> Tree:
        """Describe an array, a data frame or an image, or return None for any other value."""
        kind = type(value)
        if isinstance(value, Batched):
            batches = [self._long([batch], in_data)[CONTENT] for batch in value.batches]
            return {KIND: "a table", ROWS: value.rows, CONTENT: digest(str(batches))}
        if hasattr(kind, "iloc"):
            columns = value.items() if value.ndim == 2 else [("values", value)]
            parts = {f"[{name!r}]": self.describe(np.asarray(column), in_data) for name, column in columns}
            return {KIND: "a table", ROWS: len(value), CONTENT: digest(str(sorted(parts))), **parts}
        if hasattr(kind, "to_numpy") and not _is_array(value):  # A polars table.
            return self.describe(value.to_numpy(), in_data)
        if hasattr(kind, "tocoo"):
            entries = value.tocoo()
            return {
                ROWS: value.shape[0],
                **self.describe(dict(enumerate([entries.row, entries.col, entries.data]))),
            }
        if hasattr(kind, "getpixel"):
            file = getattr(value, "filename", "")
            return self.describe(Path(file) if file else np.asarray(value), True)
        if _is_array(value):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._array(value, in_data)
            return self._arrays[id(value)][1]
        return None

    def _array(self, array: Any, in_data: bool) -> Tree:
        shape = tuple(map(int, array.shape))
        if getattr(array, "requires_grad", False):
            return f"a weight of shape {shape}"
        if not shape:
            return self.describe(to_numpy(array).item())
        if isinstance(array, np.ndarray) and (array.dtype.hasobject or array.dtype.kind in "UT"):
            return self._long(array.tolist(), in_data)
        content, projections = hash_array(array, to_numpy)
        found = {KIND: f"an array of shape {shape}", ROWS: shape[0], CONTENT: content}
        return found | {PROJECTIONS: projections} if projections and np.isfinite(projections).all() else found

    def _kind(self, value: Any) -> str:
        if isinstance(value, FunctionType) and objects.is_users_function(value):
            return "a function"
        if isinstance(value, type | ModuleType | FunctionType | MethodType | BuiltinFunctionType | np.ufunc):
            return str(value.__name__)
        if (kind := type(value)).__name__.lower() == "device":
            return "a device"
        # A value without attributes, such as a dtype or a range, is known by its text.
        is_simple = (
            not hasattr(value, "__dict__")
            and not isinstance(value, datetime)
            and not objects.own_attributes(value)
        )
        return repr(value) if is_simple and " at 0x" not in repr(value) else objects.class_name(kind)

    def _thing(self, value: Any, in_data: bool) -> dict[str, Tree]:
        if isinstance(value, MethodType):
            return self.parts([(" of", value.__self__), (" ()", value.__func__)], in_data)
        if isinstance(value, functools.partial):
            return self.parts(
                [(".func", value.func), (".args", value.args), (".keywords", value.keywords)], in_data
            )
        if isinstance(value, FunctionType):
            return self._function(value, in_data)
        if isinstance(value, type):
            return self._class(value, False)
        if isinstance(value, ModuleType):
            return (
                self.parts(_dotted(objects.public_attributes(value)))
                if objects.is_users_module(value)
                else {}
            )
        if callable(value) and (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")):
            return dict(self.describe(wrapped, in_data))
        if isinstance(value, datetime):
            return {} if is_clock_reading(value.timestamp()) else {CONTENT: value.isoformat()}
        return self._object(value)

    def _object(self, value: Any) -> dict[str, Tree]:
        kind: type = type(value)
        in_data = objects.is_dataset(value)
        if (attributes := attributes_of(value)) is None:
            is_known = kind.__module__.startswith("kit.") or self._kind(value) != objects.class_name(kind)
            return {} if is_known else {UNKNOWN: f"a {kind.__name__}"}
        attributes = {
            name: Options(each) if _is_librarys(each, kind) else each for name, each in attributes.items()
        }
        own, mentioned = objects.own_attributes(value), self._mentioned(kind)
        attributes = {
            name: own[name] for name in sorted({chain[0][1:] for chain in mentioned} & own.keys())
        } | attributes
        changing = self._changing(kind, in_data)
        found: dict[str, Tree] = {}
        if in_data:
            with suppress(TypeError, NotImplementedError):
                found[ROWS] = len(value)
            found |= self._configured_paths(own, mentioned)
        # A layer that `forward` changes, for example by freezing it, is still part of the model.
        for name in sorted(changing & attributes.keys()):
            if not callable(attributes[name]) and id(attributes[name]) not in self._known:
                found[f".{name}"] = _CHANGING
                del attributes[name]
        return self._class(kind, in_data) | found | self.parts(_dotted(attributes), in_data)

    def _configured_paths(self, own: Mapping[str, Any], reads: Iterable[source.Chain]) -> dict[str, Tree]:
        """A dataset's config also names outputs, so only the paths that the dataset reads are data."""
        values = values_read(
            (("self", *chain) for chain in reads), {"self": SimpleNamespace(**own)}, self._known
        )
        paths = [(f" > {''.join(at)}", each) for at, each in values.items() if len(at) > 2 and _is_path(each)]
        return self.parts(paths, in_data=True)

    def _class(self, kind: type, in_data: bool) -> dict[str, Tree]:
        if not (members := self._members(kind)):
            return {}
        # A new method matters only if a library would call it. Others are called by code that then differs.
        inherited = {name for base in kind.__mro__ if not objects.is_users_class(base) for name in vars(base)}
        overridden = sorted(name for name in members.keys() & inherited if not name.startswith("__"))
        return {CODE: digest(str(overridden)), **self.parts(_dotted(members), in_data)}

    def _function(self, function: FunctionType, in_data: bool) -> dict[str, Tree]:
        code, outer = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                outer[name] = cell.cell_contents
        outer.pop("__class__", None)
        if not objects.is_users_function(function):
            if wrapped := getattr(function, "__wrapped__", None):
                return dict(self.describe(wrapped, in_data))
            # A library's function may be made for some arguments, such as the decay of an average.
            return self.parts((f" > {n}", v) for n, v in outer.items() if isinstance(v, int | float | str))
        self._functions += 1
        if self._functions > _MOST_FUNCTIONS:
            return {UNKNOWN: f"only the first {_MOST_FUNCTIONS} functions are read"}
        variables = function.__globals__
        outer |= {name: variables[name] for name in source.global_names(code) if name in variables}
        found: dict[str, Tree]
        if read := source.code_of(code, code.co_filename):
            found = {CODE: read.digest}
        else:
            read = source.Code("", frozenset((name,) for name in outer), frozenset())
            found = {f"{CODE} {sys.implementation.cache_tag}": source.bytecode_digest(code)}
            found[UNKNOWN] = "without its source, its code is compared only within one Python version"
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        return found | self.used_by(read, outer | defaults | (function.__kwdefaults__ or {}), in_data)

    def used_by(self, code: source.Code, variables: Mapping[str, Any], in_data: bool) -> dict[str, Tree]:
        self.reached.update(step for chain in code.reads for step in chain[1:])
        found: dict[str, Tree] = {}
        for chain, value in values_read(code.reads, variables, self._known).items():
            name = f" > {''.join(chain)}"
            is_output = code.changes(chain) and id(value) not in self._known and not callable(value)
            found |= {name: _CHANGING} if is_output else self.parts([(name, value)], in_data)
        return found


@functools.singledispatch
def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(array)


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(value[:1000]))  # noqa: PTH110


def _is_array(value: Any) -> bool:
    kind = type(value)
    is_array = hasattr(kind, "__array__") and hasattr(value, "shape") and hasattr(value, "dtype")
    return is_array and not objects.is_registered(value)


def _is_librarys(value: Any, owner: type) -> bool:
    is_small_dict = type(value) is dict and len(value) <= _MOST_PARTS
    return (
        is_small_dict and not objects.is_users_class(owner) and owner.__module__ not in ("types", "argparse")
    )


def _dotted(attributes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(f".{name}", value) for name, value in attributes.items()]


def _as_text(tree: Tree) -> str:
    return repr(tree) if not isinstance(tree, dict) else json.dumps(tree)
