"""Count the examples in a batch, select this process's share of them, and join the results again."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kit.pytorch.launching.group import Group
from kit.pytorch.nested import items_of, split, tensors_in


class Rows(NamedTuple):
    """How a global batch is divided among the processes.

    `total` is the size of the global batch, `own` is the number of examples that belong to this process, and
    `share` selects them. A process that has no examples borrows the first one, because many models fail on an
    empty batch. `held` includes that borrowed example. `counts` has every process's `own`.
    """

    total: int
    own: int
    share: slice
    counts: tuple[int, ...]
    number: int = 0  # Under `launch`, the batch's number in its loop.

    @classmethod
    def of(cls, total: int, group: Group) -> Rows:
        if group.size == 1:
            return cls(total, total, _ALL, (total,))
        shares = [group.share(total, rank) for rank in range(group.size)]
        counts = tuple(share.stop - share.start for share in shares)
        own = counts[group.rank]
        return cls(total, own, shares[group.rank] if own else slice(0, 1), counts)

    @property
    def held(self) -> int:
        return self.own or 1


_ALL = slice(None)


class Batch(NamedTuple):
    """This process's share of a global batch."""

    data: Any
    rows: Rows


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def is_sequence(value: Any) -> bool:
    return isinstance(value, list) or type(value) is tuple


def _lengths(value: Any) -> set[int]:
    """Return the batch sizes that `value` could have. A list may hold either fields or examples."""
    if is_array(value):
        return {len(value)}
    items = items_of(value)
    known = [lengths for lengths in map(_lengths, items) if lengths]
    return (set.intersection(*known) if known else set()) | ({len(value)} if is_sequence(value) else set())


def count_rows(batch: Any) -> int:
    """Infer the size of a collated batch: the length of its first array, or the length most fields have."""
    fields = items_of(batch) or [batch]
    if is_array(fields[0]):
        return len(fields[0])
    votes = Counter(length for field in fields for length in _lengths(field))
    if not votes:
        return len(batch) if is_sequence(batch) else 1
    # If a list's own length ties with the common length of its items, take the items' length as the batch
    # size.
    return max(
        votes, key=lambda length: (votes[length], not is_sequence(fields[0]) or length != len(fields[0]))
    )


def lists_examples(value: Any, rows: int) -> bool | None:
    """Return whether `value` is a list with one entry per example, or None if it could also list fields."""
    if not is_sequence(value) or len(value) != rows:
        return False
    return None if any(rows in _lengths(item) for item in value) else True


