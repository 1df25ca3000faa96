"""Move a plain training step into a function with `@acc.compile`, which XLA replays instead of tracing it.

The rule applies only if everything from the forward pass to the update is tensor arithmetic that runs in
every pass. Any other step stays in its loop, and `note_next_steps` says how to compile it by hand.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.gpu.analysis import CLIPS, GpuProgram
from kit.port.gpu.batches import loop_sources
from kit.port.names import Variable
from kit.port.program import rule
from kit.port.syntax import Node, elements, find, is_name, method, name_matches, only_target, statements, walk

_REPLAYABLE_OPTIMIZER = re.compile(r"torch\.optim\.(\w+\.)?(SGD|Adam|AdamW)$")
_PLAIN_OPTIONS = ("params", "lr", "momentum", "weight_decay", "nesterov", "betas", "eps", "dampening")
_ARITHMETIC = re.compile(
    r"torch\.(nn\.functional\.\w+|arg(max|min)|max|min|mean|sum|cat|stack|flatten|abs|exp|log|sqrt|pow|clamp"
    r"|sigmoid|tanh|softmax|log_softmax|matmul|(zeros|ones|randn)_like)$"
)
_TENSOR_METHODS = re.compile(
    r"(view|reshape|flatten|(un)?squeeze|permute|transpose|contiguous|float|long|size|detach|mean|sum|pow|abs"
    r"|exp|log|sigmoid|softmax|argmax|max|parameters|zero_grad)$"
)
_NEVER = (cst.NamedExpr, cst.Yield, cst.Await, cst.Lambda, cst.BaseComp, cst.IfExp, cst.BooleanOperation)


@rule("the training step is compiled, so that a TPU does not wait for Python to trace it each time")
def rewrite_fast_path(program: GpuProgram) -> None:
    if program.edit.is_busy or not (steps := program.acc_calls("step")) or not _can_replay_updates(program):
        return
    for loop in dict.fromkeys(program.parents.get(program.block(program.statement(step))) for step in steps):
        if isinstance(loop, cst.For) and _is_prepared(program, loop) and (step := _step_of(program, loop)):
            _outline(program, loop, step)


def _can_replay_updates(program: GpuProgram) -> bool:
    made = [call for call in program.every(cst.Call) if program.kinds(call) is Kind.OPTIMIZER]
    made = [call for call in made if program.callee(call) and not program.is_acc(call, "prepare")]
    return bool(made) and all(
        _REPLAYABLE_OPTIMIZER.match(program.callee(call))
        and not any(a.star or (a.keyword and not is_name(a.keyword, *_PLAIN_OPTIONS)) for a in call.args)
        for call in made
    )


def _is_prepared(program: GpuProgram, loop: cst.For) -> bool:
    owner = program.enclosing(loop, cst.FunctionDef, cst.ClassDef)
    return not isinstance(owner, cst.ClassDef) and any(
        program.is_acc(source, "prepare") for source, _ in loop_sources(program, loop.iter, loop.target)
    )


def _step_of(program: GpuProgram, loop: cst.For) -> list[Node]:
    """Return the unbroken run of plain statements that holds the whole step, or nothing."""
    body, calls = statements(loop.body), find(loop.body, cst.Call)
    updates = [call for call in calls if program.is_acc(call, "step")]
    backwards = [call for call in calls if method(call) == "backward"]
    clearings = [call for call in calls if method(call) == "zero_grad"]
    if not len(updates) == len(backwards) == len(clearings) == 1:
        return []
    first = last = body.index(program.statement(updates[0]))
    while first and _is_plain(program, body[first - 1]):
        first -= 1
    if program.statement(clearings[0]) in body[last + 1 : last + 2]:
        last += 1
    step = body[first : last + 1]
    inside = {node for statement in step for node in walk(statement)}
    forwards = [call for call in calls if _is_model(program, call.func)]
    is_whole = forwards and inside.issuperset([*forwards, *backwards, *clearings])
    return step if is_whole and all(_is_plain(program, statement) for statement in step) else []


def _is_model(program: GpuProgram, function: cst.BaseExpression) -> bool:
    return program.is_model(function) and not name_matches(function, "loss|criterion")


def _is_plain(program: GpuProgram, statement: Node) -> bool:
    if not program.edit.has_own_line(statement):
        return False
    if isinstance(statement, cst.With):
        is_autocast = all(
            program.is_acc(item.item, "autocast") and not item.asname for item in statement.items
        )
        return is_autocast and all(_is_plain(program, inner) for inner in statements(statement.body))
    if isinstance(statement, cst.Assign):
        target = only_target(statement)
        names = elements(target) if isinstance(target, cst.Tuple) else [target]
        if not all(isinstance(name, cst.Name) for name in names):
            return False
    elif not (isinstance(statement, cst.Expr) and isinstance(statement.value, cst.Call)):
        return False
    if any(
        isinstance(node, _NEVER) or "\n" in str(getattr(node, "raw_value", "")) for node in walk(statement)
    ):
        return False
    return all(_is_arithmetic(program, call) for call in find(statement, cst.Call))


def _is_arithmetic(program: GpuProgram, call: cst.Call) -> bool:
    if program.is_acc(call, "backward", "step", "unscale"):
        return True
    if program.is_model(call.func) or name_matches(call.func, "loss|criterion"):
        return True
    name = program.callee(call)
    return name in CLIPS or bool(_ARITHMETIC.match(name) if name else _TENSOR_METHODS.match(method(call)))


def _outline(program: GpuProgram, loop: cst.For, step: Sequence[Node]) -> None:
    inside = {node for statement in step for node in walk(statement)}
    reads, writes = _variables(program, step)
    moved, changing = _moved_before(program, loop, step[0]), _bound_in(program, loop)
    inputs = [name for variable, name in reads.items() if variable in changing]
    outputs = [name for v, name in writes.items() if v in program.updated or not inside.issuperset(v.reads)]
    # A function that the step calls may read one of its results as a global, before the step has returned it.
    scope = program.enclosing(loop, cst.FunctionDef)
    if any(program.enclosing(read, cst.FunctionDef) is not scope for v in writes for read in v.reads):
        return
    # A counter as an argument would need a new program in every step.
    if not inputs or any(variable in changing and variable not in moved for variable in reads):
        return
    name = program.free_name("train_step", "compiled_step", "kit_train_step")
    call = f"{name}({', '.join(inputs)})"
    program.edit.outline(
        step,
        before=loop,
        head=[f"@{program.acc}.compile", f"def {call}:"],
        tail=[f"return {', '.join(outputs)}"] if outputs else [],
        call=f"{', '.join(outputs)} = {call}" if outputs else call,
    )


def _variables(program: GpuProgram, step: Sequence[Node]) -> tuple[dict[Variable, str], dict[Variable, str]]:
    """Return the variables that the step reads before it assigns them, and those that it assigns."""
    reads: dict[Variable, str] = {}
    writes: dict[Variable, str] = {}
    for statement in step:
        for inner in statements(statement.body) if isinstance(statement, cst.With) else [statement]:
            for name in filter(program.is_read, find(inner, cst.Name)):
                if program.variable(name) not in writes:
                    reads[program.variable(name)] = name.value
            writes |= {program.variable(name): name.value for name in _names(only_target(inner))}
    return reads, writes


def _names(target: Node | None) -> list[cst.Name]:
    return find(target, cst.Name) if target else []


def _bound_in(program: GpuProgram, loop: cst.For) -> set[Variable]:
    targets = [getattr(node, "target", None) for node in walk(loop)]
    return {
        program.variable(name) for target in targets for name in _names(target) if not program.is_read(name)
    }


def _moved_before(program: GpuProgram, loop: cst.For, first: Node) -> set[Variable]:
    """Return the variables that hold a batch on the device when the step begins."""
    body, moved = statements(loop.body), set()
    for statement in body[: body.index(first)]:
        variables = {program.variable(name) for name in _names(only_target(statement))}
        if any(map(program.is_move, find(statement, cst.Call))):
            moved |= variables
    return moved
