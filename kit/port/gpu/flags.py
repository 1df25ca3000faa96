"""Flags such as `--cuda` and `use_gpu`, and calls of `is_available`."""

from __future__ import annotations

from collections.abc import Iterable

import libcst as cst

from kit.port.gpu.analysis import AVAILABLE, CUDA_TENSOR, FLAG_NAME, WANTS_CPU, GpuProgram
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    dotted,
    find,
    integer,
    is_name,
    is_print,
    label,
    leaves,
    name_matches,
    only_target,
    statements,
    string,
    walk,
)

# The value that a condition has on an accelerator, and its value on the CPU.
Truth = tuple[bool, bool]


@rule("flags such as --cuda are replaced by a test of the Accelerator's device")
def rewrite_flags(program: GpuProgram) -> None:
    questions = dict.fromkeys(program.calls(*AVAILABLE))
    flags = _flags(program, questions)
    named = program.every_of(cst.Name, cst.Attribute, cst.Subscript)
    mentions = [
        node for node in named if label(node) in flags and not program.qualified(node).startswith("torch")
    ]
    for node in mentions:
        statement = program.parents[node]
        statement = program.parents[statement] if isinstance(statement, cst.AssignTarget) else statement
        value = getattr(statement, "value", None)
        is_assigned = node is only_target(statement)
        if is_assigned and value and is_name(value, "True", "False"):
            _replace(program, value, _truth(program, node, flags))
    reads = [node for node in mentions if program.is_read(node) and not _is_settled(program, node, flags)]
    tested: list[Node] = [*questions, *reads]
    for node in tested:
        test = _widest(program, node, flags)
        is_tested = isinstance(program.parents[test], cst.If | cst.IfExp | cst.Assert | cst.BooleanOperation)
        is_shown = is_print(program.statement(node)) or program.is_statement(test)
        is_kept = node in questions and not is_shown
        if _is_number(program, node) and not _guards_a_move(program, test):
            continue
        if (is_tested or is_kept) and not (node in questions and guards_only_cuda_calls(program, test)):
            _replace(program, test, _truth(program, test, flags))


def _flags(program: GpuProgram, questions: Iterable[cst.Call]) -> set[str]:
    """Find the variables that are named like a GPU flag and are tested before GPU-only code."""
    types = [node for node, name in program.uses_under("torch.cuda") if CUDA_TENSOR.match(name)]
    guarded = (*program.moves, *program.gpu_expressions, *types, *program.acc_calls("prepare"))
    tests = {test for node in guarded for test, _ in program.conditions(node)}
    tests |= {node.test for node in program.gpu_expressions if isinstance(node, cst.IfExp)}
    tests |= {outer for node in questions if isinstance(outer := program.parents[node], cst.BooleanOperation)}
    names = (node for test in tests for node in walk(test) if not program.qualified(node).startswith("torch"))
    return {label(node) for node in names if _is_flag(program, node)}


def _is_flag(program: GpuProgram, node: Node) -> bool:
    if isinstance(node, cst.Attribute) and label(node) == "is_cuda" and "is_cuda" not in program.fields:
        return False  # a tensor's own attribute
    return name_matches(node, FLAG_NAME) and program.is_read(node) and not program.call_of(node)


def _is_settled(program: GpuProgram, flag: Node, flags: set[str]) -> bool:
    """Whether the flag is assigned by a statement that is itself rewritten."""
    variable = program.variable_or_field(flag)
    if variable is None or not variable.bindings:
        return False
    return all(
        is_name(value, "True", "False") or (not label(value) and _truth(program, value, flags) is not None)
        for value in variable.values(20)
    )


def _is_number(program: GpuProgram, flag: Node) -> bool:
    """Whether the guarded code uses the GPU's index, as after `if args.gpu is not None`."""
    test = program.parents[flag]
    return isinstance(test, cst.Comparison) and not is_name(test.comparisons[0].comparator, "True", "False")


def _guards_a_move(program: GpuProgram, test: Node) -> bool:
    calls = find(program.statement(test), cst.Call)
    return any(program.is_move(call) or CUDA_TENSOR.match(program.callee(call)) for call in calls)


def _widest(program: GpuProgram, node: Node, flags: set[str]) -> Node:
    while _truth(program, program.parents[node], flags):
        node = program.parents[node]
    return node


def _truth(program: GpuProgram, node: Node, flags: set[str]) -> Truth | None:
    if program.callee(node) in AVAILABLE:
        return True, False
    if label(node) in flags and not program.is_callers_test(node):
        return (False, True) if name_matches(node, WANTS_CPU) else (True, False)
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
        inner = _truth(program, node.expression, flags)
        return inner and (not inner[0], not inner[1])
    if isinstance(node, cst.IfExp) and is_name(node.body, "True") and is_name(node.orelse, "False"):
        return _truth(program, node.test, flags)
    if isinstance(node, cst.BooleanOperation):
        left, right = _truth(program, node.left, flags), _truth(program, node.right, flags)
        combine = all if isinstance(node.operator, cst.And) else any
        return left and right and (combine([left[0], right[0]]), combine([left[1], right[1]]))
    if isinstance(node, cst.Comparison) and len(node.comparisons) == 1:
        operator, right_side = node.comparisons[0].operator, node.comparisons[0].comparator
        if dotted(node.left) == f"{program.acc}.device.type" and string(right_side) == "cpu":
            return (False, True) if isinstance(operator, cst.Equal) else (True, False)
        inner = _truth(program, node.left, flags)
        if _means_yes(operator, right_side):
            return inner
        if _means_no(operator, right_side):
            return inner and (not inner[0], not inner[1])
    return None


def _means_yes(operator: cst.BaseCompOp, other: Node) -> bool:
    """As in `gpu == True`, `gpu >= 0` and `gpu is not None`."""
    return (
        (isinstance(operator, cst.Equal | cst.Is) and is_name(other, "True"))
        or (isinstance(operator, cst.GreaterThan | cst.GreaterThanEqual) and integer(other) == 0)
        or (isinstance(operator, cst.IsNot) and is_name(other, "None"))
    )


def _means_no(operator: cst.BaseCompOp, other: Node) -> bool:
    return isinstance(operator, cst.Equal | cst.Is) and is_name(other, "False", "None")


def _replace(program: GpuProgram, test: Node, truth: Truth | None) -> None:
    owner = program.parents[test]
    if truth in ((True, False), (False, True)):
        program.edit.replace_test(test, f'{program.acc}.device.type {"!=" if truth[0] else "=="} "cpu"')
    elif truth == (False, False) and isinstance(owner, cst.If) and not owner.orelse:
        program.edit.remove(owner)  # "You have a GPU, so run with --cuda"
    elif truth:
        program.edit.replace(test, str(truth[0]))


def guards_only_cuda_calls(program: GpuProgram, test: Node) -> bool:
    """Whether the condition guards only CUDA calls, in which case it must keep testing for CUDA."""
    owner = program.parents[test]
    if isinstance(owner, cst.BooleanOperation):
        return program.mentions_cuda_api(owner)
    if isinstance(owner, cst.IfExp):
        return program.mentions_cuda_api(owner.body)
    if not isinstance(owner, cst.If):
        return False
    body = [leaf for statement in statements(owner.body) for leaf in leaves(statement)]
    has_move = any(map(program.is_move, find(owner.body, cst.Call)))
    is_cuda = [program.mentions_cuda_api(leaf) for leaf in body]
    return (
        not has_move
        and any(is_cuda)
        and all(c or is_print(leaf) for c, leaf in zip(is_cuda, body, strict=True))
    )