def looks_like_examples(value: Any, rows: int) -> bool:
    """Guess whether an ambiguous list holds examples rather than fields.

    Examples have the same type, and usually different shapes, or they would have been stacked. Fields either
    differ in type, or have the same shape, as two augmented views of a batch do.
    """
    kinds = {(type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in value}
    return len(kinds) == 1 and (
        rows == 1 or not is_array(value[0]) or len({item.shape for item in value}) > 1
    )


class Layout:
    """Selects examples from collated batches, and remembers which lists in them hold examples, not fields."""

    def __init__(self) -> None:
        self._lists_examples: dict[Any, bool] = {}

    def holds_examples(self, value: Any, rows: int, path: tuple[int, ...] = ()) -> bool:
        if not is_sequence(value) or not value:
            return False
        key, verdict = (path, type(value[0])), lists_examples(value, rows)
        if verdict is None:
            return self._lists_examples.get(key, bool(path) and looks_like_examples(value, rows))
        self._lists_examples[key] = verdict
        return verdict

    def select(self, batch: Any, rows: int, chosen: Sequence[int] | slice, path: tuple[int, ...] = ()) -> Any:
        """Select the `chosen` examples of a batch that has `rows` examples.

        A value without one entry per example, such as a table of class weights, is returned unchanged.
        """
        if is_array(batch):
            return batch[chosen] if len(batch) == rows else batch
        if (parts := split(batch)) is None:
            return batch
        items, rebuild = parts
        if self.holds_examples(batch, rows, path):
            return rebuild(items[chosen] if isinstance(chosen, slice) else [items[row] for row in chosen])
        return rebuild([self.select(item, rows, chosen, (*path, at)) for at, item in enumerate(items)])

    def cut(self, batch: Any, group: Group) -> Batch:
        rows = Rows.of(count_rows(batch), group)
        return Batch(batch if group.size == 1 else self.select(batch, rows.total, rows.share), rows)


class Counted(NamedTuple):
    """What the user's collate function returned, and the number of examples that it kept."""

    data: Any
    rows: int


def collate_and_count(collate: Callable[[Any], Any], is_a_share: bool, examples: Any) -> Counted:
    """A collate function may leave examples out, such as those for which a Dataset returned None."""
    if not is_sequence(examples):  # A Dataset's `__getitems__` may have collated them already.
        return Counted(collate(examples), -1)
    given = sum(example is not None for example in examples)
    if is_a_share and not given:  # The function may fail on this share, although not on the whole batch.
        return Counted(None, 0)
    data = collate(examples)
    if data is None:
        return Counted(None, 0)
    if is_sequence(data) and set(map(id, data)) <= set(map(id, examples)):
        return Counted(data, len(data))
    known = [lengths for lengths in map(_lengths, items_of(data) or [data]) if lengths]
    common = set.intersection(*known) if known else set()
    if len(common) != 1 or given in common:
        return Counted(data, given)
    has_time_first = all(tensor.shape[1:2] == (given,) for tensor in tensors_in(data))
    return Counted(
        data, given if has_time_first and next(tensors_in(data), None) is not None else common.pop()
    )


def recount(batch: Batch, group: Group) -> Batch:
    """Give a batch from `collate_and_count` the rows that it really has. Every process must call this."""
    (data, count), rows = batch
    own = rows.own if count < 0 or not rows.own else count
    counts, needs = zip(*group.gather_objects((own, not count)), strict=True)
    if any(needs) and any(counts):
        offered = group.gather_objects(Layout().select(data, own, slice(1)) if own else None)
        data = data if count else next(each for each in offered if each is not None)
    return Batch(data, rows._replace(total=sum(counts), own=own, counts=counts))


class RowsMismatch(ValueError):
    """A value does not have one row for each example. The message describes what was found instead."""


def is_ambiguous(value: Any, rows: int) -> bool:
    verdict = lists_examples(value, rows)
    if verdict is False:
        return any(is_ambiguous(item, rows) for item in items_of(value))
    return verdict is None


def _join(
    parts: Sequence[Any], sizes: Sequence[int], pieces: Sequence[tuple[int, slice]], is_inner: bool
) -> Any:
    first = parts[0]
    verdicts = {lists_examples(part, size) for part, size in zip(parts, sizes, strict=True)}
    if False not in verdicts and (
        True in verdicts or len(set(sizes)) > 1 or (is_inner and any(map(looks_like_examples, parts, sizes)))
    ):
        return type(first)(itertools.chain.from_iterable(parts[at][rows] for at, rows in pieces))
    if isinstance(first, torch.Tensor | np.ndarray):
        for part, size in zip(parts, sizes, strict=True):
            if not part.ndim or len(part) != size:
                raise RowsMismatch(f"shape {tuple(part.shape)} for {size} examples")
        chosen = [parts[at][rows] for at, rows in pieces]
        # The batches were padded to different lengths, so return a list of rows.
        if len({each.shape[1:] for each in chosen if len(each)}) > 1:
            return list(itertools.chain.from_iterable(chosen))
        chosen = [each for each in chosen if len(each)] or chosen[:1]
        return torch.cat(chosen) if isinstance(first, torch.Tensor) else np.concatenate(chosen)
    if container := split(first):
        fields = list(map(items_of, parts))
        if len(set(map(len, fields))) > 1:
            raise RowsMismatch(
                f"a {type(first).__name__} whose length changes between batches but is not the batch size"
            )
        joined = [_join(field, sizes, pieces, True) for field in zip(*fields, strict=True)]
        return container[1](joined)
    if isinstance(first, str | int | float | np.generic):
        if any(part != first for part in parts):
            raise RowsMismatch(f"one {type(first).__name__} for a whole batch")
        return first
    # Other objects, such as a decoder's cache, belong to one batch and cannot be joined.
    return None


def join_rows(parts: Sequence[Any], sizes: Sequence[int], pieces: Sequence[tuple[int, slice]]) -> Any:
    """Join results that have the same structure.

    `sizes` has the number of rows in each of the `parts`. `pieces` lists the rows to keep, in order, as pairs
    of a part's index and a slice.
    """
    joined = _join(parts, sizes, pieces, False)
    total = sum(len(range(sizes[at])[rows]) for at, rows in pieces)
    if not _has_rows(joined, total):
        raise RowsMismatch(
            f"a {type(parts[0]).__name__} that contains no tensor or list with {sizes[0]} rows"
        )
    return joined


def _has_rows(value: Any, rows: int) -> bool:
    if (is_array(value) or is_sequence(value)) and len(value) == rows:
        return True
    return any(_has_rows(item, rows) for item in items_of(value))
