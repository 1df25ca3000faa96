"""Find the cross-entropies in a loss's autograd graph, so that each can be weighted by its own divisor.

A cross-entropy with class weights or ignored labels does not divide by the number of examples. When a batch
is split among processes or accumulated, its parts therefore count in proportion to their divisors.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from kit.pytorch import private

_MEAN = 1  # The number that torch uses for reduction="mean".
_KEY = "kit.term"
# With label smoothing, torch adds a second mean with the same divisor. See
# `cross_entropy_loss_label_smoothing`
# in https://github.com/pytorch/pytorch/blob/v2.9.0/aten/src/ATen/native/LossNLL.cpp
_SMOOTHING = ("MulBackward1", "DivBackward0", "SumBackward0", "MaskedFillBackward0", "NegBackward0")


class Divisor(NamedTuple):
    value: torch.Tensor
    labels: torch.Tensor
    class_weights: torch.Tensor | None
    ignored: int

    def key(self) -> tuple[int, ...]:
        return id(self.labels), id(self.class_weights), self.ignored


class Term(NamedTuple):
    node: Any  # Its output is the mean.
    dividing: list[Any]  # The nodes that divide.
    divisor: Divisor


def _inputs(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def nodes_of(loss: torch.Tensor) -> set[Any]:
    found, coming = set(), [loss.grad_fn] if loss.grad_fn else []
    while coming:
        if (node := coming.pop()) not in found:
            found.add(node)
            coming += _inputs(node)
    return found


def _divisor_of(node: Any) -> Divisor | None:
    """Return what a mean cross-entropy divided by, or None for any other node."""
    if node.name() not in ("NllLossBackward0", "NllLoss2DBackward0"):
        return None
    # The backward pass frees the labels, but `acc.mean` may ask after it.
    if _KEY not in node.metadata:
        labels, weights, ignored, reduction = private.saved_by(node)
        if reduction != _MEAN:
            return None
        # torch returns a saved negative integer, such as -100, as an unsigned 64-bit number. The same
        # behaviour is reported in https://github.com/VainF/Torch-Pruning/issues/532
        ignored = (ignored + 2**63) % 2**64 - 2**63
        # The node's own `total_weight` is always 1 on XLA, and is rounded in half precision.
        counts = labels != ignored
        value = counts.sum() if weights is None else (weights.float()[labels * counts] * counts).sum()
        node.metadata[_KEY] = Divisor(value.float(), labels, weights, ignored)
    divisor: Divisor = node.metadata[_KEY]
    return divisor


def _term_at(node: Any) -> Term | None:
    if divisor := _divisor_of(node):
        return Term(node, [node], divisor)
    if node.name() != "AddBackward0" or len(parts := _inputs(node)) != 2 or parts[0].name() != "MulBackward1":
        return None
    chain = parts[1:]
    while len(chain) < len(_SMOOTHING) and (following := _inputs(chain[-1])):
        chain.append(following[0])
    if tuple(each.name() for each in chain) != _SMOOTHING:
        return None
    (plain,) = _inputs(parts[0])
    divisor = _divisor_of(plain)
    return divisor and Term(node, [plain, chain[1]], divisor)


class CrossEntropies:
    """The mean cross-entropies of a loss, in the order in which they were computed."""

    def __init__(self, loss: torch.Tensor) -> None:
        self._terms: list[Term] = []
        self._device, has_others = loss.device, False
        seen, coming = set(), [loss.grad_fn] if loss.grad_fn else []
        while coming:
            if (node := coming.pop()) in seen:
                continue
            seen.add(node)
            if term := _term_at(node):
                self._terms.append(term)
            # Losses are scalars or are stacked in a vector, so the search need not enter the model.
            elif private.output_rank(node) > 1 or not (inputs := _inputs(node)):
                has_others = True
            else:
                coming += inputs
        self._terms.sort(key=lambda term: private.sequence_number(term.node))
        # Whether the whole loss is divided by one number, as a single cross-entropy is.
        self.has_one_divisor = not has_others and len({term.divisor.key() for term in self._terms}) == 1

    def __len__(self) -> int:
        return len(self._terms)

    def divisors(self) -> torch.Tensor:
        return torch.stack([term.divisor.value.to(self._device) for term in self._terms])

    @contextmanager
    def scaled(self, factors: torch.Tensor) -> Iterator[None]:
        """Multiply each term's gradient by its factor, during a backward pass in the block."""
        with ExitStack() as hooks:
            for term, factor in zip(self._terms, factors.unbind(), strict=True):
                hooks.enter_context(term.node.register_prehook(functools.partial(_times, factor)))
                # Labels whose class weights are all 0 give a gradient of 0 / 0.
                for node in () if term.divisor.class_weights is None else term.dividing:
                    hooks.enter_context(
                        node.register_hook(functools.partial(_if_positive, term.divisor.value))
                    )
            yield


def _times(factor: torch.Tensor, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each if each is None else each * factor.to(each) for each in gradients)


def _if_positive(divisor: torch.Tensor, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(each if each is None else torch.where(divisor > 0, each, 0) for each in gradients)


def fraction(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return torch.where(whole > 0, part / whole, 0)
