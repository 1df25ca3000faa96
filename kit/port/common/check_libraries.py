"""Report modules, functions, methods and arguments that today's libraries do not have."""

from __future__ import annotations

import libcst as cst

from kit.port.common.arguments import old_arguments, old_methods
from kit.port.common.augmentations import ALWAYS_APPLY, always_apply_arguments, label_fields, old_crops
from kit.port.common.hugging_face import old_paddings
from kit.port.common.imports import is_guarded, is_optional
from kit.port.libraries import advice, is_standard
from kit.port.program import Program
from kit.port.syntax import Node, argument, label, method, only_target, receiver
from kit.runtime.removed import OldArgument, OldMethod


def check(program: Program) -> None:
    # A family's own checks have run, and their advice is more specific.
    reported = program.lines_with("removed", "strategy")

    def report(node: Node, message: str) -> None:
        cell = program.cell(node)
        if (cell, cell.line_of(node)) not in reported:
            program.todo(node, "removed", message)

    for node, name in program.all_imports():
        if (problem := _problem(program, name)) and not is_optional(program, node):
            report(node, problem)
    patched = {name for name, nodes in program.references.items() if not all(map(program.is_read, nodes))}
    for name, nodes in program.references.items():
        # Each chain is reported once, at the first of its parts that is missing.
        above = name.rpartition(".")[0]
        problem = "" if name in patched or above in patched else _problem(program, name)
        for node in nodes if problem else ():
            is_first = isinstance(node, cst.Attribute) and not _problem(program, above)
            if (is_first or advice(name) != advice(above)) and not _has_fallback(program, node):
                report(node, _problem(program, _whole_chain(program, node)) or problem)
    for call, given, old in old_arguments(program):
        report(given, f"`{label(call.func)}` no longer takes `{label(given.keyword)}`. {_fix(old)}")
    for node, known in old_methods(program):
        report(node, f"{known.package} no longer has `{label(node)}`. {_fix(known)}")
    for _, given in old_paddings(program):
        report(given, 'transformers 5 ignores `pad_to_max_length`. Pass `padding="max_length"`.')
    for call in old_crops(program):
        report(call, f"`{label(call.func)}` now takes its output size as `size=(height, width)`.")
    for _, given in always_apply_arguments(program):
        report(given, ALWAYS_APPLY)
    fields = label_fields(program)
    for call in program.calls("torch.stack"):
        if isinstance(stacked := argument(call, 0), cst.Subscript) and label(stacked) in fields:
            report(call, "albumentations now returns labels as floats. Use `torch.tensor(...).long()`.")
    for call in program.methods("append") if program.imported("pandas") else ():
        if _appends_to_a_frame(program, call):
            report(call, "pandas no longer has `append`. Collect the parts in a list, and use `pd.concat`.")
    reported |= program.lines_with("removed")
    for name in program.references:
        keywords = None if is_standard(name) else program.installed.look_up(name).keywords
        if keywords is None:
            continue
        for given in (given for call in program.calls(name) for given in call.args):
            if given.keyword and given.keyword.value not in keywords:
                report(given, f"The installed `{name}` has no argument `{given.keyword.value}`.")


def _fix(old: OldArgument | OldMethod) -> str:
    return old.fix or (f"Use `{old.new}`." if old.new else "Remove it.")


def _problem(program: Program, name: str) -> str:
    if not name or name.startswith("."):
        return ""
    if (fix := advice(name)) and not program.installed.local_source(name):
        return f"`{name}` no longer exists. {fix}"
    # The standard library of the Python that runs the port may be newer than this one's.
    if not is_standard(name) and (missing := program.installed.look_up(name).missing):
        package = name.partition(".")[0]
        return (
            f"`{missing}` does not exist in the `{package}` on this machine. Check the spelling, or look up "
            "what has replaced it."
        )
    return ""


def _whole_chain(program: Program, node: Node) -> str:
    while outer := program.attribute_of(node):
        node = outer
    return program.qualified(node)


def _has_fallback(program: Program, node: Node) -> bool:
    imports = program.imports_behind(node)
    is_import_optional = any(is_optional(program, entry.node) for entry in imports[:3])
    return (is_import_optional and len(imports) > 1) or is_guarded(program, node, "AttributeError")


def _appends_to_a_frame(program: Program, call: cst.Call) -> bool:
    """A list's `append` takes no keyword and returns nothing, so nobody uses its result."""
    if program.callee(call) or method(call) in program.fields:
        return False
    is_used = bool(only_target(program.parents[call]) or program.attribute_of(call))
    made_by = {program.callee(value).partition(".")[0] for value in program.values_of(receiver(call))}
    return bool(argument(call, None, "ignore_index")) or (is_used and "torch" not in made_by)
