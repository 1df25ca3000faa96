"""Pad sequences to one of a few lengths, so that XLA compiles a few programs instead of one per length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

# The lengths that this process pads to. A compile for one of them is no fault.
_lengths: set[int] = set()


def expect_lengths(buckets: Iterable[int]) -> None:
    _lengths.update(buckets)


def bucket_for(length: int, buckets: Sequence[int]) -> int:
    if length > max(buckets):
        raise ValueError(
            f"A sequence has {length} entries, but the longest bucket holds {max(buckets)}. "
            "Add a longer bucket, or truncate the sequences first."
        )
    return min(bucket for bucket in buckets if bucket >= length)


def is_bucketed(tensors: Iterable[torch.Tensor]) -> bool:
    return bool(_lengths) and any(tensor.ndim > 1 and tensor.shape[1] in _lengths for tensor in tensors)


def pad_to_bucket(
    sequences: Sequence[Any] | torch.Tensor, buckets: Sequence[int], *, value: float = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad to the shortest bucket that fits. Returns the batch, and a mask that is true for real entries.

    Call it on the host, in a DataLoader's `collate_fn`: on the device each length would compile.
    """
    rows = [torch.as_tensor(sequence) for sequence in sequences]
    if not rows or not len(buckets) or any(row.ndim == 0 for row in rows):
        raise ValueError("Pass at least one sequence and one bucket: pad_to_bucket([[1, 2], [3]], (4, 8)).")
    lengths = torch.tensor([len(row) for row in rows])
    longest = max(rows, key=len)
    length = bucket_for(len(longest), buckets)
    expect_lengths(buckets)
    # An empty list has become float32, whatever the others hold.
    rows = [row if len(row) else longest[:0] for row in rows]
    ruler = longest.new_zeros((length, *longest.shape[1:]))
    padded = pad_sequence([*rows, ruler], batch_first=True, padding_value=value)[:-1]
    return padded, torch.arange(length) < lengths[:, None]
