"""One iteration of training."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kit.pytorch import Accelerator
from kit.pytorch.backends.moving import follow_model
from kit.pytorch.losses import warn_if_weighted
from kit.pytorch.modes import ensure_training
from kit.pytorch.resuming.matching import (
    load_optimizer,
    require_same_model,
    require_same_names,
    require_same_optimizer,
)
from kit.pytorch.resuming.plain import restore, state_of
from kit.pytorch.stepping import needs_closure
from kit.trainer._checks import require_count
from kit.trainer.dataset.convert import Converter, Device, concat_examples
from kit.trainer.iterators.loader import as_iterator
from kit.trainer.reporter import get_current_reporter, is_reporting, report, report_scope
from kit.trainer.training._feeder import Feeder, by_name, named
from kit.trainer.training._parts import Part, combined
from kit.trainer.training._replay import batch_loss, replayed, train_on

__all__ = ["StandardUpdater", "Updater"]


class Updater:
    """What a trainer needs: `update()`, which counts `iteration`, and `epoch_detail` for epoch triggers."""

    iteration: int = 0
    if TYPE_CHECKING:

        @property
        def epoch(self) -> int: ...

        @property
        def epoch_detail(self) -> float: ...

    def update(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update.")

    def connect_trainer(self, trainer: Any) -> None:
        """Called by the trainer's constructor."""

    def finalize(self) -> None:
        """Called when a run ends, however it ends."""

    def get_optimizer(self, name: str) -> Any:
        return named(self.get_all_optimizers(), name, "optimizer")

    def get_all_optimizers(self) -> dict[str, Any]:
        return {}

    def get_all_models(self) -> dict[str, Any]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"iteration": self.iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration = state["iteration"]


