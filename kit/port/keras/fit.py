"""Calls of `fit`, `evaluate` and `predict`, and the values that they and their callbacks accept."""

from __future__ import annotations

import json
from collections.abc import Iterator

import libcst as cst

from kit.port.keras.analysis import KerasProgram
from kit.port.libraries import ARGUMENTS, REMOVED
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    find,
    find_argument,
    has_star,
    is_name,
    label,
    method,
    receiver,
    string,
    walk,
)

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
_STEPS = ("steps", "steps_per_epoch", "validation_steps")


@rule("fit, evaluate and predict go through the runtime, which accepts any batch size")
def rewrite_fit(program: KerasProgram) -> None:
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
    has_more = argument(call, 2, "weighted_metrics") or has_star(call)
    if has_more or isinstance(argument(call, 1, "loss"), cst.List | cst.Dict):
        return None
    if not isinstance(metrics, cst.List):
        return None if metrics else ()
    names = tuple(filter(None, (string(element.value) for element in metrics.elements)))
    names = tuple(REMOVED.keras_metrics.get(name, name) for name in names)
    return names if len(names) == len(metrics.elements) and all(map(str.islower, names)) else None


@rule(
    "fit and predict get data instead of lists or functions, whole numbers of steps and plain learning rates"
)
def rewrite_fit_arguments(program: KerasProgram) -> None:
    for call in program.runtime_calls("fit", "evaluate", "predict"):
        for given in call.args:
            if is_name(given.keyword, *_STEPS) and program.may_be_fraction(given.value):
                _wrap(program, given.value, "math", "ceil")
        for data in filter(None, (argument(call, 1, "x"), argument(call, 2, "y"))):
            origins = program.origins(data)
            if origins and all(map(_is_list_of_numbers, origins)):
                _wrap(program, data, "numpy", "array")
    for data, functions in _functions_as_data(program):
        if all(map(_needs_no_arguments, functions)):
            if isinstance(data, cst.Lambda) and not find(data.params, cst.Param):
                program.edit.replace(data, data.body)
            else:
                program.edit.replace(data, *program.edit.operand(data), "()")
    for call in program.keras_calls(r"keras\.callbacks\.LearningRateScheduler"):
        for schedule in program.origins(argument(call, 0, "schedule")):
            for rate in _results(program, schedule):
                if _is_tensor(program, rate):
                    program.edit.wrap(rate, "float")


def _functions_as_data(program: KerasProgram) -> Iterator[tuple[cst.BaseExpression, list[Node]]]:
    """`keras_to_tpu_model` took a function that makes the dataset. Yield each, with its origins."""
    for call in program.methods("fit", "evaluate", "predict"):
        is_ours = is_name(receiver(call), program.runtime)
        given = [argument(call, 1 if is_ours else 0, "x"), argument(call, None, "validation_data")]
        for data in filter(None, given if is_ours or program.is_model(receiver(call)) else ()):
            origins = program.origins(data)
            if origins and all(_is_function(program, origin) for origin in origins):
                yield data, origins


def _is_function(program: KerasProgram, node: Node) -> bool:
    if isinstance(node, cst.FunctionDef):
        return not any("property" in label(each.decorator) for each in node.decorators)
    return isinstance(node, cst.Lambda) or program.callee(node) == "functools.partial"


def _needs_no_arguments(function: Node) -> bool:
    listed = find(function.params, cst.Param) if isinstance(function, cst.FunctionDef | cst.Lambda) else []
    return all(each.default or each.star or is_name(each.name, "self") for each in listed)


def check(program: KerasProgram) -> None:
    for data, _ in _functions_as_data(program):
        program.todo(
            data, "removed", "Keras no longer takes a function as data. Call it, and pass its result."
        )
    fits = program.runtime_calls("fit")
    for call in (*fits, *program.runtime_calls("evaluate", "predict")):
        for given in call.args:
            if fix := ARGUMENTS.keras_fit.get(label(given.keyword)):
                program.todo(given, "removed", f"Keras no longer takes `{label(given.keyword)}`. {fix}")
    for call in fits:
        weights = find_argument(call, None, "class_weight")
        if weights and any(_is_no_mapping(program, origin) for origin in program.origins(weights.value)):
            program.todo(
                weights,
                "class-weight",
                "Keras 3 needs a dict from classes to weights, such as `dict(enumerate(weights))`.",
            )
    if fits and not any(argument(call, None, "checkpoints") for call in fits):
        program.note(
            fits[0],
            "resume",
            'To resume after the session is cut off, add `checkpoints=kit.Checkpoints.named("NAME")` to this '
            "call, with a name of its own for each `fit`, and run the program again from the top. See "
            "docs/keras-checkpoints.md.",
        )
    elif not fits:
        for call in program.methods("fit", "train_on_batch")[:1]:
            program.note(
                call,
                "resume",
                f"To resume after the session is cut off, train with `{program.runtime}.fit(model, ..., "
                'checkpoints=kit.Checkpoints.named("NAME"))`. See docs/keras-checkpoints.md.',
            )


def _wrap(program: KerasProgram, node: Node, module: str, function: str) -> None:
    if name := program.name_above(module, node):
        program.edit.wrap(node, f"{name}.{function}")


def _is_list_of_numbers(node: Node) -> bool:
    if isinstance(node, cst.Call):
        return label(node.func) == "tolist"
    kinds = (cst.List, cst.Element, cst.Integer, cst.Float, cst.UnaryOperation)
    return (
        isinstance(node, cst.List) and bool(node.elements) and all(isinstance(n, kinds) for n in walk(node))
    )


def _is_no_mapping(program: KerasProgram, node: Node) -> bool:
    is_array = program.callee(node).endswith((".compute_class_weight", "numpy.array", "numpy.asarray"))
    return is_array or isinstance(node, cst.SimpleString | cst.List)


def _results(program: KerasProgram, function: Node) -> list[Node]:
    if isinstance(function, cst.Lambda):
        return [function.body]
    return [value for value, _ in program.kinds.returns[function]]


def _is_tensor(program: KerasProgram, rate: Node) -> bool:
    if isinstance(rate, cst.Call) and is_name(rate.func, "float"):
        return False
    origins = [origin for node in walk(rate) for origin in program.origins(node) if origin is not rate]
    calls = [call for origin in (rate, *origins) for call in find(origin, cst.Call)]
    return any(program.callee(call).startswith(("tensorflow.", "keras.")) for call in calls)
