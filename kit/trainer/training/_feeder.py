"""The way of a batch from an iterator into a model, which the updater and the Evaluator share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from kit.pytorch import Accelerator
from kit.pytorch.nested import count_rows
from kit.trainer.dataset.convert import Collated, Converter, Device, as_device, concat_examples
from kit.trainer.iterators.loader import LoaderIterator
from kit.trainer.iterators.serial import SerialIterator

_CPU = torch.device("cpu")
_ARGUMENTS = (tuple, Collated)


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


def call_with(function: Callable[..., Any], batch: Any) -> Any:
    if isinstance(batch, _ARGUMENTS):
        return function(*batch)
    return function(**batch) if isinstance(batch, Mapping) else function(batch)


class Feeder:
    def __init__(self, accelerator: Accelerator, *, plain: bool) -> None:
        self.accelerator = accelerator
        self.plain = plain
        self._split = accelerator.device_count > 1
        self.moves = self._split or accelerator.device.type != "cpu"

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

    def take(self, iterator: Any, converter: Converter, device: torch.device | None) -> tuple[int, Any]:
        """The next global batch, converted, and its number of examples."""
        if converter is concat_examples and isinstance(iterator, SerialIterator) and iterator.can_slice():
            batch = iterator.next_columns()
            return batch[0].shape[0], batch
        examples = iterator.next() if hasattr(iterator, "next") else next(iterator)
        if converter is concat_examples:
            batch = concat_examples(examples)
        else:
            batch = converter(examples, _CPU if self._split else device)
        if isinstance(iterator, LoaderIterator):
            return iterator.rows, batch
        return len(examples) if isinstance(examples, list) else count_rows(batch), batch

    def place(self, rows: int, batch: Any, converter: Converter) -> Any:
        """This process's part of the batch, on the device."""
        # In a migrated program a converter may leave some tensors on the CPU on purpose.
        if not self.moves or (self.plain and not self._split and converter is not concat_examples):
            return batch
        mine = self.accelerator.shard(tuple(batch) if isinstance(batch, Collated) else batch)
        if self.accelerator.process_count > 1 and self.accelerator.batch_rows != rows:
            raise ValueError(
                f"A batch of {rows} examples starts with a tensor of {self.accelerator.batch_rows} rows, so "
                "it cannot be split over the processes. Put the examples in the first dimension."
            )
        return mine
