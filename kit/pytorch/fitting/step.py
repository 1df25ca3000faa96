"""One training step of `acc.fit`, on one batch or on several accumulated ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim import Optimizer

from kit.pytorch.accumulation import Accumulator, Outcome, Plan, add_gradients
from kit.pytorch.batching.rows import Batch
from kit.pytorch.fitting.task import Task, require_scalar
from kit.pytorch.losses import fraction

if TYPE_CHECKING:
    from kit.pytorch.accelerator import Accelerator


class Step(NamedTuple):
    """`total` adds up the loss of all examples on the device, because reading it would mean waiting."""

    acc: Accelerator
    task: Task
    optimizer: Optimizer
    clip_norm: float | None
    total: torch.Tensor

    def loss_on(self, batch: Any) -> torch.Tensor:
        acc, task = self.acc, self.task
        batch = task.augmented(batch)
        with acc.autocast():
            if task.loss is None:
                return task.own_loss(batch)[0]
            outputs, targets = task.outputs_and_targets(batch)
        if acc.process_count > 1:
            # A loss such as Dice is not a mean over the examples, so it must see the whole batch.
            outputs, targets = acc.gather(outputs), acc.gather(targets)
        return require_scalar(task.loss(outputs, targets))

    def _global(self, loss: torch.Tensor) -> torch.Tensor:
        is_partial = self.task.loss is None and self.acc.process_count > 1
        return self.acc.mean(loss) if is_partial else loss.detach()

    def train_step(self, batch: Any, rows: int) -> None:
        self.optimizer.zero_grad()
        loss = self.loss_on(batch)
        self.acc.backward(loss)
        self.total.add_(self._global(loss), alpha=rows)
        self.acc.step(self.optimizer, self.clip_norm)

    def add_batch(self, batch: Any, plan: Plan) -> tuple[Outcome, torch.Tensor]:
        """Add a batch to the gradients. Also return its loss times its weight among the step's batches."""
        loss = self.loss_on(batch)
        outcome = add_gradients(self.acc._strategy, loss, self.optimizer, plan, self.task.loss is not None)
        weight = outcome.seen - plan.seen
        return outcome, torch.where(weight > 0, self._global(loss) * weight, 0)

    def finish_step(self, losses: list[torch.Tensor], weight: torch.Tensor, rows: int) -> None:
        self.total.add_(fraction(torch.stack(losses).sum(), weight), alpha=rows)
        self.acc.step(self.optimizer, self.clip_norm)


def compiled(step: Step, accumulates: bool) -> Callable[[Sequence[Batch], int], None]:
    """Return a function that takes one step on some batches, which have `rows` examples in all."""
    acc, strategy = step.acc, step.acc._strategy
    if not accumulates:
        train_step = acc.compile(step.train_step)
        return lambda batches, rows: train_step(batches[0].data, rows)
    add_batch, finish_step = acc.compile(step.add_batch), acc.compile(step.finish_step)
    accumulator = Accumulator(strategy)

    def accumulate(batches: Sequence[Batch], rows: int) -> None:
        losses = {}

        def run_batch(at: int, plan: Plan) -> Outcome:
            acc.sync()  # Or XLA could keep the activations of all the batches at once.
            strategy.gatherer.return_to(batches[at].rows)
            outcome, losses[at] = add_batch(batches[at].data, plan)
            return outcome

        step.optimizer.zero_grad()
        sizes = [batch.rows.total for batch in batches]
        outcomes = accumulator.run(run_batch, sizes, [None] * len(sizes), step.task.model, step.optimizer)
        finish_step(list(losses.values()), outcomes[-1].seen, rows)

    return accumulate
