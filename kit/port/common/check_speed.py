"""Report what makes PyTorch slow or wrong on a TPU."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.program import Program
from kit.port.syntax import LOOPS, Node, argument, find, is_name, label, name_matches, string, words

_VARYING = re.compile(
    r".*\.(pad_sequence|pack_padded_sequence|DataCollatorWithPadding|BucketIterator)$"
    r"|torchvision\.models\.detection\.\w*(rcnn|RCNN|retinanet|ssd)\w*$"
)
_SHAPES = (
    "Shapes that change from step to step make XLA compile again each time. Pad to a fixed size, or to a few "
    "(`kit.pytorch.pad_to_bucket`), and mask instead of selecting."
)


def check(program: Program) -> None:
    loops = {loop for call in program.methods("backward") if (loop := _loop(program, call))}
    # A step that is a function of its own runs in the loops that call it.
    steps = {loop.name.value for loop in loops if isinstance(loop, cst.FunctionDef) and loop.decorators}
    callers = (_loop(program, call) for call in program.every(cst.Call) if label(call.func) in steps)
    loops |= {loop for loop in callers if isinstance(loop, LOOPS)}
    _check_waits(program, loops)
    if loops:
        _check_shapes(program, loops)
    for call in program.every(cst.Call) if not program.methods("set_epoch") else ():
        is_distributed = program.callee(call).endswith(".DistributedSampler")
        if is_distributed and not is_name(argument(call, 3, "shuffle"), "False"):
            program.warn(
                call,
                "no-set-epoch",
                "Without `sampler.set_epoch(epoch)` at the start of each "
                "epoch, every epoch has the same order.",
            )


def _loop(program: Program, node: Node) -> Node | None:
    """Return the loop or function around this node, because a training step is often a function."""
    return program.enclosing(node, *LOOPS, cst.FunctionDef)


def _check_waits(program: Program, loops: set[Node]) -> None:
    casts = [
        call
        for call in program.every(cst.Call)
        if is_name(call.func, "float") and name_matches(argument(call, 0), "loss")
    ]
    reported = set()
    for call in sorted([*program.methods("item", "cpu", "tolist"), *casts], key=program.order.__getitem__):
        loop = _loop(program, call)
        if loop and loop in loops and loop not in reported and not _is_periodic(program, call, loop):
            reported.add(loop)
            program.warn(
                call,
                "wait-every-step",
                "Reading a value in every step makes the host wait for a TPU. Keep a "
                "running sum as a tensor (`total += loss.detach()`), and read it now and then.",
            )


def _is_periodic(program: Program, node: Node, loop: Node) -> bool:
    """Whether the node lies under a test such as `step % 100 == 0`."""
    tests = [test for test, _ in program.conditions(node) if program.is_inside(test, loop)]
    return any(
        type(part.operator) is cst.Modulo for test in tests for part in find(test, cst.BinaryOperation)
    )


def _check_shapes(program: Program, loops: set[Node]) -> None:
    for call in program.every(cst.Call):
        name, padding = program.callee(call), argument(call, None, "padding")
        is_longest = is_name(padding, "True") or string(padding) == "longest"
        selects = label(call.func) in ("nonzero", "masked_select", "unique") and not name.startswith("numpy")
        place = _loop(program, call) if selects else None
        selects_in_step = place in loops or label(getattr(place, "name", None)) == "forward"
        if (
            _VARYING.match(name)
            or selects_in_step
            or (is_longest and name_matches(call.func, "tokenizer|encode"))
        ):
            program.warn(call, "changing-shapes", _SHAPES)
    for cut in program.every(cst.Slice):
        # batch[:, :longest]
        values = program.variable(cut.upper).values(1) if isinstance(cut.upper, cst.Name) else []
        if any(
            isinstance(value, cst.Call) and {"max", "sum"} <= set(words(value).split()) for value in values
        ):
            program.warn(cut, "changing-shapes", _SHAPES)
