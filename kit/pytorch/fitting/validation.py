"""Compute the loss and the metrics of `acc.fit` on the whole validation set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import psutil
import torch

from kit.errors import KitError
from kit.pytorch.batching.batches import Batches
from kit.pytorch.batching.rows import join_rows
from kit.pytorch.fitting import metrics
from kit.pytorch.fitting.task import Task, require_scalar
from kit.pytorch.fitting.unsaved import until_stopped
from kit.pytorch.losses import CrossEntropies
from kit.pytorch.nested import map_tensors, tensors_in, to_cpu
from kit.pytorch.randomness import undisturbed

if TYPE_CHECKING:
    from kit.pytorch.accelerator import Accelerator


def _total_and_weight(loss: torch.Tensor, rows: int) -> torch.Tensor:
    """Weight a batch's loss by what it was divided by, such as the number of tokens that are not masked."""
    terms = CrossEntropies(loss)
    weight = terms.divisors()[0] if terms.has_one_divisor else loss.new_full((), rows)
    return torch.stack([torch.where(weight > 0, loss.detach() * weight, 0), weight])


def _mean(pairs: list[torch.Tensor]) -> float:
    total, weight = torch.stack(pairs).double().sum(0)
    return float(total / weight)


class Validation:
    def __init__(
        self, acc: Accelerator, task: Task, batches: Batches, functions: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._acc, self._task, self._batches, self._metrics = acc, task, batches, functions
        self._evaluate = acc._strategy.replayed(self._evaluate_batch)

    def __call__(self) -> dict[str, float]:
        """Return the values by name. The generators are restored, so validating does not change training."""
        acc, backend = self._acc, self._acc._strategy.backend
        acc.sync()
        generator = backend.get_rng_state()
        with undisturbed(), torch.no_grad(), acc._evaluating(self._task.model):
            values = self._measure()
        backend.set_rng_state(generator)
        # All processes must agree to the last digit, or one could stop early without the others.
        return acc.broadcast({f"val_{name}": value for name, value in values.items()})

    def _evaluate_batch(self, task: Task, batch: Any, rows: int) -> tuple[torch.Tensor | None, Any]:
        """Return the total and the weight of a model's own loss, and the outputs and targets if needed."""
        if task.loss is not None:
            return None, self._gathered(task.outputs_and_targets(batch))
        with torch.enable_grad():  # The graph shows what the loss was divided by.
            loss, output = task.own_loss(batch)
            pair = _total_and_weight(loss, rows)
        return pair, self._gathered(task.outputs_beside(output, batch)) if self._metrics else None

    def _gathered(self, outputs_and_targets: tuple[Any, Any]) -> dict[str, Any]:
        outputs, targets = map(self._acc.gather, map_tensors(torch.Tensor.detach, outputs_and_targets))
        return {"outputs": outputs, "targets": targets}

    def _measure(self) -> dict[str, float]:
        acc, task, strategy = self._acc, self._task, self._acc._strategy
        pairs, parts = [], []
        sizes: list[int] = []
        for batch in until_stopped(self._batches, strategy.group):
            rows = strategy.gatherer.current
            assert rows
            pair, part = to_cpu(self._evaluate(task, batch, rows.own))
            if not sizes:
                self._require_room(part)
            if pair is not None and rows.own:
                pairs.append(pair)
            parts.append(part)
            sizes.append(rows.total)
        if not sizes:
            raise ValueError(
                "The validation set has no examples. If it is a stream, make sure that it can be read again "
                "after every epoch."
            )
        if task.loss is None:
            values = {"loss": _mean([pair for own in strategy.group.gather_objects(pairs) for pair in own])}
            if not self._metrics:
                return values
        whole = join_rows(parts, sizes, [(at, slice(None)) for at in range(len(parts))])
        if task.loss is not None:
            shapes = {tuple(each.shape[1:] for each in tensors_in(part)) for part in parts}
            # Batches that were padded to different lengths cannot be joined into one tensor.
            pieces = [(whole, sum(sizes))] if len(shapes) == 1 else zip(parts, sizes, strict=True)
            values = {"loss": _mean([self._loss_of(part, rows) for part, rows in pieces])}
            acc.sync()
        return values | {
            name: metrics.compute(name, metric, whole["outputs"], whole["targets"], task.loss)
            for name, metric in self._metrics.items()
        }

    def _loss_of(self, part: dict[str, Any], rows: int) -> torch.Tensor:
        """Compute the loss on the device, where its class weights and other tensors are."""
        assert self._task.loss is not None
        part = self._acc._strategy.dispatcher.place(part)
        with torch.enable_grad():
            outputs = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), part["outputs"])
            loss = require_scalar(self._task.loss(outputs, part["targets"]))
            return _total_and_weight(loss.double() if loss.is_cpu else loss, rows).cpu()

    def _require_room(self, part: Any) -> None:
        """Joining the batches needs them twice, in every process."""
        size = sum(each.nbytes for each in tensors_in(part)) * (self._batches._source.stated_length() or 1)
        if 2 * size * self._acc.process_count > (free := psutil.virtual_memory().available):
            raise KitError(
                f"The model's outputs for the validation set take about {size / 1e9:.1f} GB, and only "
                f"{free / 1e9:.1f} GB of memory are free. Validate on fewer examples. A model that returns "
                "its own loss needs no room for its outputs if there are no metrics."
            )
