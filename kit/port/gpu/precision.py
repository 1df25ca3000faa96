"""Mixed precision: apex, autocast and loss scaling."""

from __future__ import annotations

import libcst as cst

from kit.port.edits import Part
from kit.port.gpu.analysis import AUTOCASTS, CLIPS, SCALERS, GpuProgram, named_device
from kit.port.names import Variable
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    has_star,
    is_name,
    joined,
    label,
    method,
    only_target,
    receiver,
    statements,
    walk,
)

_KEEP_THE_TYPE = ("detach", "cpu", "to", "sigmoid", "softmax", "squeeze", "view", "reshape", "flatten")


@rule("NVIDIA apex was removed, so the program computes in float32")
def rewrite_apex(program: GpuProgram) -> None:
    for call in program.calls("apex.amp.initialize"):
        model, optimizer = argument(call, 0, "models"), argument(call, 1, "optimizers")
        if model:
            program.edit.replace(call, *(("(", model, ", ", optimizer, ")") if optimizer else (model,)))
    for call in program.calls("apex.amp.master_params"):
        if optimizer := argument(call, 0, "optimizer"):
            program.edit.replace(
                call, "[p for group in ", optimizer, '.param_groups for p in group["params"]]'
            )
    for call in program.calls("apex.amp.scale_loss"):
        block, loss = program.statement(call), argument(call, 0, "loss")
        if not (isinstance(block, cst.With) and loss and len(block.items) == 1 and block.items[0].asname):
            continue
        first, *rest = statements(block.body)
        inner = getattr(first, "value", None)
        is_backward = isinstance(inner, cst.Call) and method(inner) == "backward" and not rest
        if inner and is_backward and dotted(receiver(inner)) == dotted(block.items[0].asname.name):
            program.edit.replace(
                block, *program.edit.operand(loss), ".backward(", *joined(inner.args)[1:], ")"
            )


@rule("autocast uses the Accelerator's precision: bf16 on a TPU or a recent GPU, fp16 on an older one")
def rewrite_autocast(program: GpuProgram) -> None:
    for call in program.calls(*AUTOCASTS):
        is_for_cuda = ".cuda." in program.callee(call)
        device = "cuda" if is_for_cuda else named_device(program, argument(call, 0, "device_type"))
        enabled = argument(call, 0 if is_for_cuda else 2, "enabled")
        if device == "cpu" or has_star(call):
            continue
        switches: list[Part] = [] if enabled is None or is_name(enabled, "True") else _operand(enabled)
        if is_name(enabled, "False") or label(argument(call, 1, "dtype")) in ("float32", "float"):
            switches = ["False"]
        elif device == "cuda":
            # CUDA's autocast does nothing on a CPU, where the Accelerator's might choose bf16.
            switches = [f"{program.acc}.accelerated", *([" and ", *switches] if switches else [])]
        keyword = "enabled=" if switches else ""
        program.edit.replace(call, f"{program.acc}.autocast({keyword}", *switches, ")")


def _operand(node: cst.BaseExpression) -> list[Part]:
    return (
        ["(", node, ")"] if isinstance(node, cst.BooleanOperation | cst.IfExp) and not node.lpar else [node]
    )


@rule("outputs of autocast become float32 before .numpy(), since NumPy has no bf16")
def rewrite_bf16_numpy(program: GpuProgram) -> None:
    seen: dict[Variable, bool] = {}
    for call in program.methods("numpy") if program.may_scale_loss else ():
        if isinstance(name := _source(program, receiver(call)), cst.Name):
            variable = program.variable(name)
            if variable not in seen:
                seen[variable] = any(_is_model_output(program, value) for value, _ in variable.bindings)
            if seen[variable]:
                program.edit.replace(call.func, receiver(call), ".float().numpy")


def _source(program: GpuProgram, node: Node | None) -> Node | None:
    while isinstance(node, cst.Call) and method(node) in _KEEP_THE_TYPE:
        node = argument(node, 0) if program.callee(node) else receiver(node)
    return node


def _is_model_output(program: GpuProgram, value: Node) -> bool:
    call = _source(program, value)
    if not isinstance(call, cst.Call) or not (program.is_model(call.func) or label(call.func) == "model"):
        return False
    blocks = [outer for outer in program.ancestors(value) if isinstance(outer, cst.With)]
    return any(program.is_acc(item.item, "autocast") for block in blocks for item in block.items)


