"""Raise an error if a label or a token id is out of range.

A TPU silently continues to train with such an index: https://github.com/pytorch/xla/issues/4552

Reading the indices would make every step wait for the device. So each embedding and each cross-entropy notes
a bad index in one number on the device, and the host reads that number now and then.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch

from kit.pytorch.nested import to_cpu
from kit.pytorch.tpu.patches import intercept

# A fault is one int64. From its highest bits, it holds the size, whether it is a loss, and the index.
_INDEX_RANGE = 2**32


def _is_in_torch_compile(indices: torch.Tensor) -> bool:
    """`torch.compile` runs a model on fake tensors, and then traces it once and discards what is pending."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return type(indices) is not torch.Tensor or "torch_xla._dynamo.dynamo_bridge" in modules


class IndexCheck:
    """It watches every lookup in the process from the moment it is created, so there must be only one."""

    dispatch_key = "BackendSelect"  # Every operation passes through it, even in inference mode.

    def __init__(self, device: torch.device) -> None:
        self.fault = torch.zeros(1, dtype=torch.int64).to(device)
        # Whether any lookup has been traced, and whether one may have run since the fault was last read.
        self._is_in_use = self.has_news = False
        for name, note in (
            ("embedding", self._of_embedding),
            ("nll_loss_forward", self._of_loss),
            ("nll_loss2d_forward", self._of_loss),
        ):
            intercept(f"{name}.default", functools.partial(_noted, note), self.dispatch_key)

    def take(self) -> int:
        """Read and clear the fault. It is 0 if all indices were in range."""
        fault = int(to_cpu(self.fault)) if self._is_in_use and self.has_news else 0
        self.has_news = False
        if fault:
            self.fault.zero_()
        return fault

    def _of_embedding(self, weight: torch.Tensor, indices: torch.Tensor, *_: Any) -> None:
        self._note(indices, len(weight))

    def _of_loss(self, scores: torch.Tensor, labels: torch.Tensor, _: Any, __: int, ignored: int) -> None:
        self._note(labels, scores.shape[1 if scores.ndim > 1 else 0], ignored)

    def _note(self, indices: torch.Tensor, size: int, ignored: int | None = None) -> None:
        """Trace the check of an embedding's indices, or with `ignored`, of a loss's labels."""
        if (
            indices.device.type != self.fault.device.type
            or not indices.numel()
            or _is_in_torch_compile(indices)
        ):
            return
        is_bad = (indices < 0) | (indices >= size)
        if ignored is not None:
            is_bad &= indices != ignored
        kind = 2 * size + (0 if ignored is None else 1)
        faults = (indices.long() + (kind * _INDEX_RANGE + _INDEX_RANGE // 2)) * is_bad
        self._store(torch.maximum(self.fault, faults.max()))
        self._is_in_use = self.has_news = True

    def _store(self, fault: torch.Tensor) -> None:
        self.fault.copy_(fault)

    def require_in_range(self) -> None:
        if not (fault := self.take()):
            return
        kind, shifted = divmod(fault, _INDEX_RANGE)
        (size, is_loss), found = divmod(kind, 2), shifted - _INDEX_RANGE // 2
        if is_loss:
            raise IndexError(
                f"A label is {found}, but the model scores {size} classes, numbered 0 to {size - 1}. Number "
                "the classes from 0, give the model one output for each class, and use the loss's "
                "`ignore_index`, which is -100 by default, for labels that it should ignore."
            )
        raise IndexError(
            f"An embedding with entries 0 to {size - 1} received the index {found}. Make the embedding as "
            "large as the vocabulary, and truncate sequences to the model's maximum length."
        )


def _noted(note: Callable[..., None], args: tuple[Any, ...], options: Any) -> tuple[Any, ...]:
    note(*args)
    return args
