"""Raise an error if a label or a token id is out of range.

XLA silently continues to train with such an index: https://github.com/pytorch/xla/issues/4552

Reading the indices back from the device would slow down every step. So the smallest and largest values of
each batch, while it is still on the host, are compared with the known numbers of classes and embedding sizes.
A step is examined only if that comparison gives a result that has not been seen before.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from kit.pytorch import private
from kit.pytorch.backend import Backend
from kit.pytorch.batching.convert import is_image
from kit.pytorch.losses import Lookup, lookups_in
from kit.pytorch.nested import tensors_in


class IndexCheck:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # One step may use batches from several sources.
        self._batches: deque[tuple[Any, Any]] = deque(maxlen=4)
        self._backward_passes = 0
        self.forget()

    def forget(self) -> None:
        self._limits: set[tuple[int, int | None]] = set()
        # The limits of indices that the loop computes, instead of taking them directly from the batch.
        self._derived: set[tuple[int, int | None]] = set()
        self._passed: set[Any] = set()

    def got_batch(self, on_host: Any, on_device: Any) -> None:
        if self._backward_passes:
            self._batches.clear()
            self._backward_passes = 0
        self._batches.append((on_host, on_device))

    def _candidates(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        # The labels may be floats that the loop converts to integers later.
        return [
            (host, placed)
            for batches in self._batches
            for host, placed in zip(*map(tensors_in, batches), strict=True)
            if host.is_cpu and host.ndim and host.numel() and _may_be_indices(host)
        ]

    def _next_pass(self) -> int:
        return min(self._backward_passes + 1, 4)

    def count_pass(self) -> None:
        self._backward_passes = self._next_pass()

    def needs_check(self) -> bool:
        """Return whether the next backward pass must be examined."""
        return self._summary(self._next_pass(), self._candidates()) not in self._passed

    def check(self, loss: torch.Tensor) -> None:
        needs_check = self.needs_check()
        self.count_pass()
        if not needs_check:
            return
        candidates = self._candidates()
        on_host = {id(placed): host for host, placed in candidates if not placed._version}
        was_read = set()
        for lookup in lookups_in(loss):
            limit = (lookup.size, lookup.ignored)
            self._limits.add(limit)
            # A view such as `labels.view(-1)` has the same values as `labels`. Check the host's copy of
            # `labels`, because reading the view from the device would compile a program.
            base = private.base_of(lookup.indices)
            source = base if base is not None and base.numel() == lookup.indices.numel() else lookup.indices
            if id(source) in on_host:
                _require_in_range(on_host[id(source)], lookup)
            # Read only one lookup for each embedding size, because a recurrent loop makes hundreds.
            elif lookup.is_loss or limit not in was_read:
                was_read.add(limit)
                self._derived.add(limit)
                _require_in_range(self._backend.replicate(lookup.indices.clone()).cpu(), lookup)
        self._passed.add(self._summary(self._backward_passes, candidates))

    def _summary(self, backward_pass: int, candidates: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Summarise whether the batch's values fall below or above each known range.

        If the loop computes the indices, it may add or subtract 1, so those shifted ranges are included.
        """
        summary: list[Any] = [backward_pass]
        for host, _ in candidates if self._limits else ():
            values = host.detach().numpy()
            ends = values.min().item(), values.max().item()
            for size, ignored in self._limits:
                kept = values[values != ignored] if ignored in ends else None
                low, high = (kept.min().item(), kept.max().item()) if kept is not None and kept.size else ends
                summary.append((low < 0, high >= size))
                if (size, ignored) in self._derived:
                    summary += [low < 1, high >= size - 1, high > size]
        return tuple(summary)


def _may_be_indices(tensor: torch.Tensor) -> bool:
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor.numel() == len(tensor)
    integers = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    return tensor.dtype in integers and not is_image(tensor)


def _require_in_range(indices: torch.Tensor, lookup: Lookup) -> None:
    indices = indices.long()
    outside = indices[(indices < 0) | (indices >= lookup.size)]
    outside = outside if lookup.ignored is None else outside[outside != lookup.ignored]
    if not outside.numel():
        return
    found, last = outside[0].item(), lookup.size - 1
    if lookup.is_loss:
        raise IndexError(
            f"A label is {found}, but the model scores {lookup.size} classes, numbered 0 to {last}. Number "
            f"the classes from 0, give the model one output for each class, and use {lookup.ignored} for "
            "labels that the loss should ignore."
        )
    raise IndexError(
        f"An embedding with entries 0 to {last} received the index {found}. Make the embedding as large as "
        "the vocabulary, and truncate sequences to the model's maximum length."
    )
