"""The loop of `acc.fit`, as it runs in each process."""

from __future__ import annotations

import io
import math
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from kit import rehearsal
from kit.checkpoints.store import diverged
from kit.display import Dashboard
from kit.display.frontend import print_line
from kit.display.text import number
from kit.pytorch.batching.batches import Batches
from kit.pytorch.batching.order import in_known_order
from kit.pytorch.batching.rows import Batch
from kit.pytorch.fitting.job import History, Job
from kit.pytorch.fitting.schedules import scheduler_of
from kit.pytorch.fitting.step import Step, compiled
from kit.pytorch.fitting.task import Task
from kit.pytorch.fitting.unsaved import UnsavedRun
from kit.pytorch.fitting.validation import Validation
from kit.pytorch.fitting.weights import Average, Best, changing_state
from kit.pytorch.modes import training
from kit.pytorch.moving import parameters_of
from kit.pytorch.prediction import modules_of
from kit.pytorch.resuming.loading import non_finite
from kit.pytorch.resuming.run import Run

if TYPE_CHECKING:
    from kit.pytorch.accelerator import Accelerator

# In a long epoch, the loss is read and shown this often. Reading it waits for the device.
_SECONDS_BETWEEN_READS = 120
# This is torch's warning, except for a batch of one example, where `squeeze()` causes it and does no harm.
_BROADCAST = r"Using a target size \(torch\.Size\(\[(?!1\b|\])"


def train(acc: Accelerator, job: Job) -> History:
    prepare(acc, job)
    batches = _batches(acc, job.data, job.batching)
    length = batches._source.stated_length()
    steps = length and job.epochs * math.ceil(length / job.recipe.accumulate)
    with ExitStack() as stack:
        stack.enter_context(training(job.model))
        stack.enter_context(_refusing_broadcasts())
        if job.recipe.loss is not None or job.recipe.metrics:
            stack.enter_context(acc._strategy.dispatcher.collating_whole())
        return Loop(acc, job, stack.enter_context(scheduler_of(job, steps)), batches, steps).train()


