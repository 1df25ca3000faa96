"""The backward pass and the optimizer's step."""

from __future__ import annotations

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.gpu.analysis import OPTIMIZER_NAME, GpuProgram
from kit.port.gpu.trainers import transformers_trainers, updaters
from kit.port.program import rule
from kit.port.syntax import (
    LOOPS,
    Node,
    argument,
    is_name,
    joined,
    label,
    method,
    name_matches,
    receiver,
    words,
)


@rule("backward goes through the Accelerator")
def rewrite_backward(program: GpuProgram) -> None:
    steps = program.acc_calls("step")
    # With fp16, `acc.backward` scales the gradients until the step. A saliency map takes no step.
    stepping = {_routine(program, step) for step in steps}
    reads_scaled_gradients = program.may_scale_loss and "grad" in map(label, program.every(cst.Attribute))
    apex_blocks = {program.statement(call) for call in program.calls("apex.amp.scale_loss")}
    for call in program.methods("backward") if steps else ():
        loss = receiver(call)
        is_tensor = not program.callee(call) and not is_name(loss, "self", program.acc)
        is_pending = method(loss) == "scale" or program.enclosing(call, cst.With) in apex_blocks
        is_safe = not reads_scaled_gradients or _routine(program, call) in stepping
        if is_tensor and is_safe and not is_pending and all(given.keyword for given in call.args[1:]):
            options = joined(call.args)
            if argument(call, 0):
                options.insert(1, "gradient=")
            program.edit.replace(call, f"{program.acc}.backward(", loss, *options, ")")
    _end_micro_steps(program, steps)


def _routine(program: GpuProgram, node: Node) -> object:
    return program.enclosing(node, cst.FunctionDef) or program.cell(node)


def _end_micro_steps(program: GpuProgram, steps: list[cst.Call]) -> None:
    """End the graph after each accumulated batch, or XLA would compile all of them as one graph."""
    ending = {outer for call in (*steps, *program.acc_calls("sync")) for outer in program.ancestors(call)}
    for call in program.acc_calls("backward"):
        loop = program.enclosing(call, *LOOPS)
        is_counted = isinstance(loop, cst.For) and is_name(getattr(loop.iter, "func", None), "range")
        if is_counted and loop not in ending and program.is_statement(call):
            program.edit.insert(program.parents[call], f"{program.acc}.sync()", after=True)
            ending.add(cst.ensure_type(loop, cst.For))


@rule("optimizers step through the Accelerator, which makes XLA run the step")
def rewrite_step(program: GpuProgram) -> None:
    for call in program.methods("step"):
        if not call.args and program.is_optimizer(receiver(call)) and not is_inside_optimizer(program, call):
            program.edit.replace(call, f"{program.acc}.step(", receiver(call), ")")


def is_inside_optimizer(program: GpuProgram, node: Node) -> bool:
    """Whether the call is inside an optimizer that wraps another, such as Lookahead."""
    owner = program.enclosing(node, cst.ClassDef)
    return owner is not None and any("Optimizer" in words(base) for base in owner.bases)


def check_steps(program: GpuProgram) -> None:
    """Report steps that do not go through the Accelerator, and training without a step."""
    acc, steps = program.acc, program.acc_calls("step")
    wrappers = {program.enclosing(step, cst.ClassDef) for step in steps} - {None}
    left = [
        call
        for call in program.methods("step", "step_and_update_lr", "first_step", "second_step")
        if name_matches(receiver(call), OPTIMIZER_NAME)
        or program.kinds(receiver(call)) & (Kind.OPTIMIZER | Kind.SCALER)
        if not is_inside_optimizer(program, call)
        and not (wrappers and program.kinds(receiver(call)) is Kind.OTHER)
    ]
    for call in left:
        program.todo(
            call,
            "step",
            f"This step could not be handed to `{acc}.step(optimizer)`. Do that if it is a "
            f"plain optimizer; otherwise call `{acc}.sync()` after it, or XLA never runs the step.",
        )
    if steps or left or updaters(program) or transformers_trainers(program):
        return
    for call in program.every(cst.Call):
        if program.callee(call).startswith("torch.optim") and program.kinds(call) is Kind.OPTIMIZER:
            program.todo(
                call,
                "no-step",
                "This file never calls the optimizer's step. Port the module that "
                f"holds the training loop too, so that it calls `{acc}.step(optimizer)`.",
            )
            return
    for call in program.methods("backward")[:1] if not program.acc_calls("sync") else ():
        program.warn(
            call, "no-step", f"If weights are updated by hand, call `{acc}.sync()` after each update."
        )


def note_next_steps(program: GpuProgram) -> None:
    """Say how the ported training loop gets checkpoints, and how it gets a compiled step if it has none."""
    steps, acc = program.acc_calls("step"), program.acc
    if not steps or updaters(program):
        return
    if not program.acc_calls("resume"):
        program.note(
            steps[0],
            "resume",
            f'To resume after the session is cut off, put `run = {acc}.resume(kit.Checkpoints.named("NAME"), '
            "model=model, optimizer=optimizer)` before the loop over epochs, and name any scheduler too. "
            "Then loop over `run.epochs(count)` and `run.batches(loader)`. See docs/checkpoints.md.",
        )
    if not program.compiled_steps:
        program.note(
            steps[0],
            "fast-path",
            "A TPU may wait for Python to trace this step. To avoid that, move the lines from the forward "
            f"pass to `{acc}.step` into a function with `@{acc}.compile`, and leave `.item()`, printing and "
            "the scheduler outside it. See docs/compile.md.",
        )
