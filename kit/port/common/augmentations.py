"""Image transforms of albumentations and torchvision that have changed."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from kit.port.edits import Part
from kit.port.libraries import advice
from kit.port.program import Program, rule
from kit.port.syntax import Node, argument, elements, find_argument, is_name, joined, label, string, walk

ALWAYS_APPLY = "albumentations no longer takes `always_apply`. If it was true, set `p` to 1 instead."

# The position of `height`, which `width` followed.
_CROPS = {"albumentations.RandomResizedCrop": 0, "albumentations.RandomSizedCrop": 1}
# Cutout's arguments in order, each with CoarseDropout's name for it. All three had the default 8.
_HOLES = {"num_holes": "num_holes_range", "max_h_size": "hole_height_range", "max_w_size": "hole_width_range"}
_NAME = re.compile(r"\b([A-Z]\w+|always_apply\b)")
# As in YAML's `[RandomResizedCrop, {height: 224, width: 224}]`.
_OLD_CROP = re.compile(r"""Random(Resized|Sized)Crop\W{1,80}(params\W{1,80})?(height|width)\b""")
_TRANSFORMS = "torchvision.transforms."
_GREY = [f"torchvision.datasets.{kind}MNIST" for kind in ("", "Fashion", "K", "E", "Q")]
_MAY_ADD_CHANNELS = (f"{_TRANSFORMS}Grayscale", f"{_TRANSFORMS}Lambda")


@rule("transforms of albumentations 1 become their equivalents in albumentations 2")
def rewrite_augmentations(program: Program) -> None:
    for call in old_crops(program):
        _join_size(program, call, _CROPS[program.callee(call)])
    for call in program.calls("albumentations.Cutout"):
        _replace_cutout(program, call)
    for call in program.calls("albumentations.Flip"):
        _replace_flip(program, call)
    for call, given in always_apply_arguments(program) if not program.edit.is_busy else ():
        _replace_always_apply(program, call, given)
    for labels in _tensor_labels(program):
        program.edit.replace(labels, labels.value, ".tolist()")


def old_crops(program: Program) -> list[cst.Call]:
    """Calls that give the height and the width apart, as in `RandomResizedCrop(224, 224)`."""
    return [
        call
        for name, position in _CROPS.items()
        for call in program.calls(name)
        if (width := argument(call, position + 1, "width")) and not isinstance(width, cst.Tuple | cst.List)
        if not isinstance(argument(call, position), cst.Tuple | cst.List)
    ]


def _join_size(program: Program, call: cst.Call, position: int) -> None:
    height, width = find_argument(call, position, "height"), find_argument(call, position + 1, "width")
    if height and width:
        size: list[Part] = ["size=(" if height.keyword else "(", height.value, ", ", width.value, ")"]
        arguments = [size if given is height else [given] for given in call.args if given is not width]
        parts = [part for given in arguments for part in (", ", *given)]
        program.edit.replace(call, call.func, "(", *parts[1:], ")")


def _replace_cutout(program: Program, call: cst.Call) -> None:
    sizes = [argument(call, position, old) for position, old in enumerate(_HOLES)]
    fill, chance = argument(call, 3, "fill_value"), find_argument(call, None, "p")
    never_forced = is_name(argument(call, None, "always_apply"), "False")
    is_understood = len(list(filter(None, [*sizes, fill, chance, never_forced]))) == len(call.args)
    if is_understood and (name := program.name_for("albumentations", call)):
        parts: list[Part] = []
        for new, size in zip(_HOLES.values(), sizes, strict=True):
            parts += [", ", f"{new}=(", size or "8", ", ", size or "8", ")"]
        parts += [", fill=", fill] if fill else []
        program.edit.replace(
            call, f"{name}.CoarseDropout(", *parts[1:], *joined([chance] if chance else []), ")"
        )


def _replace_flip(program: Program, call: cst.Call) -> None:
    """Flip chose a horizontal flip, a vertical flip or both. Its first argument was `always_apply`."""
    chance, always = argument(call, None, "p"), argument(call, 0)
    is_forced = isinstance(always, cst.Float) and always.evaluated_value > 0  # the common slip `Flip(0.5)`
    is_understood = len(call.args) == len(list(filter(None, [chance, is_forced])))
    if is_understood and (name := program.name_for("albumentations", call)):
        flips = f"{name}.HorizontalFlip(p=1), {name}.VerticalFlip(p=1)"
        choice = f"{name}.OneOf([{flips}, {name}.Sequential([{flips}], p=1)], p="
        program.edit.replace(call, choice, "1" if is_forced else chance or "0.5", ")")


def always_apply_arguments(program: Program) -> list[tuple[cst.Call, cst.Arg]]:
    """Transforms that are given `always_apply`. Most now ignore it, and `ToTensorV2` raises an error."""
    return [
        (call, given)
        for call in (program.every(cst.Call) if program.imported("albumentations") else ())
        if (given := find_argument(call, None, "always_apply"))
        and program.callee(call).startswith("albumentations.")
    ]


def _replace_always_apply(program: Program, call: cst.Call, given: cst.Arg) -> None:
    chance = find_argument(call, None, "p")
    if is_name(given.value, "False"):
        program.edit.drop(given, call.args)
    elif is_name(given.value, "True") and chance:
        program.edit.drop(chance, call.args)  # The next round of edits then reaches the branch below.
    elif is_name(given.value, "True"):
        program.edit.replace(given, "p=1")


def label_fields(program: Program) -> set[str]:
    """The names under which the program gives albumentations the labels of its boxes or keypoints."""
    if not program.imported("albumentations"):
        return set()
    lists = (named.get("label_fields") for named in _named_values(program))
    return {name for names in lists if names for node in walk(names) if (name := string(node))}


def _tensor_labels(program: Program) -> list[cst.Name]:
    """`LabelEncoder.fit` tests the labels' truth, which fails for a tensor.

    See https://github.com/albumentations-team/albumentations/blob/2.0.8/albumentations/core/label_manager.py
    """
    fields = label_fields(program)
    return [
        labels
        for named in (_named_values(program) if fields else ())
        if named.keys() & {"bboxes", "keypoints"}
        for name, labels in named.items()
        if name in fields and isinstance(labels, cst.Name) and (values := program.values_of(labels))
        if all(program.callee(value).startswith("torch.") for value in values)
    ]


def _named_values(program: Program) -> list[dict[str, cst.BaseExpression]]:
    """The keyword arguments of each call, and the entries of each dict."""
    calls = [{label(given.keyword): given.value for given in call.args} for call in program.every(cst.Call)]
    dicts = [
        {
            string(entry.key) or "": entry.value
            for entry in node.elements
            if isinstance(entry, cst.DictElement)
        }
        for node in program.every(cst.Dict)
    ]
    return calls + dicts


def check_named_transforms(program: Program) -> None:
    """Report old albumentations transforms that a configuration names in a string, which no rule rewrites."""
    if not _looks_transforms_up_by_name(program):
        return
    for node in program.every(cst.SimpleString):
        cell = program.cell(node)
        start, end = cell.span(node)
        line, counted = cell.line_of(node), start
        for name in _NAME.finditer(cell.text, start, end):
            if message := _problem(name):
                line, counted = line + cell.text.count("\n", counted, name.start()), name.start()
                program.report_line(cell, line, "todo", "removed", message)


def _looks_transforms_up_by_name(program: Program) -> bool:
    return any(
        is_name(call.func, "getattr") and program.qualified(argument(call, 0)) == "albumentations"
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


@rule("Normalize gets one value for MNIST's one channel, since three no longer work")
def rewrite_grey_images(program: Program) -> None:
    """Handle `Normalize` with three values on MNIST, which early versions of torchvision accepted.

    It now broadcasts the values against the image. See `normalize` in
    https://github.com/pytorch/vision/blob/v0.24.0/torchvision/transforms/_functional_tensor.py
    """
    for values in _triples(program):
        # Equal values are safe to merge, even if a colour dataset uses the same transform.
        if len({program.text(element.value) for element in values.elements}) == 1:
            first = values.elements[0].value
            # A tuple's brackets lie outside its node, and a list's lie inside.
            parts = (first, ",") if isinstance(values, cst.Tuple) else ("[", first, "]")
            program.edit.replace(values, *parts)


def check_grey_images(program: Program) -> None:
    for call in dict.fromkeys(program.passed_to(values) for values in _triples(program)):
        if call:
            program.todo(call, "channels", "These images have one channel, so give `Normalize` one value.")


def _triples(program: Program) -> Iterator[cst.Tuple | cst.List]:
    given = (argument(call, None, "transform") for call in program.calls(*_GREY))
    for transform in dict.fromkeys(value for node in given if node for value in program.values_of(node)):
        steps = _steps(program, transform)
        names = [program.callee(step) for step in steps]
        if all(name.startswith(_TRANSFORMS) and name not in _MAY_ADD_CHANNELS for name in names):
            for step in (step for step in steps if program.callee(step) == f"{_TRANSFORMS}Normalize"):
                lists = (node for node in walk(step) if isinstance(node, cst.Tuple | cst.List))
                yield from (node for node in lists if len(node.elements) == 3)


def _steps(program: Program, transform: Node) -> list[cst.BaseExpression]:
    if not isinstance(transform, cst.Call) or program.callee(transform) != f"{_TRANSFORMS}Compose":
        return []
    return elements(argument(transform, 0, "transforms"))
