"""Values that `fit` and its callbacks accepted in Keras 2, and refuse in Keras 3."""

from __future__ import annotations

import libcst as cst

from kit.port.keras.program import KerasProgram
from kit.port.libraries import ARGUMENTS
from kit.port.syntax import Node, argument, find_argument, is_name, label, walk

SUMMARY = "fit and predict get arrays instead of lists, whole numbers of steps and plain learning rates"

_STEPS = ("steps", "steps_per_epoch", "validation_steps")


def rewrite(program: KerasProgram) -> None:
    for call in program.runtime_calls("fit", "evaluate", "predict"):
        for given in call.args:
            if is_name(given.keyword, *_STEPS) and program.may_be_fraction(given.value):
                _wrap(program, given.value, "math", "ceil")
        for data in filter(None, (argument(call, 1, "x"), argument(call, 2, "y"))):
            origins = program.origins(data)
            if origins and all(map(_is_list_of_numbers, origins)):
                _wrap(program, data, "numpy", "array")
    for call in program.keras_calls(r"keras\.callbacks\.LearningRateScheduler"):
        for schedule in program.origins(argument(call, 0, "schedule")):
            for rate in _results(program, schedule):
                if _is_tensor(program, rate):
                    program.edit.replace(rate, "float(", rate, ")")


def check(program: KerasProgram) -> None:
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
        program.edit.replace(node, f"{name}.{function}(", node, ")")


def _is_list_of_numbers(node: Node) -> bool:
    if isinstance(node, cst.Call):
        return label(node.func) == "tolist"
    kinds = (cst.List, cst.Element, cst.Integer, cst.Float, cst.UnaryOperation)
    return (
        isinstance(node, cst.List) and bool(node.elements) and all(isinstance(n, kinds) for n in walk(node))
    )


def _is_no_mapping(program: KerasProgram, node: Node) -> bool:
    is_array = program.called(node).endswith((".compute_class_weight", "numpy.array", "numpy.asarray"))
    return is_array or isinstance(node, cst.SimpleString | cst.List)


def _results(program: KerasProgram, function: Node) -> list[Node]:
    if isinstance(function, cst.Lambda):
        return [function.body]
    return [value for value, _ in program.kinds.returns[function]]


def _is_tensor(program: KerasProgram, rate: Node) -> bool:
    if isinstance(rate, cst.Call) and is_name(rate.func, "float"):
        return False
    origins = [origin for node in walk(rate) for origin in program.origins(node) if origin is not rate]
    calls = [node for origin in (rate, *origins) for node in walk(origin) if isinstance(node, cst.Call)]
    return any(program.called(call).startswith(("tensorflow.", "keras.")) for call in calls)
