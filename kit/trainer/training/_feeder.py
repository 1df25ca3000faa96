"""The way of a batch from an iterator into a model, which the updater and the Evaluator share."""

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
from kit.pytorch.batching.rows import Batch, Rows
from kit.pytorch.profiling.profile import active_profiles
from kit.pytorch.randomness import together
from kit.trainer.dataset.convert import Collated, Converter, Device, as_device, concat_examples
from kit.trainer.iterators.loader import LoaderIterator
from kit.trainer.iterators.serial import SerialIterator
from kit.trainer.reporter import get_current_reporter, is_reporting

_CPU = torch.device("cpu")


def by_name(given: Any, what: str) -> dict[str, Any]:
    named = dict(given) if isinstance(given, Mapping) else {"main": given}
    if not named:
        raise ValueError(f'The dict of {what}s is empty. It needs one under "main".')
    return named


def named(things: Mapping[str, Any], name: str, what: str) -> Any:
    if name not in things:
        raise KeyError(f"There is no {what} named {name!r}, only {list(things)}.")
    return things[name]


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def is_on(place: torch.device | None, device: torch.device) -> bool:
    """None, as for a model without weights, is anywhere; and "cuda" is any of "cuda:0" and the rest."""
    if place is None:
        return True
    return place.type == device.type and (place.index == device.index or None in (place.index, device.index))


def plain_accelerator(device: torch.device) -> Accelerator:
    """One that changes no result: float32, and the generators as the program seeded them."""
    return Accelerator(device, "fp32", seed=None)


def report_loss(loss: Any, model: Any) -> None:
    """For a model that only returns its loss. What it has reported under that name stays."""
    if is_reporting() and id(model) in (reporter := get_current_reporter())._observers:
        reported = dict(reporter.observation)
        reporter.report({"loss": loss}, model)
        reporter.observation.update(reported)


def _is_collator(converter: Converter) -> bool:
    """Hugging Face's take no device."""
    return hasattr(converter, "return_tensors")


class Feeder:
    def __init__(self, accelerator: Accelerator, *, plain: bool) -> None:
        self.accelerator = accelerator
        self.plain = plain
        self.replays: bool | None = None  # The updater's `compile`.
        self._split = accelerator.device_count > 1
        self._moves = self._split or accelerator.device.type != "cpu"
        self._feed, self.group = accelerator._feed, accelerator._group
        self._callers: dict[str, Caller] = {}
        self._has_placed = False
        self._sliced: tuple[Any, Any] = (None, None)  # Asking `can_slice` at each step would cost time.

    @classmethod
    def on(cls, device: Device, model: Any) -> Feeder:
        if isinstance(device, Accelerator):
            return cls(device, plain=False)
        return cls(plain_accelerator(as_device(device) or device_of(model) or _CPU), plain=True)

    def device_for(self, asked: Device) -> torch.device | None:
        """What a converter is told: None only if no device was asked for and none is needed."""
        device = self.accelerator.device
        return None if asked is None and device.type == "cpu" else device

    def adopt(self, iterator: Any) -> None:
        if self.accelerator.process_count > 1 and hasattr(iterator, "follow_main_process"):
            iterator.follow_main_process(self.accelerator.broadcast)

    def apart(self, *key: int) -> AbstractContextManager[None]:
        """Inside, each process draws its own augmentations."""
        return self._feed.randomness.apart(key=key)

    def take(self, iterator: Any, converter: Converter, device: torch.device | None) -> Batch:
        """This process's share of the next batch, converted."""
        if not active_profiles:
            return self._take(iterator, converter, device)
        asked = time.perf_counter()
        batch = self._take(iterator, converter, device)
        for profile in active_profiles:
            profile.got_batch(time.perf_counter() - asked)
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
        return self._feed.layout.cut(self._convert(examples, converter, device), group)

    def _convert(self, examples: Any, converter: Converter, device: torch.device | None) -> Any:
        if converter is concat_examples:
            return concat_examples(examples)
        if _is_collator(converter):
            return cast(Any, converter)(examples)
        batch = converter(examples, _CPU if self._split else device)
        return tuple(batch) if isinstance(batch, Collated) else batch

    def place(self, batch: Batch, iterator: Any, converter: Converter) -> Any:
        """The batch's data on the device."""
        scale = isinstance(iterator, LoaderIterator) and iterator.source.scales_images
        if not self._has_placed:
            self._has_placed = True
            self._feed.note_images(batch.data, scale)
        # In a migrated program a converter may leave some tensors on the CPU on purpose.
        places_itself = converter is not concat_examples and not _is_collator(converter)
        stays = not self._moves or (self.plain and not self._split and places_itself)
        return self._feed.deliver(batch, scale, not stays)

    def call(self, role: str, function: Callable[..., Any], batch: Any) -> Any:
        if (caller := self._callers.get(role)) is None or caller.function != function:
            caller = self._callers[role] = Caller(function)
        return caller(batch)

    def loss_weight(self, function: Callable[..., Any] | None, batch: Batch) -> float:
        """From the batch on the host, so that nothing waits for the device."""
        if function is None or not batch.rows.own:
            return batch.rows.own
        return float(self.call("loss_weight", function, batch.data))
