"""Find the cross-entropies and embeddings in a loss's autograd graph, without changing the training loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kit._lines import warn
from kit.pytorch import private
from kit.pytorch.nested import to_cpu

WEIGHT_CURE = (
    "Pass the number that the mean was divided by. Use `acc.backward(loss, weight=(y != -100).sum())` for "
    "ignored labels, or `weight=class_weights[y].sum()` for class weights. In the Trainer, pass "
    "`loss_weight=lambda x, y: ...`."
)
_MEAN = 1  # The number that torch uses for reduction="mean".


class Lookup(NamedTuple):
    """The labels of a cross-entropy or the indices of an embedding, with the size that limits them."""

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
            # torch returns a saved negative integer, such as -100, as an unsigned 64-bit number. The same
            # behaviour is reported in https://github.com/VainF/Torch-Pruning/issues/532
            ignored = (ignored + 2**63) % 2**64 - 2**63
            yield Lookup(
                labels, scores.shape[scores.ndim > 1], ignored, True, reduction == _MEAN, weights is not None
            )


def warn_if_weighted(loss: torch.Tensor, parts: str) -> None:
    if any(lookup.is_mean and not lookup.divides_by_rows() for lookup in lookups_in(loss)):
        warn(
            "The gradient will differ from the gradient of the whole batch. The loss has ignored labels or "
            f"class weights, but {parts} are weighted by their number of examples. {WEIGHT_CURE}",
            RuntimeWarning,
        )
