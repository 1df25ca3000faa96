"""One training loop for the CPU, CUDA, MPS, torch_xla and TorchTPU."""

from kit._extras import require_extra

require_extra("torch")

from kit.pytorch.accelerator import Accelerator
from kit.pytorch.batching.buckets import pad_to_bucket
from kit.pytorch.launching.launcher import launch, launch_per_core

__all__ = ["Accelerator", "launch", "launch_per_core", "pad_to_bucket"]
