"""Code that chooses the device, or asks which one it is."""

from __future__ import annotations

import libcst as cst

from kit.port.gpu.analysis import DEVICE_NAME, GpuProgram, named_device
from kit.port.gpu.flags import guards_only_cuda_calls
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    find,
    is_name,
    is_under,
    label,
    leaves,
    method,
    name_matches,
    only_target,
    receiver,
    string,
)

# These libraries have their own `device` setting, which does not accept a TPU.
_OTHER_GPU_LIBRARIES = ("xgboost", "lightgbm", "catboost", "cuml")


@rule("the Accelerator chooses the device; set KIT_DEVICE to override it")
def rewrite_device_choice(program: GpuProgram) -> None:
    for spelling in program.gpu_expressions:
        if _takes_device(program, spelling) or _is_device_setting(program, spelling):
            for part in _gpu_parts(program, spelling):
                program.edit.replace(part, _new_spelling(program, part))
            if not program.is_up_to_callers(spelling):
                _replace_alternatives(program, spelling)
    for call in program.calls("torch.device"):
        if len(call.args) == 1 and dotted(call.args[0].value) == f"{program.acc}.device":
            program.edit.replace(call, f"{program.acc}.device")


def _gpu_parts(program: GpuProgram, spelling: Node) -> list[Node]:
    """The whole spelling, or only its GPU side if callers choose between the sides."""
    choice = next((each for each in find(spelling, cst.IfExp) if program.is_callers_test(each.test)), None)
    sides = (choice.body, choice.orelse) if choice else (spelling,)
    return [side for side in sides if named_device(program, side) == "cuda"]


def _takes_device(program: GpuProgram, node: Node) -> bool:
    """Whether the node is the device argument of something that takes any torch device."""
    call = program.passed_to(node)
    if call is None:
        return False
    name = program.callee(call)
    if name in ("torch.device", "torch.set_default_device") or method(call) == "to":
        return node is argument(call, 0, "device")
    if program.kinds.definition(call.func):
        return True
    is_torch = is_under(name, "torch") and "autocast" not in name and name != "torch.Generator"
    return (is_torch or method(call).startswith("new_")) and node is argument(
        call, None, "device", "map_location"
    )


def _is_device_setting(program: GpuProgram, node: Node) -> bool:
    parent = program.parents[node]
    if isinstance(parent, cst.Comparison | cst.ComparisonTarget):
        return False
    if program.callee(node).endswith("current_accelerator"):
        # That device has no index, so programs go on to build f"{accelerator}:0" from it.
        return name_matches(only_target(parent), DEVICE_NAME) or isinstance(parent, cst.Return)
    if _is_object(program, node):
        return True
    if isinstance(parent, cst.Assign | cst.AnnAssign):
        target = only_target(parent)
        reads = program.variable(target).reads if isinstance(target, cst.Name) else []
        return name_matches(target, DEVICE_NAME) or any(_takes_device(program, read) for read in reads[:50])
    if isinstance(parent, cst.Param):
        return name_matches(parent.name, DEVICE_NAME)
    if isinstance(parent, cst.Return):
        function = program.enclosing(node, cst.FunctionDef)
        return isinstance(node, cst.IfExp) or (function is not None and name_matches(function.name, "device"))
    if program.imported(*_OTHER_GPU_LIBRARIES):
        return False
    if isinstance(parent, cst.DictElement):
        return node is parent.value and (string(parent.key) or "").lower() == "device"
    if call := program.passed_to(node):
        if method(call) == "add_argument" and node is argument(call, None, "default"):
            return any("device" in (string(given.value) or "") for given in call.args[:2])
        is_record = label(call.func) in ("dict", "Namespace", "SimpleNamespace", "EasyDict", "edict")
        return is_record and name_matches(getattr(parent, "keyword", None), DEVICE_NAME)
    return False


def _is_object(program: GpuProgram, node: Node) -> bool:
    if isinstance(node, cst.IfExp):
        return _is_object(program, node.body)
    return bool(program.callee(node))


def _new_spelling(program: GpuProgram, node: Node) -> str:
    # A string stays a string: programs print it, save it as JSON and pass it to autocast.
    call = program.passed_to(node)
    is_used_up = call and _takes_device(program, node) and not program.kinds.definition(call.func)
    return f"{program.acc}.device" + ("" if is_used_up or _is_object(program, node) else ".type")


