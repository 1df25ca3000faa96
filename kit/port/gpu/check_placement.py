"""Report where the ported program would train on the CPU, or would not split its batches."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.gpu.analysis import GpuProgram
from kit.port.gpu.trainers import updaters
from kit.port.names import Variable
from kit.port.syntax import Node, argument, is_name, label, leaves, method, receiver, walk, words


def check(program: GpuProgram) -> None:
    _check_optimized_models(program)
    acc, steps = program.acc, program.acc_calls("step")
    prepared = program.acc_calls("prepare")
    in_loops = [call for call in prepared if program.kinds(argument(call, 0)) is Kind.LOADER]
    models = [
        call for call in prepared if program.kinds(argument(call, 0)) not in (Kind.LOADER, Kind.OPTIMIZER)
    ]
    if not models:
        calls = updaters(program)
        passed = [each.value for call in calls for each in call.args]
        if (steps or calls) and not any(program.is_device(value) or is_name(value, acc) for value in passed):
            _report_no_model(program, (steps or calls)[0])
    if steps and not (in_loops or program.acc_calls("shard", "batches")):
        program.warn(
            steps[0],
            "not-sharded",
            "No batch is split, so every TPU core would do the same work. "
            f"Move each batch with `{acc}.shard(batch)`.",
        )
    moved_always = any(not _doubtful_tests(program, call) for call in models)
    for node in (*program.moves, *([] if moved_always else models)):
        for test in _doubtful_tests(program, node):
            given = program.given_for_flags(test)
            is_known = given and all(
                v and (is_name(v, "True", "False") or _follows(program, v)) for v in given
            )
            program.report(
                test,
                "warning" if is_known else "todo",
                "guard",
                "This test decides whether the device is used, and may leave training on the CPU. "
                f"{'Where it should not, pass' if is_known else 'Remove it, or write'} "
                f'`{acc}.device.type != "cpu"`.',
            )
    for call in program.methods("to"):
        kinds = program.kinds(argument(call, 0, "device"))
        if kinds & Kind.CPU and kinds is not Kind.CPU and program.is_model(receiver(call)):
            program.warn(
                call, "either-device", f"This is sometimes the CPU. For training use `{acc}.prepare(model)`."
            )


def _report_no_model(program: GpuProgram, step: cst.Call) -> None:
    fix = f"Add `model = {program.acc}.prepare(model)`."
    for call in program.every(cst.Call):
        values = [given.value for given in call.args]
        is_placing = any(map(program.is_device, values)) and any(map(program.is_model, [call, *values]))
        if is_placing and not isinstance(program.kinds.definition(call.func), cst.FunctionDef):
            return program.warn(
                call, "no-model", f"This call may move the model, which was not checked. {fix}"
            )
    # Weights may also be plain tensors that are made on the device.
    return program.report(
        step,
        "todo" if program.methods("parameters", "named_parameters") else "warning",
        "no-model",
        f"No model is moved to the device in this file, so this may train on the CPU. {fix}",
    )


def _check_optimized_models(program: GpuProgram) -> None:
    """Report each model that is trained but never moved, because a program may have several."""
    stays: dict[Variable, bool] = {}
    for call in program.methods("parameters"):
        model = receiver(call)
        if isinstance(model, cst.Name) and program.kinds(program.passed_to(call)) is Kind.OPTIMIZER:
            if (variable := program.variable(model)) not in stays:
                stays[variable] = _never_moves(program, variable)
            if stays[variable]:
                program.warn(
                    call,
                    "cpu-model",
                    "This model is never moved, so it trains on the CPU, as it did before. "
                    f"To change that, use `{program.acc}.prepare` on it and on its loader.",
                )


def _never_moves(program: GpuProgram, model: Variable) -> bool:
    made = model.values()
    owns = [program.kinds.definition(value.func) if isinstance(value, cst.Call) else value for value in made]
    is_plain = all(own is None or isinstance(own, cst.ClassDef) for own in owns)
    is_placed = any(label(node) in ("prepare", "to", "device") for value in made for node in walk(value))
    is_placed |= any(label(node) == "prepare" for own in owns if own for node in walk(own))
    is_handed_on = any(
        program.passed_to(read)
        or isinstance(program.parents[read], cst.Element)
        or method(program.method_on(read)) == "to"
        for read in model.reads
    )
    return bool(made) and is_plain and not (is_placed or is_handed_on)


def _doubtful_tests(program: GpuProgram, node: Node) -> list[Node]:
    """Return the conditions around the node that test for a GPU without asking the Accelerator."""
    return [
        test
        for test, _ in program.conditions(node)
        if (_is_about_hardware(test) or _guards_only_models(program, test)) and not _follows(program, test)
    ]


def _guards_only_models(program: GpuProgram, test: Node) -> bool:
    choice = program.parents[test]
    if not isinstance(choice, cst.If) or choice.orelse or not label(test):
        return False
    values = [getattr(leaf, "value", None) for leaf in leaves(choice)]
    return all(program.is_acc(value, "prepare") for value in values)


def _is_about_hardware(test: Node) -> bool:
    return bool(re.search(r"(?i)cuda|gpu", words(test)))


def _follows(program: GpuProgram, test: Node) -> bool:
    if isinstance(test, cst.BooleanOperation):
        return all(
            not _is_about_hardware(side) or _follows(program, side) for side in (test.left, test.right)
        )
    if isinstance(test, cst.UnaryOperation | cst.Comparison):
        return _follows(program, test.left if isinstance(test, cst.Comparison) else test.expression)
    variable = program.variable_or_field(test)
    values = variable.values(20) if variable else [test]
    return bool(values) and all(program.acc in words(value).split() for value in values)