class StandardUpdater(Updater):
    """Trains the model named "main", whose call (or `loss_func`) returns the mean loss of a batch.

    `iterator`, `optimizer` and `model` are one each, or dicts by name. `device` is a name, a `torch.device`
    or an `Accelerator`; only an Accelerator brings mixed precision. An iteration takes the gradient over
    `accumulate` batches, and clips its norm to `clip_norm`. `loss_weight` is called like the model, and says
    what the loss's mean is divided by, if not by the rows. On XLA the step is replayed as by `acc.compile`:
    `compile=True` warns if it cannot be, and `compile=False` always traces it.
    """

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        model: Any,
        converter: Converter = concat_examples,
        device: Device = None,
        loss_func: Callable[..., Any] | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        loss_weight: Callable[..., Any] | None = None,
        compile: bool | None = None,
    ) -> None:
        sources = by_name(iterator, "iterator")
        self._iterators = {name: as_iterator(source, repeat=True) for name, source in sources.items()}
        self._optimizers, self._models = by_name(optimizer, "optimizer"), by_name(model, "model")
        self._check_arguments()
        self.converter, self.loss_func = converter, loss_func
        # Private, because a migrated subclass may well have a `clip_norm` of its own.
        self._batches_per_step, self._clip_norm = require_count("accumulate", accumulate), clip_norm
        self._loss_weight, self._has_examined_loss = loss_weight, False
        self.iteration = self._batches_drawn = 0
        self._began_at: float | None = None

        self._feeder = Feeder.on(device, self._models.get("main", next(iter(self._models.values()))))
        self.accelerator: Accelerator = self._feeder.accelerator
        self.device = self._feeder.device_for(device)
        self._feeder.replays = compile
        self._train_on = replayed(self._feeder, train_on)
        for source in self._iterators.values():
            self._feeder.adopt(source)
        if device is not None or self.accelerator.process_count > 1:
            self._move_models()

    def _check_arguments(self) -> None:
        named(self._iterators, "main", "iterator")
        for source in self._iterators.values():
            if not hasattr(source, "__next__") and not hasattr(source, "next"):
                raise TypeError(
                    f"The updater needs an iterator or a DataLoader, not a {type(source).__name__}. "
                    "Wrap a data set in `iterators.SerialIterator(dataset, batch_size)`."
                )
        if any(isinstance(optimizer, nn.Module) for optimizer in self._optimizers.values()):
            raise TypeError(
                "The optimizer comes before the model: StandardUpdater(iterator, optimizer, model)."
            )

    def _move_models(self) -> None:
        models = [model for model in self._models.values() if isinstance(model, nn.Module)]
        self.accelerator.prepare(*models)
        for optimizer in self._optimizers.values():
            if self._feeder.plain:
                # `prepare` may switch to a fused optimizer, which rounds differently.
                follow_model(optimizer, self.accelerator.device, models)
            else:
                self.accelerator.prepare(optimizer)

    @property
    def epoch(self) -> int:
        return self._iterators["main"].epoch

    @property
    def epoch_detail(self) -> float:
        return self._iterators["main"].epoch_detail

    @property
    def previous_epoch_detail(self) -> float | None:
        return self._iterators["main"].previous_epoch_detail if self._began_at is None else self._began_at

    @property
    def is_new_epoch(self) -> bool:
        return self._iterators["main"].is_new_epoch if self._began_at is None else self.epoch > self._began_at

    def get_iterator(self, name: str) -> Any:
        return named(self._iterators, name, "iterator")

    def get_all_optimizers(self) -> dict[str, Any]:
        return dict(self._optimizers)

    def get_all_models(self) -> dict[str, Any]:
        return dict(self._models)

    def finalize(self) -> None:
        for iterator in self._iterators.values():
            if hasattr(iterator, "finalize"):
                iterator.finalize()

    def next_batch(self, name: str = "main") -> Any:
        """For your own `update_core`: the next batch, converted, split over the cores and on the device."""
        feeder, iterator = self._feeder, self.get_iterator(name)
        self._batches_drawn += 1
        with feeder.apart(self.iteration, self._batches_drawn):
            batch = feeder.take(iterator, self.converter, self.device)
        return feeder.place(batch, iterator, self.converter)

    def update(self) -> None:
        update_core, self._batches_drawn = self.update_core, 0
        update_core()
        if getattr(update_core, "__func__", None) is not StandardUpdater.update_core:
            self._finish_own_update()
        self.iteration += 1

    def _finish_own_update(self) -> None:
        # After a bare `optimizer.step()`, XLA would go on recording one ever longer program.
        self.accelerator.sync()
        if self.accelerator.process_count == 1:
            return
        if (rows := self.accelerator._feed.trained) is None:
            warnings.warn(
                "This `update_core` trains on the whole batch in every process. To share the work, use "
                "`self.next_batch()`, and `backward` and `step` of `self.accelerator`.",
                stacklevel=3,
            )
        elif is_reporting():
            report(
                combined([Part(get_current_reporter().observation, rows.own, rows.own)], self._feeder.group)
            )

    def update_core(self) -> None:
        optimizer, model = self._optimizers.get("main"), self._models.get("main")
        if optimizer is None or model is None:
            raise KeyError('Name one model and its optimizer "main", or override `update_core`.')
        ensure_training(model)
        optimizer.zero_grad()
        feeder, iterator = self._feeder, self._iterators["main"]
        if needs_closure(optimizer):
            self._step_with_closure(model, optimizer, iterator)
        elif self._batches_per_step == feeder.group.size == 1:
            batch = feeder.place(feeder.take(iterator, self.converter, self.device), iterator, self.converter)
            weight = None if self._loss_weight is None else 1
            self._train_on(feeder, model, self.loss_func, batch, None, weight, optimizer, self._clip_norm)
        else:
            self._step_in_parts(model, optimizer, iterator)

    def _step_with_closure(self, model: Any, optimizer: Any, iterator: Any) -> None:
        if self._batches_per_step > 1:
            raise ValueError(f"{type(optimizer).__name__} cannot accumulate. Use one larger batch instead.")
        feeder = self._feeder
        with feeder.apart(self.iteration, 0):
            batch = feeder.take(iterator, self.converter, self.device)
        part = Part({}, batch.rows.own, feeder.loss_weight(self._loss_weight, batch))
        placed = feeder.place(batch, iterator, self.converter)

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            part.observation.clear()
            with report_scope(part.observation) if is_reporting() else nullcontext():
                loss = batch_loss(feeder, model, self.loss_func, placed)
            self.accelerator.backward(loss, weight=None if self._loss_weight is None else part.loss_weight)
            return loss

        self.accelerator.step(optimizer, self._clip_norm, closure=closure)
        report(combined([part], feeder.group))

    def _step_in_parts(self, model: Any, optimizer: Any, iterator: Any) -> None:
        acc, feeder, is_weighted = self.accelerator, self._feeder, self._loss_weight is not None
        self._began_at = iterator.epoch_detail if self._batches_per_step > 1 else None
        with feeder.apart(self.iteration, 0):
            batches = [
                feeder.take(iterator, self.converter, self.device) for _ in range(self._batches_per_step)
            ]
        parts = [Part({}, batch.rows.own, feeder.loss_weight(self._loss_weight, batch)) for batch in batches]
        weights: list[float] = [batch.rows.total for batch in batches]
        if is_weighted and len(batches) > 1:
            everyones = feeder.group.gather_objects([part.loss_weight for part in parts])
            summed = [float(sum(shares)) for shares in zip(*everyones, strict=True)]
            weights = summed if any(summed) else weights
        examines = not (is_weighted or self._has_examined_loss or feeder.group.size > 1)
        stepping = None
        for at, (batch, part, weight) in enumerate(zip(batches, parts, weights, strict=True)):
            if at:
                # One program for each batch, or XLA could hold the activations of all at once.
                acc._backend.sync_if_traced()
            share, placed = weight / sum(weights), feeder.place(batch, iterator, self.converter)
            masks = acc._randomness.own_masks(self.iteration * len(batches) + at)
            with masks, report_scope(part.observation) if is_reporting() else nullcontext():
                if acc._backend.lazy and weight and not examines:
                    # As a tensor, so that one recording serves every share.
                    factor = feeder.accelerator._feed.place(torch.tensor(share))
                    stepping = optimizer if at == len(batches) - 1 else None
                    given = (placed, factor, 1 if is_weighted else None, stepping, self._clip_norm)
                    self._train_on(feeder, model, self.loss_func, *given)
                    continue
                loss = batch_loss(feeder, model, self.loss_func, placed)
            if examines:
                warn_if_weighted(loss, "the accumulated batches")
            if weight:  # A mean over nothing is NaN.
                acc.backward(loss * share, weight=part.loss_weight if is_weighted else None)
        if stepping is None:
            acc.step(optimizer, self._clip_norm)
        self._has_examined_loss = True
        report(combined(parts, feeder.group))

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": self.iteration,
            "began_at": self._began_at,
            "iterators": {name: state_of(iterator) for name, iterator in self._iterators.items()},
            "models": {name: state_of(model) for name, model in self._models.items()},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()},
            "optimizer_types": {name: type(each).__name__ for name, each in self._optimizers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_same_names("set of models", state["models"], self._models)
        require_same_names("set of optimizers", state["optimizers"], self._optimizers)
        require_same_names("set of iterators", state["iterators"], self._iterators)
        for name, model in self._models.items():
            if isinstance(model, nn.Module):
                require_same_model(state["models"][name], model)
        for name, optimizer in self._optimizers.items():
            require_same_optimizer(state["optimizers"][name], state["optimizer_types"][name], optimizer)
        for name, iterator in self._iterators.items():
            restore(iterator, state["iterators"][name])
        for name, model in self._models.items():
            restore(model, state["models"][name])
        for name, optimizer in self._optimizers.items():
            load_optimizer(optimizer, state["optimizers"][name])
        self.iteration = state["iteration"]
        self._began_at = state["began_at"] if self._batches_per_step > 1 else None
