"""The many ways to write a device, an autocast or a loss scaler."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.names import Names
from kit.port.syntax import Node, argument, method, receiver, string

AUTOCASTS = (
    "torch.autocast",
    "torch.amp.autocast",
    "torch.amp.autocast_mode.autocast",
    "torch.cuda.amp.autocast",
    "torch.cuda.amp.autocast_mode.autocast",
)
SCALERS = (
    "torch.GradScaler",
    "torch.amp.GradScaler",
    "torch.amp.grad_scaler.GradScaler",
    "torch.cuda.amp.GradScaler",
    "torch.cuda.amp.grad_scaler.GradScaler",
)
AVAILABLE = ("torch.cuda.is_available", "torch.accelerator.is_available")
DATA_PARALLEL = (
    "torch.nn.DataParallel",
    "torch.nn.parallel.DataParallel",
    "torch.nn.parallel.data_parallel.DataParallel",
)
LOADERS = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
CLIPS = tuple(
    f"torch.nn.utils.{module}clip_grad_{name}"
    for module in ("", "clip_grad.")
    for name in ("norm", "norm_", "value_")
)
CUDA_TENSOR = re.compile(r"torch\.cuda\.(\w+Tensor)")
DEVICE_NAME = r"(^|_)(device|dev)(_?(type|name|str|\d))?$"


def named_device(names: Names, node: Node | None) -> str | None:
    """ "cuda", "mps" or "cpu" for an expression that spells a device out. A choice counts as its GPU."""
    if isinstance(node, cst.IfExp):
        sides = {named_device(names, node.body), named_device(names, node.orelse)}
        return None if None in sides else next(kind for kind in ("cuda", "mps", "cpu") if kind in sides)
    if isinstance(node, cst.Call) and names.called(node) == "torch.device":
        return named_device(names, argument(node, 0, "type", "device"))
    if isinstance(node, cst.Attribute) and node.attr.value == "type":
        return named_device(names, node.value)
    if names.called(node) == "torch.accelerator.current_accelerator":
        return "cuda"
    if match := re.fullmatch(r"(cuda|mps|cpu)(:\d+)?", string(node) or ""):
        return match[1]
    return "cuda" if re.fullmatch(r"cuda:(%[ds]|\{\w*\})?", _template(node)) else None


def _template(node: Node | None) -> str:
    """The text that a device's number is added to."""
    if isinstance(node, cst.FormattedString) and len(node.parts) == 2:
        return getattr(node.parts[0], "value", "")
    if isinstance(node, cst.BinaryOperation):
        return string(node.left) or ""
    if isinstance(node, cst.Call) and method(node) == "format":
        return string(receiver(node)) or ""
    return ""


def gpu_spellings(names: Names) -> list[Node]:
    """The widest expressions that name a GPU."""
    texts = names.every_of(cst.SimpleString, cst.FormattedStringText)
    seeds = [
        *(text for text in texts if "cuda" in text.value),
        *names.calls("torch.accelerator.current_accelerator"),
    ]
    found = []
    for seed in seeds:
        around = [seed, *names.ancestors(seed)]
        spelled = [node for node in around if named_device(names, node) == "cuda"]
        if spelled and names.is_inside(seed, spelled[-1]) and _is_part_of_name(names, seed, spelled[0]):
            found.append(spelled[-1])
    return list(dict.fromkeys(found))


def _is_part_of_name(names: Names, seed: Node, spelling: Node) -> bool:
    return not (isinstance(spelling, cst.IfExp) and names.is_inside(seed, spelling.test))
