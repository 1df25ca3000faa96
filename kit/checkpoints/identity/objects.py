"""Decide which attributes of an object say what it is, as opposed to where it runs or what it has done."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import inspect
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from kit.checkpoints.identity.source import Chain, code_of

_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2])
# The methods that frameworks call during training. What they assign is state or a cache, not a setting.
_CALLED_IN_TRAINING = re.compile(
    r"__(getitems?|iter|next|call|len)__|forward|call|set_epoch|on_\w+|update(_core)?|(train_|test_)?step"
)
_TOKENIZER_OPTIONS = ("model_max_length", "padding_side", "truncation_side", "pad_token_id")


class Options(dict[str, Any]):
    """A library's own dict. A newer version may have more keys, so only the values are compared."""


class Unknown(NamedTuple):
    """An attribute that would count, but cannot be read."""

    reason: str


@functools.cache
def is_users(module: str | None, file: str | None) -> bool:
    """Return whether code is the user's own, which is compared. A library's code is known by its name."""
    if module == "__main__" or not file:
        return module == "__main__" or module not in sys.modules
    path = Path(file)
    if {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _LIBRARIES)):
        return False
    # `pip install --target` puts a library in any folder, and lists its files there.
    places = (folder for folder in path.parents if str(folder) in sys.path)
    return not any(path.relative_to(folder).as_posix() in _installed_in(folder) for folder in places)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    return {
        str(file)
        for each in importlib.metadata.distributions(path=[str(folder)])
        if each.read_text("RECORD")
        for file in each.files or ()
    }


def is_users_module(module: ModuleType) -> bool:
    return is_users(module.__name__, getattr(module, "__file__", None))


def is_users_class(kind: type) -> bool:
    return is_users(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None))


def is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    return not file.startswith("<frozen") and is_users(None, file)


def is_users_code(value: Any) -> bool:
    """Return whether the user wrote a function, a method or the class of an object."""
    function = getattr(value, "__func__", value.func if isinstance(value, functools.partial) else value)
    if isinstance(function, FunctionType):
        return is_users_function(inspect.unwrap(function))
    return is_users_class(type(function))


def class_name(kind: type) -> str:
    if any(each.__name__ == "DatasetV2" for each in kind.__mro__):
        return "a tf.data pipeline"
    # FSDP and `torch.compile` put their own class in front of the model's.
    return next(
        each for each in kind.__mro__ if not each.__module__.startswith("torch.distributed.f")
    ).__name__


def is_dataset(value: Any) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    is_indexed = hasattr(type(value), "__getitem__") and not callable(value)
    return is_indexed or bool(kinds & {"IterableDataset", "Sampler", "DatasetV2"})


def members(kind: type, of_libraries: bool = False) -> dict[str, Any]:
    """Return the methods and class attributes that the user wrote."""
    found: dict[str, Any] = {}
    for each in reversed(kind.__mro__):
        for name, member in vars(each).items() if of_libraries or is_users_class(each) else ():
            for wrapped in ("__func__", "fget", "func"):
                if isinstance(member, staticmethod | classmethod | property | functools.cached_property):
                    member = getattr(member, wrapped, member)
            function = inspect.unwrap(member) if callable(member) else member
            is_generated = isinstance(function, FunctionType) and function.__qualname__.startswith(
                "__create_fn__"
            )
            is_generated |= dataclasses.is_dataclass(each) and name in ("__init__", "__repr__", "__eq__")
            is_machinery = name.startswith(("__", "_abc_")) and not isinstance(function, FunctionType)
            if not (is_generated or is_machinery or inspect.isdatadescriptor(member)):
                found[name] = member
    return found


def _own_chains(method: Any) -> tuple[set[Chain], set[Chain]]:
    """Return what a method reads and writes through `self`."""
    code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
    if not (code and code.co_argcount and (read := code_of(code, code.co_filename))):
        return set(), set()
    reads, writes = (
        {chain[1:] for chain in chains if chain[0] == code.co_varnames[0] and chain[1:]}
        for chains in (read.reads, read.writes)
    )
    return reads, writes


def mentioned(kind: type) -> set[Chain]:
    """Return what the user's methods read through `self`."""
    return {chain for method in members(kind).values() for chain in _own_chains(method)[0]}


def changing(kind: type, of_libraries: bool) -> set[str]:
    """Return the attributes that training changes, such as a cache that `__getitem__` fills."""
    methods = members(kind, of_libraries)
    found = {
        name for name in methods if isinstance(inspect.getattr_static(kind, name), functools.cached_property)
    }
    called = list(filter(_CALLED_IN_TRAINING.fullmatch, methods))
    for name in called:
        reads, writes = _own_chains(methods[name])
        found |= {chain[0][1:] for chain in writes}
        called += {chain[0][1:] for chain in reads} & methods.keys() - {*called}
    return found


def own_attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    found = {
        name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)
    }
    return found | dict(getattr(value, "__dict__", {}))


def public_attributes(value: Any) -> dict[str, Any]:
    return {name: each for name, each in own_attributes(value).items() if not name.startswith("_")}


@functools.singledispatch
def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return the attributes that define an object, or None if they are not known.

    Each framework registers its own types. The caller adds the code and the private attributes of the user's
    classes.
    """
    kind = type(value)
    if hasattr(kind, "get_vocab"):
        return {
            "vocabulary": value.get_vocab(),
            **{name: getattr(value, name, None) for name in _TOKENIZER_OPTIONS},
        }
    if kind.__module__ == "datasets.arrow_dataset":
        return {"table": _arrow_rows(value), "format": Options(value.format)}
    if (
        isinstance(value, SimpleNamespace | Namespace)
        or dataclasses.is_dataclass(value)
        or is_users_class(kind)
    ):
        return public_attributes(value)
    # These give the options of scikit-learn's models, and the configurations of other libraries.
    for method in ("get_params", "to_dict"):
        if inspect.isfunction(getattr(kind, method, None)) and not is_dataset(value):
            options = getattr(value, method)()
            fitted = {name: each for name, each in public_attributes(value).items() if name.endswith("_")}
            return {name: each for name, each in options.items() if not name.endswith("dtype")} | fitted
    if is_dataset(value):
        return own_attributes(value)
    if hasattr(kind, "named_children"):
        return public_attributes(value) | dict(value.named_children())
    # Any other object may be a logger or a progress bar, whose attributes differ in every session.
    if not (callable(value) or hasattr(kind, "state_dict")):
        return None
    return public_attributes(value) or (None if own_attributes(value) else {})


def is_registered(value: Any) -> bool:
    """Return whether a framework has said which attributes define this value."""
    return attributes_of.dispatch(type(value)) is not attributes_of.dispatch(object)


@dataclasses.dataclass
class Batched:
    """A table that is described a batch of rows at a time."""

    rows: int
    batches: Iterator[Any]


def _arrow_rows(dataset: Any) -> Batched:
    # The Arrow format neither decodes images nor applies a transform.
    table = dataset.with_format("arrow")
    return Batched(len(table), (batch.to_pydict() for batch in table.iter(1000)))
