"""Evaluate a model on a whole dataset, counting every example exactly once."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kit.display import Dashboard
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.pytorch.launching.group import current_group
from kit.pytorch.modes import evaluating
from kit.pytorch.resuming.plain import restore, state_of
from kit.rehearsal import max_steps
from kit.trainer.dataset.convert import Converter, Device, as_device, concat_examples
from kit.trainer.iterators.loader import LoaderIterator, as_iterator
from kit.trainer.iterators.serial import SerialIterator
from kit.trainer.reporter import Reporter, is_reporting, observe_models, report, report_scope
from kit.trainer.summary import DictSummary, merged
from kit.trainer.training._feeder import Feeder, by_name, device_of, is_on, named
from kit.trainer.training._parts import Part
from kit.trainer.training._replay import evaluate_on, replayed
from kit.trainer.training.extension import EACH_EPOCH, PRIORITY_WRITER, Extension
from kit.trainer.training.extensions._predictions import Predictions

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


def _one_pass(source: Any) -> Any:
    if isinstance(source, SerialIterator) and source.repeat:
        return SerialIterator(source.dataset, source.batch_size, repeat=False, shuffle=False)
    if hasattr(source, "reset"):
        source.reset()
        return source
    return iter(copy.copy(source))


def _count_batches(iterator: Any) -> int | None:
    if isinstance(iterator, SerialIterator):
        return math.ceil(len(iterator.dataset) / iterator.batch_size)
    return iterator.source.stated_length() if isinstance(iterator, LoaderIterator) else None


class Evaluator(Extension):
    """An extension that evaluates a model on a dataset, by default after each epoch.

    It calls the model on every batch, in evaluation mode and without gradients. It averages the values that
    the model reports over all examples, and reports the means under keys such as `validation/main/loss`. If
    the model reports nothing but returns a loss, that loss is used. You can also call an Evaluator directly,
    which returns the means.

    Args:
        iterator: An iterator with `repeat=False`, a `DataLoader` or the result of `acc.batches`. It can also
            be a dict of them by name, of which "main" is evaluated.
        target: The model, or a dict of models by name, of which "main" is called.
        converter: A function `(examples, device)` that turns a list of examples into a batch.
        device: A device name, a `torch.device` or an `Accelerator`. None evaluates where the model is, using
            the trainer's `Accelerator` if that has the same device.
        eval_hook: A function that is called with the Evaluator before each evaluation.
        eval_func: A function to call with each batch instead of the model.
        progress_bar: Whether to show the progress of each evaluation.
        metrics: A dict from names to functions `(predictions, labels)`, for metrics such as AUC that need the
            whole dataset at once. The functions receive CPU tensors. The predictions are what the model
            reports as "prediction", or otherwise what it returns.
        loss_weight: The same function as the `loss_weight` of `StandardUpdater`.

    Raises:
        TypeError: If `iterator` is a `Dataset` instead of an iterator.
        ValueError: If a dict is empty. During evaluation, also if `device` differs from the device that the
            model trains on, or `metrics` are given and there is not one prediction for each example.

    Example:
        >>> import torch
        >>> from kit.trainer import iterators, report, training
        >>> class IsPositive(torch.nn.Module):
        ...     def forward(self, x, y):
        ...         report({"accuracy": ((x > 0) == y).float().mean()}, self)
        >>> examples = [(2.0, 1), (-1.0, 0), (3.0, 1), (0.5, 0)]
        >>> iterator = iterators.SerialIterator(examples, 3, repeat=False, shuffle=False)
        >>> means = training.extensions.Evaluator(iterator, IsPositive())()
        >>> float(means["main/accuracy"])
        0.75
    """

    trigger = EACH_EPOCH
    priority = PRIORITY_WRITER
    default_name = "validation"

    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Converter = concat_examples,
        device: Device = None,
        eval_hook: Callable[[Evaluator], Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        progress_bar: bool = False,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        loss_weight: Callable[..., Any] | None = None,
    ) -> None:
        sources = by_name(iterator, "iterator")
        self._iterators = {name: as_iterator(source, repeat=False) for name, source in sources.items()}
        self._targets = by_name(target, "target")
        self.converter, self.eval_hook, self.eval_func = converter, eval_hook, eval_func
        self.device = as_device(device)
        self._metrics, self._loss_weight = dict(metrics or {}), loss_weight
        self._accelerator = device if isinstance(device, Accelerator) else None
        self._progress_bar = progress_bar
        self._feeder: Feeder | None = None
        self._moment: tuple[int, ...] = ()  # This key seeds each process's random numbers.
        for name, source in self._iterators.items():
            if isinstance(source, torch.utils.data.Dataset):
                raise TypeError(
                    "The Evaluator needs an iterator or a DataLoader, not a Dataset. Wrap the dataset: "
                    "SerialIterator(dataset, 256, repeat=False, shuffle=False)."
                )
            if getattr(source, "repeat", False):
                warnings.warn(
                    f"The Evaluator's iterator {name!r} repeats, but an evaluation reads the data once. "
                    "Create the iterator with repeat=False.",
                    stacklevel=2,
                )

    def get_iterator(self, name: str) -> Any:
        """Return one of the iterators.

        Args:
            name: The iterator's name. A single iterator is named "main".

        Raises:
            KeyError: If no iterator has that name.
        """
        return named(self._iterators, name, "iterator")

    def get_all_iterators(self) -> dict[str, Any]:
        """Return a dict of the iterators by name."""
        return dict(self._iterators)

    def get_target(self, name: str) -> Any:
        """Return one of the models.

        Args:
            name: The model's name. A single model is named "main".

        Raises:
            KeyError: If no model has that name.
        """
        return named(self._targets, name, "target")

    def get_all_targets(self) -> dict[str, Any]:
        """Return a dict of the models by name."""
        return dict(self._targets)

    def _models(self) -> list[nn.Module]:
        return [target for target in self._targets.values() if isinstance(target, nn.Module)]

    def _connect(self, trainer: Loop | None) -> Feeder:
        if self._feeder is not None:
            return self._feeder
        asked = self.device
        wanted = asked or next(filter(None, map(device_of, self._models())), None)
        training = getattr(getattr(trainer, "updater", None), "_feeder", None)
        if (
            self._accelerator is None
            and isinstance(training, Feeder)
            and is_on(wanted, training.accelerator.device)
        ):
            feeder = Feeder(training.accelerator, plain=training.plain or asked is not None)
        else:
            feeder = Feeder.on(self._accelerator or wanted, None)
        trained = [*trainer.updater.get_all_models().values()] if trainer else []
        for model in self._models():
            if asked is not None and not is_on(device_of(model), feeder.accelerator.device):
                if any(model is other for other in trained):
                    raise ValueError(
                        f"The model trains on {device_of(model)}, so it cannot be evaluated on {asked}. "
                        "Remove the Evaluator's device argument."
                    )
                feeder.accelerator.prepare(model)
        for iterator in self._iterators.values():
            feeder.adopt(iterator)
        if isinstance(training, Feeder) and training.replays is False:
            feeder.replays = False
        self._feeder, self.device = feeder, feeder.device_for(asked)
        self._evaluate_on = replayed(feeder, evaluate_on)
        return feeder

    def _reporter(self) -> Reporter:
        own = Reporter()
        observe_models(own, self._targets, self._prefix())
        return own

    def _prefix(self) -> str:
        return "" if self.name is None else f"{self.name}/"

    def __call__(self, trainer: Loop | None = None) -> dict[str, Any]:
        self._connect(trainer)
        self._moment = (trainer.updater.iteration, -1) if trainer else ()
        with self._reporter(), evaluating(*self._models()):
            result = self.evaluate()
        report(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        """Run one pass over the "main" iterator. Override this method for a custom evaluation.

        Returns:
            A dict with the mean of each reported value and the result of each function in `metrics`.
        """
        feeder = self._connect(None)
        summary, predictions = DictSummary(), Predictions(feeder.accelerator)
        with ExitStack() as stack:
            if not is_reporting():
                stack.enter_context(self._reporter())
            stack.enter_context(evaluating(*self._models()))
            if self.eval_hook is not None:
                self.eval_hook(self)
            stack.enter_context(feeder.apart(*self._moment))
            # A metric such as the area under the ROC curve may be undefined on a rehearsal's few batches.
            for part, batch in islice(self._batches(feeder, stack), None if self._metrics else max_steps()):
                output = self._observe(feeder, batch, part.observation)
                if self._metrics:
                    reported = (
                        v for k, v in part.observation.items() if k.rpartition("/")[2] == "prediction"
                    )
                    predictions.add(next(reported, output), batch, max(part.rows, 1))
                feeder.accelerator._strategy.backend.sync_if_traced()
                predictions.make_room()
                summary.add(part.weighted())
        result = merged(current_group().gather_objects(summary.state_dict())).compute_mean()
        if self._metrics and (columns := predictions.whole()):
            for name, metric in self._metrics.items():
                result[f"{self._prefix()}main/{name}"] = float(metric(*columns))
        return result

    def _observe(self, feeder: Feeder, batch: Any, observation: dict[str, Any]) -> Any:
        target = self._targets.get("main")
        function = self.get_target("main") if self.eval_func is None else self.eval_func
        with report_scope(observation):
            return self._evaluate_on(feeder, target, function, batch, bool(self._metrics))

    def _needs_all_processes(self, trainer: Loop) -> bool:
        return True

    def _batches(self, feeder: Feeder, stack: ExitStack) -> Iterator[tuple[Part, Any]]:
        """Yield a `Part` that holds the weights of this process's part of each batch, and its data."""
        iterator = _one_pass(self.get_iterator("main"))
        board = None
        if self._progress_bar and feeder.accelerator.is_main:
            title = self.name or self.default_name
            board = stack.enter_context(Dashboard(_count_batches(iterator), title, compiles=False))
        while True:
            try:
                batch = feeder.take(iterator, self.converter, self.device)
            except StopIteration:
                return
            part = Part({}, batch.rows.own, feeder.loss_weight(self._loss_weight, batch))
            yield part, feeder.place(batch, iterator, self.converter)
            if board:
                board.advance(batch.rows.total)
            if getattr(iterator, "repeat", False) and iterator.is_new_epoch:
                return

    def finalize(self) -> None:
        for iterator in self._iterators.values():
            if hasattr(iterator, "finalize"):
                iterator.finalize()

    def state_dict(self) -> dict[str, Any]:
        return {"iterators": {name: state_of(iterator) for name, iterator in self._iterators.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, iterator in self._iterators.items():
            # Only the random state matters here. A change of validation data must not prevent resuming.
            with suppress(KitError):
                restore(iterator, state["iterators"].get(name))