def _chosen(program: GpuProgram, statement: Node, target: Node | None) -> Node | None:
    """Return the device that this statement assigns to `target`, or that it returns if `target` is None."""
    value = getattr(statement, "value", None)
    is_same = (
        target.deep_equals(only_target(statement) or statement) if target else type(statement) is cst.Return
    )
    return value if is_same and named_device(program, value) else None


def _replace_alternatives(program: GpuProgram, spelling: Node) -> None:
    """Replace all branches of the choice, so that no flag can select the CPU by accident."""
    statement = choice = program.parents[spelling]
    if not isinstance(statement, cst.Assign | cst.AnnAssign | cst.Return):
        return
    target = only_target(statement)
    for outer in program.ancestors(statement):
        if isinstance(outer, cst.If | cst.Try):
            if is_name(getattr(getattr(outer, "test", None), "left", None), "__name__"):
                break
            choice = outer
        elif isinstance(outer, cst.BaseCompoundStatement):
            break
    if choice is statement:
        return
    arms = [_chosen(program, leaf, target) for leaf in leaves(choice)]
    if target and all(arms) and _is_exhaustive(choice):
        program.edit.replace(choice, target, " = ", _new_spelling(program, spelling))
    default = next(program.siblings(choice, -1 if target else 1), choice)
    for arm in filter(None, [*arms, _chosen(program, default, target)]):
        program.edit.replace(arm, _new_spelling(program, arm))


def _is_exhaustive(choice: Node) -> bool:
    return isinstance(choice, cst.If) and all(node.orelse for node in find(choice, cst.If))


@rule("the Accelerator's device replaces one from the command line or a configuration file")
def rewrite_device_settings(program: GpuProgram) -> None:
    for node in program.every_of(cst.Attribute, cst.Subscript, cst.Name):
        if not (
            label(node).lower() == "device" and program.is_read(node) and program.is_configured_device(node)
        ):
            continue
        if _takes_device(program, node) or name_matches(only_target(program.parents[node]), DEVICE_NAME):
            program.edit.replace(node, f"{program.acc}.device")
    for call in program.calls("torch.device"):
        # torch.device(args.device if torch.cuda.is_available() else "cpu")
        choice = call.args[0].value if call.args else None
        if isinstance(choice, cst.IfExp) and program.is_configured_device(choice.body):
            program.edit.replace(call, f"{program.acc}.device")


@rule('tests for "cuda" are true on any accelerator')
def rewrite_device_tests(program: GpuProgram) -> None:
    for test in program.every(cst.Comparison):
        operator, sides = test.comparisons[0].operator, (test.left, test.comparisons[0].comparator)
        for device, name in (sides, sides[::-1]):
            if len(test.comparisons) == 1 and named_device(program, name) == "cuda":
                _replace_test(
                    program, test, device, isinstance(operator, cst.NotEqual | cst.NotIn | cst.IsNot)
                )
    for call in program.methods("startswith"):
        if named_device(program, argument(call, 0)) == "cuda":
            _replace_test(program, call, receiver(call), is_negated=False)
    for attribute in program.every(cst.Attribute):
        if attribute.attr.value == "is_cuda" and _is_tensor_test(program, attribute):
            program.edit.replace_test(attribute, attribute.value, '.device.type != "cpu"')


def _is_tensor_test(program: GpuProgram, node: cst.Attribute) -> bool:
    return "is_cuda" not in program.fields and not guards_only_cuda_calls(program, node)


def _replace_test(program: GpuProgram, test: Node, device: Node, is_negated: bool) -> None:
    is_ours = dotted(device) == f"{program.acc}.device.type"
    is_for_pinning = is_name(getattr(program.parents[test], "keyword", None), "pin_memory", "fused")
    if is_ours or is_for_pinning or guards_only_cuda_calls(program, test):
        return
    ending = f'.type {"==" if is_negated else "!="} "cpu"'
    if program.is_device(device) or program.is_configured_device(device):
        program.edit.replace_test(test, f"{program.acc}.device{ending}")
    elif isinstance(device, cst.Attribute) and label(device) == "type" and label(device.value) == "device":
        program.edit.replace_test(test, device.value, ending)
