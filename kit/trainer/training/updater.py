"""Updaters, which perform one iteration of training."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kit.pytorch.accumulation import Accumulator, Outcome, Plan
from kit.pytorch.batching.rows import Batch
from kit.pytorch.modes import ensure_training
from kit.pytorch.moving import follow_model
from kit.pytorch.resuming.loading import (
    load_optimizer,
    require_same_model,
    require_same_names,
    require_same_optimizer,
)
from kit.pytorch.resuming.plain import restore, state_of
from kit.pytorch.strategy import needs_closure
from kit.trainer._checks import by_name, named, require_count
from kit.trainer.dataset.convert import ConverterFunction, Device, concat_examples
from kit.trainer.iterators.adapters import as_iterators, finalize_all, follow_main_process
from kit.trainer.reporter import get_current_reporter, is_reporting, report, reporting_to
from kit.trainer.summary import WeightedObservation, merge_observations
from kit.trainer.training.runner import BatchRunner

__all__ = ["StandardUpdater", "Updater"]


class Updater:
    """The base class of updaters, which perform one iteration each time the trainer calls `update`.

    A subclass implements `update`. To use triggers that count epochs, it also provides `epoch_detail`, and
    for `LogReport` it provides `epoch`. For a custom training step, it is usually easier to subclass
    `StandardUpdater` and override `update_core`.

    Attributes:
        iteration: The number of completed iterations.

    Example:
        >>> from kit.trainer import training
        >>> class Counting(training.Updater):
        ...     def update(self):
        ...         self.iteration += 1
        >>> updater = Counting()
        >>> training.Trainer(updater, (3, "iteration")).run()
        >>> updater.iteration
        3
    """

    iteration: int = 0
    if TYPE_CHECKING:

        @property
        def epoch(self) -> int: ...

        @property
        def epoch_detail(self) -> float: ...

    def update(self) -> None:
        """Perform one iteration, and add 1 to `iteration`."""
        raise NotImplementedError(f"{type(self).__name__} must define update.")

    def connect_trainer(self, trainer: Any) -> None:
        """Called when a trainer is created with this updater.

        Args:
            trainer: The new trainer.
        """

    def finalize(self) -> None:
        """Called at the end of every run, even after an exception or an interrupt."""

    def get_optimizer(self, name: str) -> Any:
        """Return one of the optimizers.

        Args:
            name: The optimizer's name. A single optimizer is named "main".

        Raises:
            KeyError: If no optimizer has that name.
        """
        return named(self.get_all_optimizers(), name, "optimizer")

    def get_all_optimizers(self) -> dict[str, Any]:
        """Return a dict of the optimizers by name."""
        return {}

    def get_all_models(self) -> dict[str, Any]:
        """Return a dict of the models by name. Each model reports its values under that name."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in a snapshot.

        `StandardUpdater` includes its iterators, models and optimizers.
        """
        return {"iteration": self.iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the updater from a snapshot.

        Args:
            state: A dict from `state_dict`.
        """
        self.iteration = state["iteration"]


