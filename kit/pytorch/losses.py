"""Two faults of a loss that raise nothing, found in its autograd graph so that the loop needs no change."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kit.pytorch import private
from kit.pytorch.batching.convert import is_image
from kit.pytorch.nested import tensors_in, to_cpu

WEIGHT_CURE = (
    "Say what the mean was divided by: `acc.backward(loss, weight=(y != -100).sum())` or "
    "`weight=class_weights[y].sum()`, and in the Trainer `loss_weight=lambda x, y: ...`."
)
_MEAN = 1  # torch's number for that reduction


class Lookup(NamedTuple):
    """A cross-entropy's labels or an embedding's indices."""

    indices: torch.Tensor
    size: int
    ignored: int | None = None
    is_loss: bool = False
    is_mean: bool = False
    has_class_weights: bool = False

    def divides_by_rows(self) -> bool:
        return not (self.has_class_weights or bool((to_cpu(self.indices) == self.ignored).any()))


def nodes_of(loss: torch.Tensor) -> Iterator[Any]:
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while nodes and (node := nodes.pop()):
        new = {following for following, _ in node.next_functions} - seen
        seen |= new
        nodes += new
        yield node


def lookups_in(loss: torch.Tensor) -> Iterator[Lookup]:
    for node in nodes_of(loss):
        if node.name() == "EmbeddingBackward0":
            yield Lookup(*private.saved_by(node))
        elif node.name() in ("NllLossBackward0", "NllLoss2DBackward0"):
            scores, labels, weights, ignored, reduction = private.saved_by(node)
            ignored = (ignored + 2**63) % 2**64 - 2**63  # It comes back unsigned.
            yield Lookup(
                labels, scores.shape[scores.ndim > 1], ignored, True, reduction == _MEAN, weights is not None
            )


def warn_if_weighted(loss: torch.Tensor, parts: str) -> None:
    if any(lookup.is_mean and not lookup.divides_by_rows() for lookup in lookups_in(loss)):
        warnings.warn(
            "The gradient is not that of the whole batch: the loss has ignored labels or class weights, and "
            f"{parts} are weighted by their rows. {WEIGHT_CURE}",
            RuntimeWarning,
            stacklevel=3,
        )


class IndexCheck:
    """XLA trains on with a label or token that is out of range, where every other device raises.

    Reading labels back would stall each step. So a step is examined only if its batch, as seen on the host,
    lies differently to the known numbers of classes than every batch that has passed before.
    """

    def __init__(self, read: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._read = read
        self._batches: deque[tuple[Any, Any]] = deque(maxlen=4)  # A step may draw from several sources.
        self._backward_passes = 0
        self.forget()

    def forget(self) -> None:
        self._limits: set[tuple[int, int | None]] = set()
        self._derived: set[tuple[int, int | None]] = set()  # Limits of indices that the loop computes.
        self._passed: set[Any] = set()

    def got_batch(self, on_host: Any, on_device: Any) -> None:
        if self._backward_passes:
            self._batches.clear()
            self._backward_passes = 0
        self._batches.append((on_host, on_device))

    def _candidates(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        # Labels may come as floats, which the loop converts.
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

    def has_news(self) -> bool:
        """Whether the next backward pass has to be examined."""
        return self._outline(self._next_pass(), self._candidates()) not in self._passed

    def check(self, loss: torch.Tensor) -> None:
        has_news = self.has_news()
        self.count_pass()
        if not has_news:
            return
        candidates = self._candidates()
        on_host = {id(placed): host for host, placed in candidates if not placed._version}
        was_read = set()
        for lookup in lookups_in(loss):
            limit = (lookup.size, lookup.ignored)
            self._limits.add(limit)
            # `labels.view(-1)` has the values of `labels`, and reading it would compile.
            base = private.base_of(lookup.indices)
            source = base if base is not None and base.numel() == lookup.indices.numel() else lookup.indices
            if id(source) in on_host:
                _require_in_range(on_host[id(source)], lookup)
            elif lookup.is_loss or limit not in was_read:  # A recurrent loop has hundreds of look-ups.
                was_read.add(limit)
                self._derived.add(limit)
                _require_in_range(self._read(lookup.indices), lookup)
        self._passed.add(self._outline(self._backward_passes, candidates))

    def _outline(self, backward_pass: int, candidates: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """How the batch lies to each range. For computed indices that includes a shift by 1."""
        outline: list[Any] = [backward_pass]
        for host, _ in candidates if self._limits else ():
            values = host.detach().numpy()
            ends = values.min().item(), values.max().item()
            for size, ignored in self._limits:
                kept = values[values != ignored] if ignored in ends else None
                low, high = (kept.min().item(), kept.max().item()) if kept is not None and kept.size else ends
                outline.append((low < 0, high >= size))
                outline += (
                    [low < 1, high >= size - 1, high > size] if (size, ignored) in self._derived else []
                )
        return tuple(outline)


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
            f"A label is {found}, but the model scores {lookup.size} classes, 0 to {last}. Number the "
            f"classes from 0, give each an output, and mark labels to skip with {lookup.ignored}."
        )
    raise IndexError(
        f"An embedding with entries 0 to {last} was asked for {found}. Make it as large as the vocabulary, "
        "and cut sequences to the model's greatest length."
    )
