"""The kinds of fault that a profile of PyTorch finds, each with its fix."""

from __future__ import annotations

from kit._lines import Line
from kit.display import profile
from kit.pytorch.losses import WEIGHT_CURE

__all__ = ["Finding", "Line"]

_CURES = {
    "weight": WEIGHT_CURE,
    "compile": "Give every step the same shapes: pad text with kit.pytorch.bucketed or "
    "kit.pytorch.pad_to_bucket, resize images, mask instead of selecting, and keep changing numbers out of "
    "indices and branches.",
    "wait": "Keep the value on the device: add up loss.detach() and read the total once an epoch, and use "
    "torch.where instead of `if`.",
    "fallback": "XLA lacks this operation, so the data goes to the CPU and back. Use one whose output shape "
    "does not depend on the values, such as a mask with torch.where, or do it in the data loader.",
    "data": "Hold the data in arrays, pass `workers=2` or more to acc.batches, or give the DataLoader "
    "num_workers=2 or more and persistent_workers=True.",
}


class Finding(profile.Finding):
    CURES = _CURES
