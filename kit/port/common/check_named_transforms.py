"""Report old albumentations transforms that a configuration names in a string, which no rule rewrites."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.common.augmentations import ALWAYS_APPLY
from kit.port.libraries import advice
from kit.port.program import Program, Remark
from kit.port.syntax import argument, is_name

_NAME = re.compile(r"\b([A-Z]\w+|always_apply\b)")
# As in YAML's `[RandomResizedCrop, {height: 224, width: 224}]`.
_OLD_CROP = re.compile(r"""Random(Resized|Sized)Crop\W{1,80}(params\W{1,80})?(height|width)\b""")


def check(program: Program) -> None:
    if not _looks_transforms_up_by_name(program):
        return
    for node in program.every(cst.SimpleString):
        cell = program.cell(node)
        start, end = cell.span(node)
        line, counted = cell.line_of(node), start
        for name in _NAME.finditer(cell.text, start, end):
            if message := _problem(name):
                line, counted = line + cell.text.count("\n", counted, name.start()), name.start()
                program.remarks.append(Remark(cell, line, "todo", "removed", message))


def _looks_transforms_up_by_name(program: Program) -> bool:
    return any(
        is_name(call.func, "getattr")
        and (module := argument(call, 0))
        and program.qualified(module) == "albumentations"
        for call in program.every(cst.Call)
    )


def _problem(name: re.Match[str]) -> str:
    if name[0] == "always_apply":
        return ALWAYS_APPLY
    if fix := advice(f"albumentations.{name[0]}"):
        return f"`albumentations.{name[0]}` no longer exists. {fix}"
    if _OLD_CROP.match(name.string, name.start()):
        return f"`{name[0]}` now takes its output size as `size`, a pair of the height and the width."
    return ""
