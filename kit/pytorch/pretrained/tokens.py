"""Pad a Hugging Face collator's batches to a few lengths."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from kit.pytorch.batching.buckets import bucket_for, expect_lengths

_BUCKETS = (32, 64, 128, 256, 512)
_MOST_BUCKETS = 4


def bucketed(
    collator: Any, buckets: Sequence[int] | None = None, *, tokenizer: Any = None
) -> Callable[..., Any]:
    """A `collate_fn` that pads the collator's batch to the shortest bucket that fits.

    The padding's token and side are those of `tokenizer`, by default the collator's own.
    """
    tokenizer = getattr(collator, "tokenizer", None) if tokenizer is None else tokenizer
    if getattr(tokenizer, "pad_token_id", None) is None:
        raise ValueError(
            "`bucketed` needs a tokenizer with a padding token. Pass `tokenizer=` unless the collator has "
            "one, and for a model such as GPT-2 set `tokenizer.pad_token = tokenizer.eos_token`."
        )
    if buckets is None:
        buckets = sorted({min(bucket, tokenizer.model_max_length) for bucket in _BUCKETS})[-_MOST_BUCKETS:]
    expect_lengths(buckets)
    return _Bucketed(collator, tuple(buckets), tokenizer.pad_token_id, tokenizer.padding_side == "left")


class _Bucketed:
    return_tensors = "pt"  # As Hugging Face's collators have, by which the Trainer knows them.

    def __init__(self, collator: Any, buckets: tuple[int, ...], pad_token: int, pads_left: bool) -> None:
        self._collator, self._buckets, self._pads_left = collator, buckets, pads_left
        self._fillers = {
            "input_ids": pad_token,
            "decoder_input_ids": pad_token,
            "labels": getattr(collator, "label_pad_token_id", -100),
            "special_tokens_mask": 1,
        }

    def __call__(self, examples: Any) -> dict[str, Any]:
        batch = self._collator(examples)
        if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("input_ids")):
            raise TypeError("`bucketed` needs a collator that returns a dict with a tensor `input_ids`.")
        tokens = batch["input_ids"]
        batch = {"attention_mask": torch.ones_like(tokens), **batch}
        return {name: self._padded(name, value, tokens) for name, value in batch.items()}

    def _padded(self, name: str, value: Any, tokens: torch.Tensor) -> Any:
        if not torch.is_tensor(value) or value.ndim != tokens.ndim:
            return value
        # Several labels of one example are floats. A sequence of them has whole numbers.
        is_sequence = not value.is_floating_point() if name == "labels" else name.endswith(("_ids", "_mask"))
        if not is_sequence:
            return value
        missing = bucket_for(value.shape[-1], self._buckets) - value.shape[-1]
        return F.pad(
            value, (missing, 0) if self._pads_left else (0, missing), value=self._fillers.get(name, 0)
        )
