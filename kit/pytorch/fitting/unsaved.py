"""What `acc.fit` uses in place of a `Run` when it has no checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from kit._signals import HeldSignals
from kit.pytorch.batching.batches import Batches
from kit.pytorch.launching.group import Group


def until_stopped(batches: Batches, group: Group) -> Iterator[Any]:
    """Yield the batches. An interrupt takes effect between two of them, at the same one in every process."""
    with HeldSignals() as signals, closing(iter(batches)) as served:
        for batch in served:
            yield batch
            if received := group.maximum([signals.received])[0]:
                signals.received = received
                return


class UnsavedRun:
    out_of_time = False

    def __init__(self, group: Group) -> None:
        self._group, self._is_stopped = group, False
        self.values: dict[str, Any] = {}
        self.batch = 0

    def epochs(self, count: int) -> Iterator[int]:
        return (epoch for epoch in range(count) if not self._is_stopped)

    def stop(self) -> None:
        self._is_stopped = True

    def batches(self, batches: Batches) -> Iterable[Any]:
        self._batches = batches
        return self

    def __iter__(self) -> Iterator[Any]:
        for self.batch, batch in enumerate(until_stopped(self._batches, self._group)):  # noqa: B020
            yield batch
