from __future__ import annotations

import json

import libcst as cst

from kit.port.keras.program import KerasProgram
from kit.port.libraries import REMOVED
from kit.port.syntax import argument, is_name, label, method, receiver, string

SUMMARY = "fit, evaluate and predict go through the runtime, which accepts any batch size"

_OLD_POSITIONS = {
    "fit_generator": (
        "steps_per_epoch",
        "epochs",
        "verbose",
        "callbacks",
        "validation_data",
        "validation_steps",
    ),
    "evaluate_generator": ("steps",),
    "predict_generator": ("steps",),
}
_DROPPED = ("workers", "use_multiprocessing", "max_queue_size")


def rewrite(program: KerasProgram) -> None:
    choices = set(map(_metric_names, program.compiles))
    for call in program.methods("fit", "evaluate", "predict", *_OLD_POSITIONS):
        model, old = receiver(call), method(call)
        is_keras = program.is_model(model) or old in _OLD_POSITIONS
        if not is_keras or is_name(model, program.runtime, "self") or not call.args:
            continue
        if dropped := [given for given in call.args if label(given.keyword) in _DROPPED]:
            program.edit.drop(dropped[0], call.args)
            continue
        name = old.removesuffix("_generator")
        wrapper = _evaluate_wrapper(program, call, choices) if name == "evaluate" else ("", "")
        if wrapper and _name_arguments(program, call):
            program.edit.replace(call.func, f"{program.runtime}.{name}")
            program.edit.replace(call.args[0], model, _comma(program, call), call.args[0])
            if any(wrapper):
                program.edit.replace(call, wrapper[0], call, wrapper[1])


def _comma(program: KerasProgram, call: cst.Call) -> str:
    cell, first = program.cell(call), call.args[0]
    is_on_own_line = isinstance(call.whitespace_before_args, cst.ParenthesizedWhitespace)
    return f",{cell.newline}{cell.indent_of(first)}" if is_on_own_line else ", "


def _name_arguments(program: KerasProgram, call: cst.Call) -> bool:
    """The generator methods had their own order of arguments."""
    names = _OLD_POSITIONS.get(method(call))
    positional = [given for given in call.args[1:] if not given.keyword and given.star != "**"]
    if names is not None and len(positional) > len(names):
        return False
    for name, given in zip(names or (), positional, strict=False):
        program.edit.replace(given, f"{name}=", given)
    for given in call.args:
        if given.keyword and given.keyword.value == "generator":
            program.edit.replace(given.keyword, "x")
    return True


def _evaluate_wrapper(
    program: KerasProgram, call: cst.Call, choices: set[tuple[str, ...] | None]
) -> tuple[str, str] | None:
    """What turns the runtime's dict back into the list, or the lone loss, that Keras gave."""
    if is_name(argument(call, None, "return_dict"), "True"):
        return "", ""
    if program.is_statement(call):
        return "print(", ")"  # Keras showed a progress bar, and the runtime shows nothing
    names = next(iter(choices)) if len(choices) == 1 else None
    if names is None or program.output_counts(receiver(call)) - {1}:
        return None
    # By name, because the dict is not in the list's order.
    return ("list(map(", f".get, {json.dumps(['loss', *names])}))") if names else ("", '["loss"]')


def _metric_names(call: cst.Call) -> tuple[str, ...] | None:
    """The metrics of a `compile`, if all are given by name and there is one loss."""
    metrics = argument(call, None, "metrics")
    has_more = argument(call, 2, "weighted_metrics") or any(given.star for given in call.args)
    if has_more or isinstance(argument(call, 1, "loss"), cst.List | cst.Dict):
        return None
    if not isinstance(metrics, cst.List):
        return None if metrics else ()
    names = tuple(filter(None, (string(element.value) for element in metrics.elements)))
    names = tuple(REMOVED.keras_metrics.get(name, name) for name in names)
    return names if len(names) == len(metrics.elements) and all(map(str.islower, names)) else None
