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

from kit import rehearsal
from kit.display import Dashboard
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.pytorch.batching.calling import labels_of
from kit.pytorch.modes import evaluating
from kit.pytorch.nested import fields_of, to_cpu
from kit.pytorch.resuming.plain import restore, state_of
from kit.trainer._checks import by_name, named
from kit.trainer.dataset.convert import ConverterFunction, Device, as_device, concat_examples
from kit.trainer.iterators.adapters import LoaderIterator, as_iterators, finalize_all, follow_main_process
from kit.trainer.iterators.serial import SerialIterator
from kit.trainer.reporter import Reporter, is_reporting, observe_models, report, report_scope
from kit.trainer.summary import DictSummary, WeightedObservation, merge_summaries
from kit.trainer.training.extension import PRIORITY_WRITER, Extension
from kit.trainer.training.runner import BatchRunner, device_of
from kit.trainer.training.trigger import EACH_EPOCH

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

_MOST_UNREAD = 64


def _is_on(place: torch.device | None, device: torch.device) -> bool:
    """None, the place of a model without weights, matches every device. "cuda" matches every GPU index."""
    if place is None:
        return True
    return place.type == device.type and (place.index == device.index or None in (place.index, device.index))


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


def _metric_arguments(output: Any, batch: Any, rows: int) -> tuple[torch.Tensor, ...]:
    fields = fields_of(output) or {}
    if isinstance(output, Mapping) or fields.keys() & {"loss", "logits"}:
        scores = (value for value in fields.values() if torch.is_tensor(value) and value.ndim)
        output = fields.get("logits", next(scores, None))
    if not isinstance(output, tuple) and (labels := labels_of(batch)) is not None:
        output = (output, labels)
    columns = output if isinstance(output, tuple) else (output,)
    if not all(torch.is_tensor(column) and column.ndim and len(column) == rows for column in columns):
        raise ValueError(
            f"Metrics need a prediction for each of the batch's {rows} examples. Call "
            '`report({"prediction": scores}, self)` in the model, or pass an eval_func that returns '
            "either the scores or a tuple of all the metric's arguments."
        )
    return tuple(column.detach() for column in columns)


class _Predictions:
    """Collects the predictions for a whole dataset, for metrics that cannot be averaged over batches."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._read: list[tuple[torch.Tensor, ...]] = []
        self._unread: list[tuple[torch.Tensor, ...]] = []

    def add(self, observation: WeightedObservation, output: Any, batch: Any) -> None:
        reported = (
            each for key, each in observation.values.items() if key.rpartition("/")[2] == "prediction"
        )
        arguments = _metric_arguments(next(reported, output), batch, max(observation.rows, 1))
        self._unread.append(self._accelerator.gather(arguments))

    def make_room(self) -> None:
        if len(self._unread) >= _MOST_UNREAD:
            self._read += to_cpu(self._unread)
            self._unread = []

    def whole(self) -> list[torch.Tensor]:
        """Return each metric argument for all batches and processes, in the iterator's order."""
        columns = [torch.cat(column) for column in zip(*self._read, *to_cpu(self._unread), strict=True)]
        # Metrics often use NumPy or scikit-learn, which do not support bf16.
        return [c.float() if c.dtype in (torch.bfloat16, torch.float16) else c for c in columns]


