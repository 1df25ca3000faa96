"""Report where the ported program would not train, or not on the accelerator, or not on all of its cores."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.gpu.program import OPTIMIZER_NAME, GpuProgram
from kit.port.gpu.step import is_inside_optimizer
from kit.port.gpu.unscale import is_unscaled
from kit.port.kinds import Kind
from kit.port.names import Variable
from kit.port.spellings import CLIPS, named_device
from kit.port.syntax import Node, argument, is_called, label, leaves, method, receiver, walk, words


def check(program: GpuProgram) -> None:
    _check_steps(program)
    _check_placement(program)
    _check_optimized_models(program)
    _check_files(program)
    acc = program.acc
    for clip in program.calls(*CLIPS) if program.may_scale_loss else ():
        if not is_unscaled(program, clip):
            program.report(
                clip,
                "warning",
                "scaled-clip",
                "With fp16 this clips scaled gradients, and on a TPU true ones. "
                f"Clip once a step instead: `{acc}.step(optimizer, clip_norm=...)`.",
            )
    for node in program.uses("torch.inference_mode"):
        program.report(node, "todo", "inference-mode", "This fails on XLA. Use `torch.no_grad()`.")
    for call in program.methods("half"):
        program.report(
            call, "warning", "fp16", f"TPUs have no fp16. Use `.bfloat16()` or `{acc}.autocast()`."
        )
    for call in program.calls("torch.set_default_device"):
        program.report(
            call,
            "warning",
            "default-device",
            "Loaders and samplers then make their tensors on the "
            "device too, which fails or is slow. Pass `device=` where it is needed instead.",
        )


def _check_steps(program: GpuProgram) -> None:
    acc, steps = program.acc, program.acc_calls("step")
    wrappers = {program.enclosing(step, cst.ClassDef) for step in steps} - {None}
    left = [
        call
        for call in program.methods("step", "step_and_update_lr", "first_step", "second_step")
        if is_called(receiver(call), OPTIMIZER_NAME)
        or program.kinds(receiver(call)) & (Kind.OPTIMIZER | Kind.SCALER)
        if not is_inside_optimizer(program, call)
        and not (wrappers and program.kinds(receiver(call)) is Kind.OTHER)
    ]
    for call in left:
        program.report(
            call,
            "todo",
            "step",
            f"This step could not be handed to `{acc}.step(optimizer)`. Do that if it is a "
            f"plain optimizer; otherwise call `{acc}.sync()` after it, or XLA never runs the step.",
        )
    if steps or left:
        return
    for call in program.every(cst.Call):
        if program.called(call).startswith("torch.optim") and program.kinds(call) is Kind.OPTIMIZER:
            program.report(
                call,
                "todo",
                "no-step",
                "No step of this optimizer is in this file. Port the module that "
                f"holds the training loop too, so that it calls `{acc}.step(optimizer)`.",
            )
            return
    for call in program.methods("backward")[:1] if not program.acc_calls("sync") else ():
        program.report(
            call,
            "warning",
            "no-step",
            f"If weights are updated by hand, call `{acc}.sync()` after each update.",
        )


def _check_placement(program: GpuProgram) -> None:
    acc, steps = program.acc, program.acc_calls("step")
    prepared = program.acc_calls("prepare")
    in_loops = [call for call in prepared if program.kinds(argument(call, 0)) is Kind.LOADER]
    models = [
        call for call in prepared if program.kinds(argument(call, 0)) not in (Kind.LOADER, Kind.OPTIMIZER)
    ]
    if steps and not models:
        # Weights may also be plain tensors that are made on the device.
        has_modules = program.methods("parameters", "named_parameters")
        program.report(
            steps[0],
            "todo" if has_modules else "warning",
            "no-model",
            f"No model is seen to reach the device, so this may train on the CPU. "
            f"Add `model = {acc}.prepare(model)`.",
        )
    if steps and not (in_loops or program.acc_calls("shard", "batches")):
        program.report(
            steps[0],
            "warning",
            "not-sharded",
            "No batch is split, so every TPU core would do the same work. "
            f"Move each batch with `{acc}.shard(batch)`.",
        )
    moved_always = any(not _doubtful_tests(program, call) for call in models)
    for node in (*program.moves, *([] if moved_always else models)):
        for test in _doubtful_tests(program, node):
            program.report(
                test,
                "todo",
                "guard",
                "This test decides whether the device is used, and may leave training on "
                f'the CPU. Remove it, or write `{acc}.device.type != "cpu"`.',
            )
    for call in program.methods("to"):
        device = argument(call, 0, "device")
        if (
            program.kinds(device) & Kind.CPU
            and program.kinds(device) is not Kind.CPU
            and program.is_model(receiver(call))
        ):
            program.report(
                call,
                "warning",
                "either-device",
                f"This is sometimes the CPU. For training use `{acc}.prepare(model)`.",
            )


def _check_optimized_models(program: GpuProgram) -> None:
    """One program may train several models, and have left one of them on the CPU."""
    stays: dict[Variable, bool] = {}
    for call in program.methods("parameters"):
        model = receiver(call)
        if isinstance(model, cst.Name) and program.kinds(program.passed_to(call)) is Kind.OPTIMIZER:
            if (variable := program.variable(model)) not in stays:
                stays[variable] = _never_moves(program, variable)
            if stays[variable]:
                program.report(
                    call,
                    "warning",
                    "cpu-model",
                    "This model is never moved, so it trains on the CPU, as it did before. "
                    f"To change that, use `{program.acc}.prepare` on it and on its loader.",
                )


def _never_moves(program: GpuProgram, model: Variable) -> bool:
    made = [value for value, _ in model.bindings]
    is_plain = all(
        isinstance(v, cst.Call) and not isinstance(program.kinds.definition(v.func), cst.FunctionDef)
        for v in made
    )
    is_placed = any(label(node) in ("prepare", "to", "device") for value in made for node in walk(value))
    is_handed_on = any(
        program.passed_to(read)
        or isinstance(program.parents[read], cst.Element)
        or method(program.method_on(read)) == "to"
        for read in model.reads
    )
    return bool(made) and is_plain and not (is_placed or is_handed_on)


def _doubtful_tests(program: GpuProgram, node: Node) -> list[Node]:
    """Tests around the node that speak of the hardware, but not in terms that follow the Accelerator."""
    return [
        test
        for test, _ in program.conditions(node)
        if (_is_about_hardware(test) or _guards_only_moves(program, test)) and not _follows(program, test)
    ]


def _guards_only_moves(program: GpuProgram, test: Node) -> bool:
    choice = program.parents[test]
    if not isinstance(choice, cst.If) or choice.orelse or not label(test):
        return False
    values = [getattr(leaf, "value", None) for leaf in leaves(choice)]
    return all(
        isinstance(v, cst.Call) and (program.is_move(v) or program.is_acc(v, "prepare")) for v in values
    )


def _is_about_hardware(test: Node) -> bool:
    return bool(re.search(r"(?i)cuda|gpu", words(test)))


def _follows(program: GpuProgram, test: Node) -> bool:
    if isinstance(test, cst.BooleanOperation):
        return all(
            not _is_about_hardware(side) or _follows(program, side) for side in (test.left, test.right)
        )
    if isinstance(test, cst.UnaryOperation | cst.Comparison):
        return _follows(program, test.left if isinstance(test, cst.Comparison) else test.expression)
    variable = program.variable(test) if isinstance(test, cst.Name) else program.fields.get(label(test))
    values = [value for value, _ in variable.bindings[-20:]] if variable else []
    return bool(values) and all(program.acc in words(value).split() for value in values)


def _check_files(program: GpuProgram) -> None:
    for call in program.calls("torch.save"):
        program.report(
            call,
            "warning",
            "save",
            "XLA tensors saved this way cannot be loaded without torch_xla. Use "
            f"`{program.acc}.save(value, path)`, or move them to the CPU first.",
        )
    for call in program.calls("torch.load"):
        place = argument(call, 1, "map_location")
        if place and (program.kinds(place) & Kind.DEVICE or is_called(place, "device")):
            if named_device(program, place) != "cpu":
                program.report(
                    call,
                    "todo",
                    "load",
                    'torch.load cannot target a TPU. Use `map_location="cpu"`, then move what it gives.',
                )
        elif place is None:
            program.report(
                call,
                "warning",
                "load",
                "Tensors saved on a GPU do not load here, and those from "
                f'`{program.acc}.save` arrive on the CPU. Add `map_location="cpu"`, then move what needs it.',
            )
        if program.is_acc(program.passed_to(call), "prepare") and not argument(call, None, "weights_only"):
            program.report(
                call,
                "todo",
                "load",
                "Since PyTorch 2.6 a whole model loads only with `weights_only=False`, "
                "which runs code from the file. Add that if you trust it, or save the `state_dict()`.",
            )
