"""Take a batch from an iterator, convert it and pass it to a model. The updater and Evaluator share this."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import nn

from kit.pytorch import Accelerator
from kit.pytorch.batching.calling import Caller
from kit.pytorch.batching.dispatcher import report_wait
from kit.pytorch.batching.rows import Batch, Layout, Rows
from kit.pytorch.randomness import together
from kit.trainer.dataset.convert import Collated, Converter, Device, as_device, concat_examples
from kit.trainer.iterators.loader import LoaderIterator
from kit.trainer.iterators.serial import SerialIterator
from kit.trainer.reporter import get_current_reporter, is_reporting

_CPU = torch.device("cpu")


def by_name(given: Any, what: str) -> dict[str, Any]:
    named = dict(given) if isinstance(given, Mapping) else {"main": given}
    if not named:
        raise ValueError(f'The dict of {what}s is empty. Add one under the key "main".')
    return named


def named(things: Mapping[str, Any], name: str, what: str) -> Any:
    if name not in things:
        raise KeyError(f"There is no {what} named {name!r}. The available names are {list(things)}.")
    return things[name]


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def is_on(place: torch.device | None, device: torch.device) -> bool:
    """Return whether `place` matches `device`.

    None, the place of a model without weights, matches every device. "cuda" matches every GPU index.
    """
    if place is None:
        return True
    return place.type == device.type and (place.index == device.index or None in (place.index, device.index))


def plain_accelerator(device: torch.device) -> Accelerator:
    """Return an Accelerator that does not change results: it uses float32 and sets no seeds."""
    return Accelerator(device, "fp32", seed=None)


def report_loss(loss: Any, model: Any) -> None:
    """Report the loss that a model returned, unless the model has already reported a "loss" itself."""
    if is_reporting() and id(model) in (reporter := get_current_reporter())._observers:
        reported = dict(reporter.observation)
        reporter.report({"loss": loss}, model)
        reporter.observation.update(reported)


def _is_collator(converter: Converter) -> bool:
    """Return whether this is a Hugging Face data collator, which takes no device argument."""
    return hasattr(converter, "return_tensors")


class Feeder:
    def __init__(self, accelerator: Accelerator, *, plain: bool) -> None:
        self.accelerator = accelerator
        self.plain = plain
        self.replays: bool | None = None  # The updater's `compile` argument.
        self._split = accelerator.device_count > 1
        self._moves = self._split or accelerator.device.type != "cpu"
        self.strategy, self.group = accelerator._strategy, accelerator._strategy.group
        self._layout = Layout()
        self._callers: dict[str, Caller] = {}
        self._has_placed = False
        # The last iterator and dataset for which `can_slice` was true. Checking at every step would be slow.
        self._sliced: tuple[Any, Any] = (None, None)

    @classmethod
    def on(cls, device: Device, model: Any) -> Feeder:
        if isinstance(device, Accelerator):
            return cls(device, plain=False)
        return cls(plain_accelerator(as_device(device) or device_of(model) or _CPU), plain=True)

    def device_for(self, asked: Device) -> torch.device | None:
        """Return the device to pass to a converter. It is None on a CPU if the user named no device."""
        device = self.accelerator.device
        return None if asked is None and device.type == "cpu" else device

    def adopt(self, iterator: Any) -> None:
        if self.accelerator.process_count > 1 and hasattr(iterator, "follow_main_process"):
            iterator.follow_main_process(self.accelerator.broadcast)

    def apart(self, *key: int) -> AbstractContextManager[None]:
        """In this block, each process draws different random numbers, so that augmentations differ."""
        return self.strategy.randomness.apart(key=key)

    def take(self, iterator: Any, converter: Converter, device: torch.device | None) -> Batch:
        """Return this process's part of the next batch, after conversion."""
        asked = time.perf_counter()
        batch = self._take(iterator, converter, device)
        report_wait(asked)
        return batch

    def _take(self, iterator: Any, converter: Converter, device: torch.device | None) -> Batch:
        group = self.group
        if converter is concat_examples and isinstance(iterator, SerialIterator):
            if iterator.dataset is self._sliced[1] and iterator is self._sliced[0]:
                return iterator._slice_share(group)
            if iterator.can_slice():
                self._sliced = (iterator, iterator.dataset)
                return iterator._slice_share(group)
        if isinstance(iterator, SerialIterator | LoaderIterator) and iterator._gives_shares:
            examples, rows = iterator._next_share(group)
            return Batch(self._convert(examples, converter, device), rows)
        with together():
            examples = iterator.next() if hasattr(iterator, "next") else next(iterator)
        if isinstance(examples, list) and not isinstance(examples, Collated):
            rows = Rows.of(len(examples), group)
            mine = examples if group.size == 1 else examples[rows.share]
            return Batch(self._convert(mine, converter, device), rows)
        return self._layout.cut(self._convert(examples, converter, device), group)

    def _convert(self, examples: Any, converter: Converter, device: torch.device | None) -> Any:
        if converter is concat_examples:
            return concat_examples(examples)
        if _is_collator(converter):
            return cast(Any, converter)(examples)
        batch = converter(examples, _CPU if self._split else device)
        return tuple(batch) if isinstance(batch, Collated) else batch

    def place(self, batch: Batch, iterator: Any, converter: Converter) -> Any:
        """Move the batch's data to the device and return it."""
        scale = isinstance(iterator, LoaderIterator) and iterator.source.scales_images
        if not self._has_placed:
            self._has_placed = True
            self.strategy.dispatcher.note_images(batch.data, scale)
        # A custom converter from a Chainer program may leave some tensors on the CPU on purpose.
        places_itself = converter is not concat_examples and not _is_collator(converter)
        stays = not self._moves or (self.plain and not self._split and places_itself)
        return self.strategy.dispatcher.deliver(batch, scale, not stays)

    def call(self, role: str, function: Callable[..., Any], batch: Any) -> Any:
        if (caller := self._callers.get(role)) is None or caller.function != function:
            caller = self._callers[role] = Caller(function)
        return caller(batch)

    def loss_weight(self, function: Callable[..., Any] | None, batch: Batch) -> float:
        """Compute the loss's weight from the batch on the CPU, so that nothing waits for the device."""
        if function is None or not batch.rows.own:
            return batch.rows.own
        return float(self.call("loss_weight", function, batch.data))