class StandardUpdater(Updater):
    """The usual updater. Each iteration reads a batch, computes the loss, and steps the optimizer.

    The model is called with the batch. A tuple is passed as positional arguments, and a dict as keyword
    arguments. The call must return the batch's mean loss, or a mapping with a "loss" entry.

    Args:
        iterator: An iterator, a `DataLoader` or the result of `acc.batches`. It can also be a dict of them by
            name, which must include "main".
        optimizer: The optimizer, or a dict of optimizers by name. The default step uses "main".
        model: The model, or a dict of models by name. The default step uses "main".
        converter: A function `(examples, device)` that turns a list of examples into a batch.
        device: A device name, a `torch.device` or an `Accelerator`, to which the models are moved. None
            trains where the model already is. Mixed precision is used only with an `Accelerator`.
        loss_func: A function to call with the batch instead of the model.
        accumulate: The number of batches whose gradients are averaged for one optimizer step.
        clip_norm: The maximum norm of the gradient. None turns clipping off.
        loss_weight: A function that takes the same arguments as the model, and returns the number that a
            hand-written mean was divided by, such as the count of tokens that are not padding. It is needed
            with `accumulate` or under `launch` if that number is not the batch size. `cross_entropy` and
            `nll_loss` need none.
        compile: On XLA, the step is traced once and then replayed where possible, as with `acc.compile`. True
            warns if the step cannot be replayed, and False traces it at every iteration. Other devices ignore
            this.
        auto_new_epoch: Has no effect, because PyTorch's optimizers do not count epochs. It is accepted so
            that Chainer programs run unchanged.

    Attributes:
        accelerator: The `Accelerator` that the updater trains with.

    Raises:
        TypeError: If `iterator` is not an iterator, or the model is passed in the optimizer's place. During
            training, also if the model does not return a single number.
        ValueError: If a dict is empty or `accumulate` is below 1. During training, also if `accumulate` is
            used with an optimizer that needs a closure, such as LBFGS.
        KeyError: If no iterator is named "main".

    Example:
        >>> import torch
        >>> from kit.trainer import iterators, training
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        >>> iterator = iterators.SerialIterator([([1.0], [3.0]), ([-1.0], [-3.0])], batch_size=2)
        >>> def loss(x, y):
        ...     return torch.nn.functional.mse_loss(model(x), y)
        >>> updater = training.StandardUpdater(iterator, optimizer, model, loss_func=loss)
        >>> updater.update()
        >>> updater.iteration, updater.epoch, round(model.weight.item(), 3)
        (1, 1, 3.0)
    """

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        model: Any,
        converter: ConverterFunction = concat_examples,
        device: Device = None,
        loss_func: Callable[..., Any] | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        loss_weight: Callable[..., Any] | None = None,
        compile: bool | None = None,
        auto_new_epoch: bool = True,
    ) -> None:
        self._iterators = as_iterators(iterator, repeat=True)
        self._optimizers, self._models = by_name(optimizer, "optimizer"), by_name(model, "model")
        self._check_arguments()
        self.converter, self.loss_func = converter, loss_func
        # These are private, because a subclass from a Chainer program may have its own `clip_norm` attribute.
        self._batches_per_step, self._clip_norm = require_count("accumulate", accumulate), clip_norm
        self._loss_weight = loss_weight
        self.iteration = self._batches_drawn = 0
        self._began_at: float | None = None

        main = self._models.get("main", next(iter(self._models.values())))
        self._runner = runner = BatchRunner.on(device, main)
        self.accelerator, self.device = runner.accelerator, runner.device_for(device)
        runner.replays = compile
        self._train_on, self._accumulate_on = (
            runner.replayed(runner.train_on),
            runner.replayed(runner.accumulate_on),
        )
        self._take_step, self._accumulator = (
            runner.replayed(self.accelerator.step),
            Accumulator(runner.strategy),
        )
        follow_main_process(self._iterators, runner.strategy.group)
        if device is not None or self.accelerator.process_count > 1:
            self._move_models()

    def _check_arguments(self) -> None:
        named(self._iterators, "main", "iterator")
        for source in self._iterators.values():
            if not hasattr(source, "__next__") and not hasattr(source, "next"):
                raise TypeError(
                    f"The updater needs an iterator or a DataLoader, not a {type(source).__name__}. Wrap a "
                    "data set in `iterators.SerialIterator(dataset, batch_size)`."
                )
        if any(isinstance(optimizer, nn.Module) for optimizer in self._optimizers.values()):
            raise TypeError(
                "A model was passed as the optimizer. The optimizer comes before the model: "
                "StandardUpdater(iterator, optimizer, model)."
            )

    def _move_models(self) -> None:
        models = [model for model in self._models.values() if isinstance(model, nn.Module)]
        self.accelerator.prepare(*models)
        for optimizer in self._optimizers.values():
            if self._runner.is_plain:
                # Do not call `prepare`, which may switch to a fused optimizer that rounds differently.
                follow_model(optimizer, self.accelerator.device, models)
            else:
                self.accelerator.prepare(optimizer)

    @property
    def epoch(self) -> int:
        """The number of epochs that the "main" iterator has completed."""
        return self._iterators["main"].epoch

    @property
    def epoch_detail(self) -> float:
        """The number of epochs so far, including the fraction of the current epoch."""
        return self._iterators["main"].epoch_detail

    @property
    def previous_epoch_detail(self) -> float | None:
        """The value of `epoch_detail` before the latest iteration, or None before the first."""
        return self._iterators["main"].previous_epoch_detail if self._began_at is None else self._began_at

    @property
    def is_new_epoch(self) -> bool:
        """True if the latest iteration completed an epoch."""
        return self._iterators["main"].is_new_epoch if self._began_at is None else self.epoch > self._began_at

    def get_iterator(self, name: str) -> Any:
        """Return one of the iterators. A `DataLoader` is returned wrapped in an iterator.

        Args:
            name: The iterator's name. A single iterator is named "main".

        Raises:
            KeyError: If no iterator has that name.
        """
        return named(self._iterators, name, "iterator")

    def get_all_optimizers(self) -> dict[str, Any]:
        return dict(self._optimizers)

    def get_all_models(self) -> dict[str, Any]:
        return dict(self._models)

    def finalize(self) -> None:
        finalize_all(self._iterators)

    def next_batch(self, name: str = "main") -> Any:
        """Read the next batch, for use in your own `update_core`.

        Args:
            name: The iterator to read from.

        Returns:
            The converted batch on the device. Under `launch`, it is this process's part of the batch.

        Raises:
            KeyError: If no iterator has that name.
        """
        iterator = self.get_iterator(name)
        self._batches_drawn += 1
        (batch,) = self._read_batches(iterator, key=self._batches_drawn)
        return self._runner.place_batch(batch, iterator, self.converter)

    def _read_batches(self, iterator: Any, count: int = 1, key: int = 0) -> list[Batch]:
        # Each process draws different random numbers here, so that their augmentations differ.
        with self._runner.strategy.randomness.apart(key=(self.iteration, key)):
            return [self._runner.read_batch(iterator, self.converter, self.device) for _ in range(count)]

    def update(self) -> None:
        update_core, self._batches_drawn = self.update_core, 0
        update_core()
        if getattr(update_core, "__func__", None) is not StandardUpdater.update_core:
            self._finish_custom_update()
        self.iteration += 1

    def _finish_custom_update(self) -> None:
        # A plain `optimizer.step()` does not execute XLA's graph, which would then grow at every step:
        # https://github.com/pytorch/xla/blob/v2.9.0/API_GUIDE.md#xla-tensors-are-lazy
        strategy = self._runner.strategy
        strategy.backend.sync()
        if strategy.group.size == 1:
            return
        if (rows := strategy.gatherer.trained) is None:
            warnings.warn(
                "This `update_core` trains on the whole batch in every process. To split the work, read "
                "batches with `self.next_batch()`, and call `self.accelerator.backward` and "
                "`self.accelerator.step`.",
                stacklevel=3,
            )
        elif is_reporting():
            mine = WeightedObservation(get_current_reporter().observation, rows.own, rows.own)
            report(merge_observations([mine], strategy.group))

    def update_core(self) -> None:
        """Perform the training step. Override this method for a custom step, such as that of a GAN.

        To run on every device and under `launch`, an override should read batches with `next_batch`, and use
        the `autocast`, `backward` and `step` methods of `self.accelerator`.

        Raises:
            KeyError: If the default step finds no model or no optimizer named "main".
        """
        optimizer, model = self._optimizers.get("main"), self._models.get("main")
        if optimizer is None or model is None:
            raise KeyError(
                'The default step needs a model and an optimizer named "main". Use that name, or override '
                "`update_core`."
            )
        ensure_training(model)
        optimizer.zero_grad()
        runner, iterator = self._runner, self._iterators["main"]
        if needs_closure(optimizer):
            self._step_with_closure(model, optimizer, iterator)
        elif self._batches_per_step > 1 or runner.strategy.group.size > 1:
            self._step_on_micro_batches(model, optimizer, iterator)
        else:
            batch = runner.read_batch(iterator, self.converter, self.device)
            data = runner.place_batch(batch, iterator, self.converter)
            self._train_on(model, self.loss_func, data, optimizer, self._clip_norm)

    def _step_with_closure(self, model: Any, optimizer: Any, iterator: Any) -> None:
        if self._batches_per_step > 1:
            raise ValueError(
                f"{type(optimizer).__name__} needs a closure, so it cannot accumulate gradients. Remove "
                "accumulate= and use a larger batch."
            )
        runner, (batch,) = self._runner, self._read_batches(iterator)
        observation = runner.new_observation(batch, self._loss_weight)
        weight = None if self._loss_weight is None else observation.loss_weight
        data = runner.place_batch(batch, iterator, self.converter)

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            observation.values.clear()
            with reporting_to(observation.values):
                loss = runner.batch_loss(model, self.loss_func, data)
            self.accelerator.backward(loss, weight=weight)
            return loss

        self.accelerator.step(optimizer, self._clip_norm, closure=closure)
        report(merge_observations([observation], runner.strategy.group))

    def _step_on_micro_batches(self, model: Any, optimizer: Any, iterator: Any) -> None:
        """Take one step on examples that are divided among accumulated batches, processes, or both."""
        runner, strategy, count = self._runner, self._runner.strategy, self._batches_per_step
        self._began_at = iterator.epoch_detail if count > 1 else None
        batches = self._read_batches(iterator, count)
        observations = [runner.new_observation(batch, self._loss_weight) for batch in batches]
        weights: list[float] = [batch.rows.total for batch in batches]
        own_weights: list[float | None] = [None] * count
        if self._loss_weight is not None:
            everyone = strategy.group.gather_objects([each.loss_weight for each in observations])
            summed = [float(sum(shares)) for shares in zip(*everyone, strict=True)]
            weights = summed if any(summed) else weights
            # In one process the value does not matter, and a new one would make XLA trace the step again.
            own_weights = [each.loss_weight if strategy.group.size > 1 else 1 for each in observations]

        def run_batch(at: int, plan: Plan) -> Outcome:
            # Execute one graph for each batch. Otherwise XLA could keep the activations of all batches in
            # memory at once.
            strategy.backend.sync_if_traced()
            data = runner.place_batch(batches[at], iterator, self.converter)
            with (
                strategy.randomness.own_masks(self.iteration * count + at),
                reporting_to(observations[at].values),
            ):
                outcome: Outcome = self._accumulate_on(model, self.loss_func, data, optimizer, plan)
            return outcome

        outcomes = self._accumulator.run(run_batch, weights, own_weights, model, optimizer)
        self._take_step(optimizer, self._clip_norm)
        for at, outcome in enumerate(outcomes):
            if outcome.own_divisor is not None:
                observations[at] = observations[at]._replace(loss_weight=outcome.own_divisor)
        report(merge_observations(observations, strategy.group))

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
