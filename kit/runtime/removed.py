"""Read the tables of what libraries have removed, which `kit.explain` and the porter share."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

XM = "torch_xla.core.xla_model"
XR = "torch_xla.runtime"

BF16_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
XRT_VARIABLES = ("XRT_TPU_CONFIG", "XLA_TENSOR_ALLOCATOR_MAXSIZE")
ADDRESS_VARIABLES = ("COLAB_TPU_ADDR", "TPU_NAME")
KERAS_GENERATOR_METHODS = ("fit_generator", "evaluate_generator", "predict_generator")


class OldName(NamedTuple):
    # The successor, if it does the same job with the same arguments.
    new: str = ""
    # Advice for a name that no longer exists.
    fix: str = ""
    # What has happened to a function of torch_xla, as in "is deprecated".
    status: str = ""
    # The position, name and old value of each argument for which the successor has another default.
    defaults: Sequence[tuple[int, str, str]] = ()


class OldPattern(NamedTuple):
    names: Sequence[str]
    fix: str


class OldMethod(NamedTuple):
    """A method whose name is rare enough to recognise it in any program that imports its owner's package."""

    owner: str
    new: str = ""
    fix: str = ""

    @property
    def package(self) -> str:
        return self.owner.partition(".")[0]


class OldArgument(NamedTuple):
    """An argument that is renamed to `new`, or dropped. Where no rewrite applies, `fix` is reported."""

    new: str = ""
    drop: bool = False
    # For each value as written, the text that replaces the whole argument. An empty text drops it.
    values: Mapping[str, str] = {}
    fix: str = ""


class Removed(NamedTuple):
    """The tables in knowledge/removed.toml, which describes each."""

    names: dict[str, OldName]
    patterns: dict[str, OldPattern]
    methods: dict[str, OldMethod]
    builtins: dict[str, str]
    keras_moved: dict[str, str]
    keras_methods: dict[str, str]
    keras_attributes: dict[str, str]
    keras_metrics: dict[str, str]

    @property
    def xla_names(self) -> dict[str, OldName]:
        packages = ("torch_xla", "cloud_tpu_client")
        return {name: old for name, old in self.names.items() if name.startswith(packages)}


class Arguments(NamedTuple):
    """The tables in knowledge/arguments.toml. The keys of `calls` are a callee and an argument's name."""

    calls: dict[tuple[str, str], OldArgument]
    keras_renamed: dict[str, str]
    keras_fit: dict[str, str]
    training_settings: dict[str, str]


@cache
def load_removed() -> Removed:
    tables = _read("removed.toml")
    for table, entry in (("names", OldName), ("patterns", OldPattern), ("methods", OldMethod)):
        tables[table] = {name: entry(**fields) for name, fields in tables[table].items()}
    return Removed(**tables)


@cache
def load_arguments() -> Arguments:
    tables = _read("arguments.toml")
    tables["calls"] = {
        (callee, name): OldArgument(**fields)
        for call in tables["calls"]
        for callee in call["callees"]
        for name, fields in call["arguments"].items()
    }
    return Arguments(**tables)


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "knowledge" / name).read_text("utf-8"))
