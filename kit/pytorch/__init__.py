"""Train with one PyTorch loop on the CPU, CUDA, MPS, torch_xla and TorchTPU."""

from kit._extras import require_extra

require_extra("torch")

from kit.pytorch.accelerator import Accelerator
from kit.pytorch.augmentation import crop_and_flip
from kit.pytorch.batching.buckets import pad_to_bucket
from kit.pytorch.fitting.job import History
from kit.pytorch.launcher import launch, launch_per_core
from kit.pytorch.memory import check_fit
from kit.pytorch.pretrained.tokens import bucketed
from kit.pytorch.tracking import Tracker

__all__ = [
    "Accelerator",
    "History",
    "Tracker",
    "bucketed",
    "check_fit",
    "crop_and_flip",
    "launch",
    "launch_per_core",
    "pad_to_bucket",
]
