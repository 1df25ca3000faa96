"""Accumulate the gradients of several batches, so that they equal the gradient of one large batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from kit.errors import KitError
from kit.pytorch.losses import CrossEntropies, fraction
from kit.pytorch.moving import parameters_of
from kit.pytorch.nested import to_cpu
from kit.pytorch.randomness import host_state, set_host_state
from kit.pytorch.strategy import Strategy


class Plan(NamedTuple):
    """How one batch counts. Its numbers are tensors on the device, so that XLA can replay the step."""

    weight: torch.Tensor  # The number of examples on all devices, or the user's `loss_weight`.
    seen: torch.Tensor  # The sum of the earlier batches' weights.
    own_weight: float | None = None  # The user's `loss_weight` in this process, which turns corrections off.
    factors: torch.Tensor | None = None  # For each cross-entropy, if their divisors are known.


class Outcome(NamedTuple):
    seen: torch.Tensor
    divisors: torch.Tensor | None = None  # Those of the cross-entropies, over all processes.
    own_divisor: torch.Tensor | None = None  # This process's, if the whole loss has only one.


def add_gradients(
    strategy: Strategy, loss: torch.Tensor, optimizer: Optimizer, plan: Plan, is_gathered: bool = False
) -> Outcome:
    """Keep the gradients a running mean over the batches, because the later weights are not known yet.

    `is_gathered` says that the loss was computed from the examples of all processes.
    """
    terms, weight = CrossEntropies(loss) if plan.own_weight is None else None, plan.weight
    divisors = own_divisor = None
    if terms:
        own = divisors = terms.divisors()
        if not is_gathered:
            own, divisors = strategy.gatherer.divisors(own)
        if terms.has_one_divisor and plan.factors is None:
            weight, own_divisor = divisors[0], own[0]
    seen = plan.seen + weight
    with torch.no_grad():
        kept = fraction(plan.seen, seen)
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                parameter.grad.mul_(kept)
    factors = torch.ones_like(divisors) if plan.factors is None and divisors is not None else plan.factors
    with terms.scaled(factors) if terms and factors is not None else nullcontext():
        strategy.backward(loss * fraction(weight, seen), plan.own_weight, {})
    return Outcome(seen, divisors, own_divisor)


class Accumulator:
    """Runs the batches of one optimizer step.

    A loss whose terms have different divisors, such as a weighted cross-entropy plus another loss, cannot be
    weighted until all divisors are known. If they turn out to matter, the batches run a second time.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._may_repeat = strategy, True

    def run(
        self,
        run_batch: Callable[[int, Plan], Outcome],
        weights: Sequence[float],
        own_weights: Sequence[float | None],
        model: object,
        optimizer: Optimizer,
    ) -> list[Outcome]:
        """`run_batch` takes a batch's index and its plan, and passes its loss to `add_gradients`."""

        def run_all(factors: Sequence[torch.Tensor | None]) -> list[Outcome]:
            outcomes, seen = [], self._on_device(0.0)
            for at, (weight, own, factor) in enumerate(zip(weights, own_weights, factors, strict=True)):
                # The mean loss of an empty batch is NaN.
                outcomes.append(
                    run_batch(at, Plan(self._on_device(weight), seen, own, factor))
                    if weight
                    else Outcome(seen)
                )
                seen = outcomes[-1].seen
            return outcomes

        if len(weights) == 1:
            return run_all([None])
        restore = self._save(model) if self._may_repeat else lambda: None
        outcomes = run_all([None] * len(weights))
        has_terms = any(each.divisors is not None for each in outcomes)
        self._may_repeat = has_terms and any(each.own_divisor is None for each in outcomes)
        if not self._may_repeat or (factors := _factors(outcomes, weights)) is None:
            return outcomes
        restore()
        optimizer.zero_grad()
        return run_all([each.to(self._strategy.device) for each in factors])

    def _on_device(self, number: float) -> torch.Tensor:
        tensor: torch.Tensor = self._strategy.dispatcher.place(torch.tensor(float(number)))
        return tensor

    def _save(self, model: object) -> Callable[[], None]:
        """Return a function that undoes what forward passes do to the generators and the model's buffers."""
        backend = self._strategy.backend
        host, device = host_state(), backend.get_rng_state()
        buffers = list(model.buffers()) if isinstance(model, torch.nn.Module) else []
        copies = [buffer.clone() for buffer in buffers]

        @torch.no_grad()
        def restore() -> None:
            set_host_state(host)
            backend.set_rng_state(device)
            for buffer, copy in zip(buffers, copies, strict=True):
                buffer.copy_(copy)

        return restore


def _factors(outcomes: Sequence[Outcome], rows: Sequence[float]) -> torch.Tensor | None:
    """Return what each term of each batch must be multiplied by, or None if the first pass was right."""
    found = to_cpu([torch.zeros(0) if each.divisors is None else each.divisors for each in outcomes])
    per_row = [divisors / count for divisors, count in zip(found, rows, strict=True)]
    if all(bool((each == 1).all()) for each in per_row):
        return None
    if len(set(map(len, found))) > 1:
        raise KitError(
            "The accumulated batches have different numbers of cross-entropy terms, so the kit cannot weight "
            "them as in one large batch. Compute every term for every batch, or pass `loss_weight`."
        )
    factors = fraction(torch.stack(per_row), torch.stack(found).sum(0) / sum(rows))
    is_right = torch.allclose(factors, torch.ones(())) and all(each.own_divisor is None for each in outcomes)
    return None if is_right else factors
