"""Put batches on the device, and remember how each was split so that results can be put together again."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from kit.pytorch.backends import Backend
from kit.pytorch.launching.group import Group
from kit.pytorch.nested import count_rows, from_numpy, map_leaves, select_rows
from kit.pytorch.profiling.profile import active_profiles
from kit.pytorch.randomness import Randomness


class Feed:
    def __init__(self, backend: Backend, group: Group, randomness: Randomness) -> None:
        self.backend, self.group, self.randomness = backend, group, randomness
        self.rows = 0
        # The global batch sizes that `gather` undoes: the current batch, or a whole pass once it has ended.
        self._gatherable: list[int] = []

    def my_rows(self, rows: int) -> slice:
        """This process's rows. One that has none borrows the first: many models fail on an empty batch."""
        share = self.group.share(rows)
        return share if share.stop > share.start else slice(0, 1)

    def weight(self) -> float:
        """What turns the average of the processes' means into the mean over the global batch."""
        if not self.rows:
            return 1.0
        share = self.group.share(self.rows)
        return float((share.stop - share.start) * self.group.size / self.rows)

    def _place_leaf(self, leaf: Any) -> Any:
        leaf = from_numpy(leaf)
        return self.backend.place(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def place(self, batch: Any) -> Any:
        return map_leaves(self._place_leaf, batch)

    def cut(self, batch: Any) -> tuple[int, Any]:
        """The size of a global batch, and this process's part of it on the device."""
        if self.group.size == 1:
            batch = self.place(batch)
            return count_rows(batch), batch
        batch = map_leaves(from_numpy, batch)
        rows = count_rows(batch)
        return rows, self.place(select_rows(batch, rows, self.my_rows(rows)))

    def shard(self, batch: Any) -> Any:
        self.rows, batch = self.cut(batch)
        self._gatherable = [self.rows]
        return batch

    def serve(self, source: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        """One pass over (global rows, placed batch) pairs."""
        served = []
        lazy, several = self.backend.lazy, self.group.size > 1
        # What is pending, such as a fresh running total, would make this pass's first step a new program.
        self.backend.sync()
        asked = time.perf_counter() if active_profiles else 0.0
        for self.rows, batch in source:
            if several:
                self._gatherable = [self.rows]
                served.append(self.rows)
            if asked:
                for profile in active_profiles:
                    profile.got_batch(time.perf_counter() - asked)
            yield batch
            if lazy:
                # Without this, a loop that takes no step would grow one program over all its batches.
                self.backend.sync()
            asked = time.perf_counter() if active_profiles else 0.0
        self.rows, self._gatherable = 0, served

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        if self.group.size == 1:
            return self.backend.replicate(values.detach())
        sizes = [self.my_rows(rows).stop - self.my_rows(rows).start for rows in self._gatherable]
        if not values.ndim or len(values) != sum(sizes):
            raise ValueError(
                f"`gather` takes one row for each of this process's {sum(sizes)} examples, but got shape "
                f"{tuple(values.shape)}. Inside the loop pass the current batch's rows, and after it the "
                "whole pass's, concatenated. For a batch mean use `acc.mean`."
            )
        mine = values.detach().to(self.backend.device).split(sizes)
        whole = [self._gather_batch(part, rows) for part, rows in zip(mine, self._gatherable, strict=True)]
        return torch.cat(whole).to(values.device)

    def _gather_batch(self, mine: torch.Tensor, rows: int) -> torch.Tensor:
        shares = [self.group.share(rows, rank) for rank in range(self.group.size)]
        padded = mine.new_zeros((shares[0].stop, *mine.shape[1:]))
        padded[: len(mine)] = mine
        parts = [torch.empty_like(padded) for _ in shares]
        dist.all_gather(parts, padded)
        return torch.cat(
            [part[: share.stop - share.start] for part, share in zip(parts, shares, strict=True)]
        )

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        value = value.detach().float()
        if self.group.size == 1:
            return value.mean()
        if value.ndim:
            return self.gather(value).mean()
        weight = self.weight() / self.group.size
        total = (value * weight if weight else torch.zeros_like(value)).to(self.backend.device)
        return self.group.sum(total)
