"""The rows of a batch: count them, take this process's share, and put results together again."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kit.pytorch.launching.group import Group
from kit.pytorch.nested import items_of, split


class Rows(NamedTuple):
    """How a global batch is divided. A process that has no row borrows one: many models fail on none."""

    total: int
    own: int
    share: slice

    @classmethod
    def of(cls, total: int, group: Group, rank: int | None = None) -> Rows:
        if group.size == 1:
            return cls(total, total, _ALL)
        share = group.share(total, rank)
        own = share.stop - share.start
        return cls(total, own, share if own else slice(0, 1))

    @property
    def held(self) -> int:
        return self.own or 1


_ALL = slice(None)


class Batch(NamedTuple):
    """This process's share of a global batch."""

    data: Any
    rows: Rows


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or type(value) is tuple


def _lengths(value: Any) -> set[int]:
    """The numbers of rows that `value` could have: a list may hold a batch's fields, or its examples."""
    if _is_array(value):
        return {len(value)}
    items = items_of(value)
    known = [lengths for lengths in map(_lengths, items) if lengths]
    return (set.intersection(*known) if known else set()) | ({len(value)} if _is_sequence(value) else set())


def count_rows(batch: Any) -> int:
    """For a batch whose examples nobody counted: its first array's length, or what its fields agree on."""
    fields = items_of(batch) or [batch]
    if _is_array(fields[0]):
        return len(fields[0])
    votes = Counter(length for field in fields for length in _lengths(field))
    if not votes:
        return len(batch) if _is_sequence(batch) else 1
    # Of a list's own length and its items' common one, the second is the rows unless they are ragged.
    return max(
        votes, key=lambda length: (votes[length], not _is_sequence(fields[0]) or length != len(fields[0]))
    )


def lists_examples(value: Any, rows: int) -> bool | None:
    """Whether `value` is a list with an entry for each row. None if it could as well be a list of fields."""
    if not _is_sequence(value) or len(value) != rows:
        return False
    return None if any(rows in _lengths(item) for item in value) else True


def _looks_like_examples(value: Any, rows: int) -> bool:
    """Fields all have the batch's rows and are alike, such as two views; images and boxes seldom are."""
    arrays = all(_is_array(item) and len(item) == rows for item in value)
    return not arrays or len({(item.shape, item.dtype) for item in value}) > 1 or rows == 1


class Layout:
    """Selects rows of batches that are already collated, and remembers which of their lists are examples."""

    def __init__(self) -> None:
        self._lists_examples: dict[Any, bool] = {}

    def holds_examples(self, value: Any, rows: int, path: tuple[int, ...] = ()) -> bool:
        if not _is_sequence(value) or not value:
            return False
        key, verdict = (path, type(value[0])), lists_examples(value, rows)
        if verdict is None:
            return self._lists_examples.get(key, bool(path) and _looks_like_examples(value, rows))
        self._lists_examples[key] = verdict
        return verdict

    def select(self, batch: Any, rows: int, chosen: Sequence[int] | slice, path: tuple[int, ...] = ()) -> Any:
        """What has no entry for each of the `rows`, such as a table of class weights, stays whole."""
        if _is_array(batch):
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


class RowsMismatch(ValueError):
    """Says what was found where a row for each example was needed."""


def is_ambiguous(value: Any, rows: int) -> bool:
    verdict = lists_examples(value, rows)
    if verdict is False:
        return any(is_ambiguous(item, rows) for item in items_of(value))
    return verdict is None


def join(parts: Sequence[Any], sizes: Sequence[int], pieces: Sequence[tuple[int, slice]]) -> Any:
    """One result from like `parts` of `sizes` rows: the rows that `pieces` name, each of one part."""
    first = parts[0]
    verdicts = {lists_examples(part, size) for part, size in zip(parts, sizes, strict=True)}
    if False not in verdicts and (
        True in verdicts
        or len(set(sizes)) > 1
        or (isinstance(first, list) and any(map(_looks_like_examples, parts, sizes)))
    ):
        return type(first)(itertools.chain.from_iterable(parts[at][rows] for at, rows in pieces))
    if isinstance(first, torch.Tensor | np.ndarray):
        for part, size in zip(parts, sizes, strict=True):
            if not part.ndim or len(part) != size:
                raise RowsMismatch(f"shape {tuple(part.shape)} for {size} examples")
        chosen = [parts[at][rows] for at, rows in pieces]
        if len({each.shape[1:] for each in chosen if len(each)}) > 1:  # Each batch was padded to its longest.
            return list(itertools.chain.from_iterable(chosen))
        chosen = [each for each in chosen if len(each)] or chosen[:1]
        return torch.cat(chosen) if isinstance(first, torch.Tensor) else np.concatenate(chosen)
    if container := split(first):
        fields = list(map(items_of, parts))
        if len(set(map(len, fields))) > 1:
            raise RowsMismatch(f"a {type(first).__name__} whose length is neither fixed nor the batch's")
        joined = [join(field, sizes, pieces) for field in zip(*fields, strict=True)]
        return container[1](joined)
    if isinstance(first, str | int | float | np.generic):
        if any(part != first for part in parts):
            raise RowsMismatch(f"one {type(first).__name__} for a whole batch")
        return first
    # An object such as a decoder's cache belongs to one batch, and cannot be joined.
    return None


def join_rows(parts: Sequence[Any], sizes: Sequence[int], pieces: Sequence[tuple[int, slice]]) -> Any:
    """As `join`, for a result of which at least something must have rows."""
    joined = join(parts, sizes, pieces)
    total = sum(len(range(sizes[at])[rows]) for at, rows in pieces)
    if not _has_rows(joined, total):
        raise RowsMismatch(f"a {type(parts[0]).__name__} with nothing that has {sizes[0]} rows")
    return joined


def _has_rows(value: Any, rows: int) -> bool:
    if (_is_array(value) or _is_sequence(value)) and len(value) == rows:
        return True
    return any(_has_rows(item, rows) for item in items_of(value))
