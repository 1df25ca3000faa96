"""Arguments and methods that libraries have renamed or removed."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from kit.port.libraries import ARGUMENTS, DATA_LOADERS, REMOVED, in_keras_3
from kit.port.program import Program, rule
from kit.port.syntax import (
    Node,
    argument,
    find_argument,
    has_star,
    is_name,
    joined,
    label,
    method,
    name_matches,
    receiver,
    string,
)
from kit.runtime.removed import OldArgument, OldMethod

_SPLITTERS = ("sklearn.model_selection.KFold", "sklearn.model_selection.StratifiedKFold")


@rule("arguments and methods that a library has renamed or removed are updated")
def rewrite_old_arguments(program: Program) -> None:
    for call, given, old in old_arguments(program):
        new = old.new or old.values.get(program.text(given.value))
        if old.drop or new == "":
            program.edit.drop(given, call.args)
        elif new and not argument(call, None, new.partition("=")[0]):
            program.edit.replace(given if "=" in new else given.keyword or given, new)
    for node, known in old_methods(program):
        if known.new:
            program.edit.replace(node.attr, known.new)
    _rewrite_special_cases(program)


def old_arguments(program: Program) -> Iterator[tuple[cst.Call, cst.Arg, OldArgument]]:
    for given in program.every(cst.Arg):
        call = program.parents[given]
        if given.keyword and isinstance(call, cst.Call):
            callee = in_keras_3(program.callee(call)) or program.callee(call)
            if not callee and method(call) not in program.fields:
                callee = f".{method(call)}"
            if old := ARGUMENTS.calls.get((callee, given.keyword.value)):
                yield call, given, old


def old_methods(program: Program) -> Iterator[tuple[cst.Attribute, OldMethod]]:
    packages = {entry.full.partition(".")[0] for entry in program.imports}
    for node in program.every(cst.Attribute):
        old = REMOVED.methods.get(node.attr.value)
        # The program's own attributes, and functions of modules such as `six.iteritems`, are not meant.
        is_old = old and old.package in packages and label(node) not in program.fields
        if old and is_old and not program.qualified(node) and program.is_read(node):
            yield node, old


def _rewrite_special_cases(program: Program) -> None:
    for call in program.methods("next"):
        # A DataLoader's iterator lost its `next` method in PyTorch 1.13.
        values = program.values_of(receiver(call))
        if not call.args and values and all(is_name(getattr(v, "func", None), "iter") for v in values):
            program.edit.replace(call, "next(", receiver(call), ")")
    for call in program.calls("sklearn.metrics.mean_squared_error"):
        given = find_argument(call, None, "squared")
        if given and is_name(given.value, "False") and (name := program.name_for("sklearn.metrics", call)):
            rest = joined([other for other in call.args if other is not given])[1:]
            program.edit.replace(call, f"{name}.root_mean_squared_error(", *rest, ")")
    for call in program.calls(*_SPLITTERS):
        # scikit-learn used to ignore a seed without shuffling, and now raises.
        seed, shuffle = find_argument(call, None, "random_state"), argument(call, 1, "shuffle")
        if seed and (not shuffle or is_name(shuffle, "False")) and not has_star(call):
            program.edit.drop(seed, call.args)
    for call in program.calls("sklearn.utils.class_weight.compute_class_weight"):
        for name, given in zip(("classes", "y"), call.args[1:], strict=False):
            if not given.keyword and not given.star:
                program.edit.replace(given, f"{name}=", given)
    for call in program.methods("drop") if program.imported("pandas") else ():
        if len(call.args) > 1 and (axis := find_argument(call, 1)) and isinstance(axis.value, cst.Integer):
            program.edit.replace(axis, "axis=", axis)
    for call in program.calls("matplotlib.pyplot.style.use", "matplotlib.style.use"):
        style = argument(call, 0)
        if isinstance(style, cst.SimpleString) and re.match("seaborn(?!-v0_8)", string(style) or ""):
            program.edit.replace(style, style.value.replace("seaborn", "seaborn-v0_8"))


@rule("shuffle=True is dropped where there is a sampler, because DataLoader refuses both together")
def rewrite_sampler_shuffle(program: Program) -> None:
    for call in program.calls(*DATA_LOADERS):
        shuffle = find_argument(call, None, "shuffle")
        has_sampler = _is_sampler(program, argument(call, None, "sampler"))
        if shuffle and is_name(shuffle.value, "True") and has_sampler:
            program.edit.drop(shuffle, call.args)


def _is_sampler(program: Program, node: Node | None) -> bool:
    """Whether the value is sure to be a sampler, and never None."""
    values = program.variable(node).values() if isinstance(node, cst.Name) else [node]
    return bool(values) and all(
        isinstance(value, cst.Call) and name_matches(value.func, "Sampler$") for value in values
    )