@rule("GradScaler is replaced by the Accelerator, which scales the loss when it uses fp16")
def rewrite_scaler(program: GpuProgram) -> None:
    for call in program.methods("scale", "step", "unscale_", "update") if program.uses(*SCALERS) else ():
        if program.is_scaler(receiver(call)):
            _rewrite_scaler_call(program, call)
    for call in program.calls(*SCALERS):
        target = only_target(statement := program.parents[call])
        if isinstance(target, cst.Name) and _is_unused(program, target):
            program.edit.remove(statement)
        elif torch := program.module_name("torch"):
            # The program still passes the scaler around or saves it, so it is disabled instead of removed.
            program.edit.replace(call, f"{torch}.amp.GradScaler(enabled=False)")


def _is_unused(program: GpuProgram, name: cst.Name) -> bool:
    is_field = isinstance(program.parents.get(program.block(program.statement(name))), cst.ClassDef)
    return not is_field and not program.is_used(name.value, program.variable(name))


def _rewrite_scaler_call(program: GpuProgram, call: cst.Call) -> None:
    name, first = method(call), argument(call, 0, "optimizer")
    if name == "update" and not call.args and program.is_statement(call):
        program.edit.remove(program.parents[call])
    elif first is None or len(call.args) > 1:
        return
    elif name == "scale" and method(program.method_on(call)) == "backward":
        program.edit.replace(call, *program.edit.operand(first))
    elif name in ("step", "unscale_"):
        program.edit.replace(call, f"{program.acc}.{name.rstrip('_')}(", first, ")")


@rule("gradients are unscaled before they are clipped")
def rewrite_unscale(program: GpuProgram) -> None:
    for clip in program.calls(*CLIPS) if program.may_scale_loss and not program.edit.is_busy else ():
        statement = _whole_statement(program, clip)
        later = [getattr(node, "value", None) for node in program.siblings(statement, 1)]
        steps = [call for call in later if isinstance(call, cst.Call) and program.is_acc(call, "step")]
        optimizer = dotted(steps[0].args[0].value) if steps and steps[0].args else ""
        is_first = not any(_clips(program, earlier) for earlier in _since_backward(program, statement))
        if optimizer and is_first and not _is_unscaled(program, clip):
            program.edit.insert(statement, f"{program.acc}.unscale({optimizer})")


def _whole_statement(program: GpuProgram, clip: cst.Call) -> Node:
    """Return the clipping statement with any `if max_norm:` around it, unless that holds the step too."""
    statement = program.statement(clip)
    owner = program.parents.get(program.block(statement))
    is_guard = isinstance(owner, cst.If) and not isinstance(program.parents[owner], cst.If)
    return owner if owner and is_guard and not _has(program, owner, "step") else statement


def _has(program: GpuProgram, statement: Node, name: str) -> bool:
    return any(program.is_acc(node, name) for node in walk(statement))


def _clips(program: GpuProgram, statement: Node) -> bool:
    return any(program.callee(node) in CLIPS for node in walk(statement))


def _since_backward(program: GpuProgram, statement: Node) -> list[Node]:
    earlier = []
    for sibling in program.siblings(statement, -1):
        if _has(program, sibling, "backward"):
            break
        earlier.append(sibling)
    return earlier


def _is_unscaled(program: GpuProgram, clip: cst.Call) -> bool:
    places = {program.statement(clip), _whole_statement(program, clip)}
    earlier = [sibling for place in places for sibling in program.siblings(place, -1)]
    return any(_has(program, statement, "unscale") for statement in earlier)


def check(program: GpuProgram) -> None:
    acc = program.acc
    for clip in program.calls(*CLIPS) if program.may_scale_loss else ():
        if not _is_unscaled(program, clip):
            program.warn(
                clip,
                "scaled-clip",
                "With fp16 this clips the scaled gradients, but on a TPU it clips the true ones. "
                f"Clip once a step instead: `{acc}.step(optimizer, clip_norm=...)`.",
            )
    for call in program.methods("half"):
        program.warn(call, "fp16", f"TPUs have no fp16. Use `.bfloat16()` or `{acc}.autocast()`.")