@contextmanager
def _refusing_broadcasts() -> Iterator[None]:
    """torch only warns when a loss compares every output with every target, and the model learns the mean."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _BROADCAST)
        try:
            yield
        except UserWarning as warning:
            if not re.match(_BROADCAST, str(warning)):
                raise
            raise ValueError(
                "The outputs and the targets have different shapes, so the loss would mix up the examples. "
                f"Give them the same shape, for example with `y[:, None]`. torch says: {warning}"
            ) from warning


def prepare(acc: Accelerator, job: Job) -> None:
    """Move the model, and the modules that the loss and the augmentation use, such as a teacher."""
    acc.prepare(job.model, shard_weights=job.shard_weights)
    used = [module for function in (job.recipe.loss, job.recipe.augment) for module in modules_of(function)]
    layers = set(job.model.modules())
    acc.prepare(*(module for module in used if module not in layers), job.optimizer)
    trained = {weight for weight in job.model.parameters() if weight.requires_grad}
    if trained.isdisjoint(parameters_of(job.optimizer)):
        raise ValueError(
            "The optimizer holds none of the model's trainable weights, so the model would not change. If "
            "you have created the model again, create the optimizer again too."
        )


def _batches(acc: Accelerator, data: Any, batching: dict[str, Any]) -> Batches:
    if isinstance(data, DataLoader):
        return acc._strategy.prepare_loader(data, batching.get("scale_images"))
    return acc.batches(data, **batching)


def _validation(acc: Accelerator, job: Job, task: Task) -> Validation | None:
    if (data := job.recipe.validation) is None:
        return None
    data = in_known_order(data, None) if isinstance(data, DataLoader) else data
    batches = _batches(acc, data, job.batching | {"shuffle": False, "drop_last": False})
    return Validation(acc, task, batches, job.recipe.metrics)


class Loop:
    def __init__(
        self, acc: Accelerator, job: Job, scheduler: LRScheduler | None, batches: Batches, steps: int | None
    ) -> None:
        self.acc, self.job, self.recipe, self.scheduler, self.steps = acc, job, job.recipe, scheduler, steps
        task = Task.of(job.model, job.recipe.loss, job.recipe.augment)
        self.validate = _validation(acc, job, task)
        self.best, self.average = Best(job.modules), Average(acc._strategy, job.model, job.recipe.ema)
        self.total = torch.zeros((), device=acc.device)
        step = Step(acc, task, job.optimizer, job.recipe.clip_norm, self.total)
        self.step = compiled(step, job.recipe.accumulate > 1)
        self.length = batches._source.stated_length()
        self.run = self._resume()
        self.batches = self.run.batches(batches)

    def _resume(self) -> Run | UnsavedRun:
        job = self.job
        if job.checkpoints is None:
            return UnsavedRun(self.acc._strategy.group)
        parts = {"optimizer": job.optimizer, "fit": job.recipe, "best": self.best, "ema": self.average}
        scheduler = {} if self.scheduler is None else {"scheduler": self.scheduler}
        run = self.acc.resume(job.checkpoints, **job.modules, **parts, **scheduler)
        run._takes_steps = True
        return run

    def train(self) -> History:
        run, job = self.run, self.job
        epochs: Any = run.epochs(job.epochs)
        self.log: list[dict[str, float]] = run.values.setdefault("log", [])
        self.began = time.perf_counter() - run.values.get("seconds", 0)
        run.values["total"], out = self.total, None if job.verbose else io.StringIO()
        try:
            with (
                closing(epochs),
                Dashboard(
                    self.steps, job.title, initial_step=run.values.setdefault("steps", 0), out=out
                ) as self.board,
            ):
                for epoch, row in enumerate(self.log):
                    self.show(epoch + 1, row)
                for epoch in rehearsal.shorten(epochs):
                    # Whatever would fail after the first epoch fails now, before any time is lost.
                    if self.validate and not run.values["steps"]:
                        self.validate()
                    self.train_epoch(epoch)
                    if not run.out_of_time:
                        self.end_epoch(epoch)
                self.board.close(finished=not run.out_of_time)
        except KeyboardInterrupt:
            self.keep_result()
            raise
        self.keep_result()
        values = {name: [row.get(name, math.nan) for row in self.log] for name in self.recipe.names}
        best, seconds = self.recipe.best_epoch(self.log), run.values.get("seconds", 0.0)
        return History(values, list(range(len(self.log))), best, run.out_of_time, seconds)

    def train_epoch(self, epoch: int) -> None:
        values, scheduler = self.run.values, self.scheduler if self.recipe.scheduler_unit == "step" else None
        # In a resumed epoch, `run.batches` puts the saved values back.
        self.total.zero_()
        values["rows"], shown = 0, time.perf_counter()
        for batches, rows in self.grouped(rehearsal.shorten(self.batches)):
            self.step(batches, rows)
            if scheduler:
                scheduler.step()
            self.average.update()
            self.board.advance(rows)
            values["rows"] += rows
            values["steps"] += 1
            values["seconds"] = (now := time.perf_counter()) - self.began
            if now - shown > _SECONDS_BETWEEN_READS:
                shown, done = now, (self.run.batch + 1) / (self.length or math.nan)
                self.show(epoch + done, {"loss_so_far": self.total.item() / values["rows"]})

    def grouped(self, batches: Iterable[Any]) -> Iterator[tuple[list[Batch], int]]:
        """Yield each step's batches and their number of examples. An epoch's last step may have fewer."""
        gatherer, group, rows = self.acc._strategy.gatherer, [], 0
        for batch in batches:
            assert gatherer.current
            group.append(Batch(batch, gatherer.current))
            rows += gatherer.current.total
            if len(group) == self.recipe.accumulate or self.run.batch + 1 == self.length:
                yield group, rows
                group, rows = [], 0
        if group:
            yield group, rows

    def end_epoch(self, epoch: int) -> None:
        run, recipe, model = self.run, self.recipe, self.job.model
        if not run.values["rows"]:
            raise ValueError(
                f"The data gave no batches in epoch {epoch + 1}. If it is a stream, make sure that it can be "
                "read again in every epoch."
            )
        row = {"loss": self.total.item() / run.values["rows"]}
        if not math.isfinite(row["loss"]) and (name := non_finite(changing_state(model), model)):
            raise diverged(f"model.{name}", run.values["steps"])
        with self.average.applied():
            row |= self.validate() if self.validate else {}
            if (best := recipe.best_epoch([*self.log, row])) == epoch:
                self.best.keep()
        self.log.append(row)
        run.values["seconds"] = time.perf_counter() - self.began
        self.show(epoch + 1, row)
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(row[str(recipe.monitor)])
        elif self.scheduler and recipe.scheduler_unit == "epoch":
            self.scheduler.step()
        if recipe.patience and epoch - (-1 if best is None else best) >= recipe.patience:
            run.stop()

    def show(self, epoch: float, row: dict[str, float]) -> None:
        if self.job.verbose:
            self.board.log(epoch=epoch, **row)

    def keep_result(self) -> None:
        """Give the model the best epoch's weights, or else the averaged ones."""
        if (best := self.recipe.best_epoch(self.log)) is None or not self.best.restore():
            self.average.swap()
        elif self.job.verbose and self.acc.is_main:
            name = str(self.recipe.monitor)
            print_line(
                f"The model has the weights of epoch {best + 1}, with {name} {number(self.log[best][name])}."
            )
        self.acc.wait()
