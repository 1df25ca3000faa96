"""Read a DataLoader from a saved place. A stream with a `state_dict` jumps there, others read up to it."""

from __future__ import annotations

import inspect
import itertools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from kit.pytorch.batching import hugging_face, order
from kit.pytorch.nested import map_leaves
from kit.pytorch.randomness import host_state, mixed_seed, seed_host, set_host_state, undisturbed

# The epoch that the kit last gave each stream, or None for a stream whose user calls `set_epoch`.
_epochs_set = WeakIdKeyDictionary()
_PLAIN = (NoneType, int, float, str, bytes, set, Path, np.ndarray, np.generic, torch.Tensor)


class Place(NamedTuple):
    """How many items a worker has read, and its stream's pickled state after the first `anchor` of them."""

    items: int = 0
    anchor: int = 0
    state: bytes | None = None

    def plain(self) -> list[Any]:
        """A checkpoint holds no pickles, so that it is safe to load. It leaves out a state that needs one."""
        state, leaves = self.state and pickle.loads(self.state), list[Any]()
        map_leaves(leaves.append, state)
        is_plain = all(isinstance(leaf, _PLAIN) for leaf in leaves)
        return [self.items, self.anchor, state] if is_plain else [self.items, 0, None]

    @classmethod
    def of(cls, plain: list[Any]) -> Place:
        return cls(plain[0], plain[1], plain[2] and pickle.dumps(plain[2]))


class Read(NamedTuple):
    data: Any
    worker: int
    place: Place


def set_epoch(stream: Any, given: Any, epoch: int) -> None:
    """Tell `stream`, which is `given` or its copy, the epoch, unless the user does that."""
    if not hasattr(stream, "set_epoch") or (last := _epochs_set.get(given, 0)) is None:
        return
    if getattr(given, "epoch", 0) not in (0, last):
        _epochs_set[given] = None
    elif (epoch or last) and not hugging_face.epoch_changes_rows(stream):
        stream.set_epoch(epoch)
        if stream is given:
            _epochs_set[given] = epoch


def saves_its_place(loader: DataLoader[Any]) -> bool:
    stream: Any = loader.dataset
    if not (isinstance(stream, IterableDataset) and order.iterates_plainly(loader)):
        return False
    if isinstance(stream, nn.Module) or not hasattr(stream, "load_state_dict"):
        return False
    if hugging_face.why_state_loses_rows(stream):
        return False
    try:
        inspect.signature(stream.state_dict).bind()  # type: ignore[attr-defined]
    except (AttributeError, TypeError):  # Some libraries must be told how many rows were read.
        return False
    return True


class _Tracker:
    """A collate function that adds the stream's place to each item. Every worker has a copy."""

    def __init__(self, loader: DataLoader[Any], places: dict[int, Place]) -> None:
        self._stream: Any = loader.dataset
        self._collate, self._size, self._places = loader.collate_fn, loader.batch_size, places
        self._then: Callable[[int], None] | None = loader.worker_init_fn if loader.num_workers else None

    def begin(self, worker: int) -> None:
        if self._then:
            self._then(worker)
        place = self._places.get(worker, Place())
        self._worker, self._place, self._moves = worker, place._replace(items=place.anchor), True
        self._last: bytes | None = None
        if place.state:
            state = pickle.loads(place.state)
            self._stream.load_state_dict(state["stream"])
            if state["random"]:
                set_host_state(state["random"])

    def __call__(self, examples: Any) -> Read:
        is_full = not self._size or len(examples) == self._size
        data, state, count = self._collate(examples), self._stream.state_dict(), self._place.items + 1
        last, self._last = self._last, pickle.dumps(state)
        # A state that stays the same while rows are read, such as only the epoch, is not a position.
        self._moves &= self._last != last
        if not self._moves:
            self._place = Place(count)
        elif is_full and (last or self._place.state):
            saved = {"stream": state, "random": get_worker_info() and host_state()}
            self._place = Place(count, count, pickle.dumps(saved))
        else:  # After a short batch the stream has ended, and its state may already be that of the next pass.
            self._place = self._place._replace(items=count)
        return Read(data, self._worker, self._place)


def read_from(loader: DataLoader[Any], places: dict[int, Place], seed: int | None) -> Iterator[Read]:
    """Iterate over the items that follow `places`, which holds the last `Read.place` of each worker.

    With a `seed`, the random numbers that the stream draws for an item depend only on it and on the item.
    """
    place = places.get(0, Place())
    reads: Iterator[Read]
    if saves_its_place(loader):
        tracker = _Tracker(loader, places)
        loader = order.changed(loader, collate_fn=tracker, worker_init_fn=tracker.begin, in_order=True)
        if loader.num_workers:
            return _in_turn(iter(loader), places) if places else iter(loader)
        tracker.begin(0)
        reads = iter(loader)
    else:
        reads = (Read(data, 0, Place(count)) for count, data in enumerate(loader, 1))
    reads = reads if seed is None else _seeded(reads, seed, place.anchor)
    return order.skipped(reads, place.items - place.anchor)


def _seeded(reads: Iterator[Read], seed: int, first: int) -> Iterator[Read]:
    for number in itertools.count(first):
        with undisturbed():
            seed_host(mixed_seed(seed, number))
            read = next(reads, None)
        if read is None:
            return
        yield read


def _in_turn(reads: Iterator[Read], places: dict[int, Place]) -> Iterator[Read]:
    """Restore the order of an unbroken pass. A new DataLoader starts with worker 0, whoever's turn it was."""

    def turn(read: Read) -> tuple[int, int]:
        return read.place.items, read.worker

    waiting: list[Read] = []
    last_round: list[Read] = []
    for read in reads:
        if last_round and read.worker <= last_round[-1].worker:
            count, worker = min(map(turn, last_round))
            waiting.sort(key=turn)
            while waiting and turn(waiting[0]) < (count + 1, worker):
                yield waiting.pop(0)
            last_round = []
        last_round.append(read)
        if read.place.items > places.get(read.worker, Place()).items:
            waiting.append(read)
    yield from sorted(waiting, key=turn)
