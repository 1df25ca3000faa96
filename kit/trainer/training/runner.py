"""Read a batch, move it to the device and run a model on it. The updater and the Evaluator share this."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from kit.pytorch import Accelerator
from kit.pytorch.accumulation import Outcome, Plan, add_gradients
from kit.pytorch.batching.calling import Caller, loss_of
from kit.pytorch.batching.dispatcher import report_wait
from kit.pytorch.batching.rows import Batch, Counted, Layout, collate_and_count, recount
from kit.pytorch.strategy import Strategy
from kit.trainer.dataset.convert import Collated, ConverterFunction, Device, as_device, concat_examples
from kit.trainer.iterators.adapters import CustomIterator, LoaderIterator
from kit.trainer.reporter import get_current_reporter, is_reporting, report_loss, reporting_to
from kit.trainer.summary import WeightedObservation, is_scalar

_CPU = torch.device("cpu")


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def plain_accelerator(device: torch.device = _CPU) -> Accelerator:
    """Return an Accelerator that does not change results: it uses float32 and sets no seeds."""
    return Accelerator(device, "fp32", seed=None)


def _is_collator(converter: ConverterFunction) -> bool:
    """Return whether this is a Hugging Face data collator, which takes no device argument."""
    return hasattr(converter, "return_tensors")


class BatchRunner:
    """`is_plain` says that the user gave a device or none, instead of an Accelerator."""

    def __init__(self, accelerator: Accelerator, *, is_plain: bool) -> None:
        self.accelerator, self.is_plain = accelerator, is_plain
        self.strategy: Strategy = accelerator._strategy
        self.replays: bool | None = None  # The updater's `compile` argument.
        self._is_split = accelerator.device_count > 1
        self._moves = self._is_split or accelerator.device.type != "cpu"
        self._layout = Layout()
        self._callers: dict[str, Caller] = {}
        self._has_placed = False

    @classmethod
    def on(cls, device: Device, model: Any = None) -> BatchRunner:
        if isinstance(device, Accelerator):
            return cls(device, is_plain=False)
        return cls(plain_accelerator(as_device(device) or device_of(model) or _CPU), is_plain=True)

    def device_for(self, asked: Device) -> torch.device | None:
        """Return the device to pass to a converter. It is None on a CPU if the user named no device."""
        device = self.strategy.device
        return None if asked is None and device.type == "cpu" else device

    def read_batch(self, iterator: Any, converter: ConverterFunction, device: torch.device | None) -> Batch:
        """Return this process's share of the next batch, after conversion."""
        asked = time.perf_counter()
        if not getattr(iterator, "_loads_shares", False):
            iterator = CustomIterator(iterator, self._layout)
        batch: Batch = iterator._next_share(self.strategy.group, self._with_device(converter, device))
        if isinstance(batch.data, Counted):
            batch = recount(batch, self.strategy.group)
        report_wait(asked)
        return batch

    def _with_device(self, converter: ConverterFunction, device: torch.device | None) -> Callable[[Any], Any]:
        if converter is concat_examples or _is_collator(converter):
            return converter

        def convert(examples: Any) -> Any:
            batch = converter(examples, _CPU if self._is_split else device)
            return tuple(batch) if isinstance(batch, Collated) else batch

        def convert_and_count(examples: Any) -> Any:
            if not isinstance(examples, list) or isinstance(examples, Collated):
                return convert(examples)
            return collate_and_count(convert, self.strategy.group.size > 1, examples)

        return convert_and_count

    def place_batch(self, batch: Batch, iterator: Any, converter: ConverterFunction) -> Any:
        """Move the batch's data to the device and return it."""
        scale = isinstance(iterator, LoaderIterator) and iterator.source.scales_images
        if not self._has_placed:
            self._has_placed = True
            self.strategy.dispatcher.note_images(batch.data, scale)
        # A custom converter from a Chainer program may leave some tensors on the CPU on purpose.
        is_custom = converter is not concat_examples and not _is_collator(converter)
        is_placed = is_custom and self.is_plain and not self._is_split
        return self.strategy.dispatcher.deliver(batch, scale, self._moves and not is_placed)

    def new_observation(self, batch: Batch, loss_weight: Callable[..., Any] | None) -> WeightedObservation:
        """Compute the loss's weight from the batch on the CPU, so that nothing waits for the device."""
        rows = batch.rows.own
        if loss_weight is None or not rows:
            return WeightedObservation({}, rows, rows)
        return WeightedObservation({}, rows, float(self._call("loss_weight", loss_weight, batch.data)))

    def _call(self, role: str, function: Callable[..., Any], batch: Any) -> Any:
        if (caller := self._callers.get(role)) is None or caller.function != function:
            caller = self._callers[role] = Caller(function)
        return caller(batch)

    def batch_loss(self, model: Any, loss_func: Any, batch: Any) -> torch.Tensor:
        with self.accelerator.autocast():
            output = self._call("loss", model if loss_func is None else loss_func, batch)
        loss = output if type(output) is torch.Tensor else loss_of(output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
            raise TypeError(
                f"The model must return the batch's loss as one number, but returned {got}. Wrap the model "
                "in a module that computes the loss, or pass loss_func= to the updater."
            )
        if loss is not output:
            report_loss(loss, model)
        return loss

    def train_on(
        self, model: Any, loss_func: Any, batch: Any, optimizer: Any, clip_norm: float | None
    ) -> None:
        self.accelerator.backward(self.batch_loss(model, loss_func, batch))
        self.accelerator.step(optimizer, clip_norm)

    def accumulate_on(self, model: Any, loss_func: Any, batch: Any, optimizer: Any, plan: Plan) -> Outcome:
        return add_gradients(self.strategy, self.batch_loss(model, loss_func, batch), optimizer, plan)

    def evaluate_on(self, target: Any, function: Any, batch: Any, keeps_output: bool) -> Any:
        # Rounding scores to bf16 creates ties, which would change a ranking metric such as AUC.
        precision = nullcontext() if keeps_output or self.is_plain else self.accelerator.autocast()
        with torch.no_grad(), precision:
            output = self._call("evaluation", function, batch)
            loss = loss_of(output)
            if is_scalar(loss) and (loss is not output or not get_current_reporter().observation):
                report_loss(loss, target)
        return output if keeps_output else None

    def replayed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a step such as `train_on`, so that XLA traces it once and then replays it.

        A replay checks its arguments for changes, so these steps receive all that they use, but not the
        updater, whose counters change at every step. It runs no Python code, so the values that a step
        reports become outputs of its graph, and the wrapper reports them after each call.
        """
        if self.replays is False or not self.strategy.backend.lazy:
            return step

        # Whether a reporter is active is an argument, so that a change leads to a new trace.
        def with_reports(_is_reporting: bool, *arguments: Any) -> Any:
            observation: dict[str, Any] = {}
            with reporting_to(observation):
                return step(*arguments), observation

        with_reports.__name__ = "StandardUpdater.update_core"
        compiled = self.strategy.replayed(with_reports, warns=bool(self.replays))

        def call(*arguments: Any) -> Any:
            result, observation = compiled(is_reporting(), *arguments)
            if observation:
                get_current_reporter().observation.update(observation)
            return result

        return call
