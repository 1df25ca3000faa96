"""The loops over `run.batches` within an epoch, and the data that each is known to read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kit.checkpoints.keeper import Keeper
from kit.checkpoints.settings import differences, sketch
from kit.pytorch.batching.sources import Source


class Passes:
    def __init__(self, keeper: Keeper, saved: Mapping[int, Any] | None = None) -> None:
        self._keeper = keeper
        self.begun = 0
        self.current: dict[str, Any] = {}
        # None for a pass whose data changes from epoch to epoch, of which nothing can be concluded.
        self.known: dict[int, dict[str, Any] | None] = dict(saved or {})
        self._unchecked = set(self.known)

    def compare(self, source: Source, when_saved: dict[str, Any] | None) -> dict[str, str]:
        """How the latest pass's data differs from the checkpoint's, which was `when_saved` if inside it."""
        number = self.begun - 1
        self.current = {"the batch size": source.batch_size, "the data": sketch(source.described)}
        known = self.known.get(number, self.current)
        expected = when_saved or (known if number in self._unchecked else None)
        changes = self._keeper.changes(expected or {}, self.current)
        self._unchecked.discard(number)
        is_steady = changes or (known is not None and not differences(known, self.current))
        self.known[number] = self.current if is_steady else None
        return changes