class Evaluator(Extension):
    """An extension that evaluates a model on a dataset, by default after each epoch.

    It calls the model on every batch, in evaluation mode and without gradients. It averages the values that
    the model reports over all examples, and reports the means under keys such as `validation/main/loss`. If
    the model reports nothing but returns a loss, that loss is used. You can also call an Evaluator directly,
    which returns the means.

    Args:
        iterator: An iterator with `repeat=False`, a `DataLoader` or the result of `acc.batches`. It can also
            be a dict of them by name, of which "main" is evaluated.
        target: The model, or a dict of models by name, of which "main" is called. With `eval_func`, the dict
            may be empty. Only these models are put in evaluation mode.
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
        ValueError: If there is no iterator, or nothing to call. During evaluation, also if `device` differs
            from the device that the model trains on, or `metrics` are given and there is not one prediction
            for each example.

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
        converter: ConverterFunction = concat_examples,
        device: Device = None,
        eval_hook: Callable[[Evaluator], Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        progress_bar: bool = False,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        loss_weight: Callable[..., Any] | None = None,
    ) -> None:
        self._iterators = as_iterators(iterator, repeat=False)
        calls_target = eval_func is None and type(self).evaluate is Evaluator.evaluate
        is_empty = isinstance(target, Mapping) and not target
        self._targets = {} if is_empty and not calls_target else by_name(target, "target")
        self.converter, self.eval_hook, self.eval_func = converter, eval_hook, eval_func
        self.device = as_device(device)
        self._metrics, self._loss_weight = dict(metrics or {}), loss_weight
        self._accelerator = device if isinstance(device, Accelerator) else None
        self._progress_bar = progress_bar
        self._runner: BatchRunner | None = None
        self._seed_key: tuple[int, ...] = ()  # This seeds each process's random numbers.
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

    def _connect(self, trainer: Trainer | None) -> BatchRunner:
        """On the first call, choose the Accelerator and move the models to its device."""
        if self._runner is not None:
            return self._runner
        asked = self.device
        wanted = asked or next(filter(None, map(device_of, self._models())), None)
        training = getattr(trainer.updater, "_runner", None) if trainer else None
        if not isinstance(training, BatchRunner):  # A custom updater has none.
            training = None
        if training and self._accelerator is None and _is_on(wanted, training.strategy.device):
            runner = BatchRunner(training.accelerator, is_plain=training.is_plain or asked is not None)
        else:
            runner = BatchRunner.on(self._accelerator or wanted)
        if training and training.replays is False:
            runner.replays = False
        trained = [*trainer.updater.get_all_models().values()] if trainer else []
        for model in self._models():
            if asked is not None and not _is_on(device_of(model), runner.strategy.device):
                if any(model is other for other in trained):
                    raise ValueError(
                        f"The model trains on {device_of(model)}, so it cannot be evaluated on {asked}. "
                        "Remove the Evaluator's device argument."
                    )
                runner.accelerator.prepare(model)
        follow_main_process(self._iterators, runner.strategy.group)
        self._runner, self.device = runner, runner.device_for(asked)
        self._evaluate_on = runner.replayed(runner.evaluate_on)
        return runner

    def _reporter(self) -> Reporter:
        own = Reporter()
        observe_models(own, self._targets, self._prefix())
        return own

    def _prefix(self) -> str:
        return "" if self.name is None else f"{self.name}/"

    def __call__(self, trainer: Trainer | None = None) -> dict[str, Any]:
        self._connect(trainer)
        self._seed_key = (trainer.updater.iteration, -1) if trainer else ()
        with self._reporter(), evaluating(*self._models()):
            result = self.evaluate()
        report(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        """Run one pass over the "main" iterator. Override this method for a custom evaluation.

        Returns:
            A dict with the mean of each reported value and the result of each function in `metrics`.
        """
        runner = self._connect(None)
        summary, predictions = DictSummary(), _Predictions(runner.accelerator)
        # A metric such as the area under the ROC curve may be undefined on a rehearsal's few batches.
        limit = None if self._metrics else rehearsal.max_steps()
        with ExitStack() as stack:
            if not is_reporting():
                stack.enter_context(self._reporter())
            stack.enter_context(evaluating(*self._models()))
            if self.eval_hook is not None:
                self.eval_hook(self)
            stack.enter_context(runner.strategy.randomness.apart(key=self._seed_key))
            for observation, batch in islice(self._batches(runner, stack), limit):
                function = self.get_target("main") if self.eval_func is None else self.eval_func
                with report_scope(observation.values):
                    output = self._evaluate_on(
                        self._targets.get("main"), function, batch, bool(self._metrics)
                    )
                if self._metrics:
                    predictions.add(observation, output, batch)
                runner.strategy.backend.sync_if_traced()
                predictions.make_room()
                summary.add(observation.pairs())
        result = merge_summaries(runner.strategy.group.gather_objects(summary.state_dict())).compute_mean()
        if self._metrics and (columns := predictions.whole()):
            for name, metric in self._metrics.items():
                result[f"{self._prefix()}main/{name}"] = float(metric(*columns))
        return result

    def _needs_all_processes(self, trainer: Trainer) -> bool:
        return True

    def _batches(self, runner: BatchRunner, stack: ExitStack) -> Iterator[tuple[WeightedObservation, Any]]:
        """Yield an empty observation for this process's share of each batch, and its data on the device."""
        iterator = _one_pass(self.get_iterator("main"))
        board = None
        if self._progress_bar and runner.accelerator.is_main:
            title = self.name or self.default_name
            board = stack.enter_context(Dashboard(_count_batches(iterator), title, compiles=False))
        while True:
            try:
                batch = runner.read_batch(iterator, self.converter, self.device)
            except StopIteration:
                return
            observation = runner.new_observation(batch, self._loss_weight)
            yield observation, runner.place_batch(batch, iterator, self.converter)
            if board:
                board.advance(batch.rows.total)
            if getattr(iterator, "repeat", False) and iterator.is_new_epoch:
                return

    def finalize(self) -> None:
        finalize_all(self._iterators)

    def state_dict(self) -> dict[str, Any]:
        return {"iterators": {name: state_of(iterator) for name, iterator in self._iterators.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, iterator in self._iterators.items():
            # Only the random state matters here. A change of validation data must not prevent resuming.
            with suppress(KitError):
                restore(iterator, state["iterators"].get(name))
