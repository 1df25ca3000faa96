"""The TorchTPU back end, which collects operations and compiles them as one graph when a step ends."""

from __future__ import annotations

import os
import warnings
from collections import deque
from typing import Any

import torch
from torch.optim import Optimizer

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.backend import Backend, fuse

# The host waits when it is this many graphs ahead, because every queued step holds its batch on the device.
_MOST_QUEUED = 16


def defer_and_fuse(tpu: Any) -> None:
    """Make TorchTPU fuse operations instead of launching each one, unless the user has chosen a mode."""
    if not any(map(os.environ.get, ("TORCH_TPU_DEFER_AND_FUSE", "TORCH_TPU_LAUNCH_BLOCKING"))):
        # Setting the variable would have no effect after the device's first use, so this sets the property.
        # TorchTPU marks that property as experimental, so a later release may lack it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*experimental")
            if hasattr(tpu, "EagerMode") and tpu.eager_mode == tpu.EagerMode.DEFER_NEVER:
                tpu.eager_mode = tpu.EagerMode.DEFER_AND_FUSE


class TorchTpuBackend(Backend):
    def __init__(self) -> None:
        # TorchTPU 0.2 creates `torch.tpu` even without a chip, so that attribute proves nothing. Its `load`
        # registers the device type only if it finds a usable chip, and until then torch rejects the name:
        # https://github.com/google-pytorch/torch_tpu/blob/64804a43c6c17f790d56b1d7671d8d216b842c8a/torch_tpu/_loader.py
        try:
            torch.device("tpu")
        except RuntimeError:
            raise KitError(
                "TorchTPU is installed, but it did not register the TPU when torch was imported. It does so "
                "only if the chip has a device file in /dev/vfio and TORCH_DEVICE_BACKEND_AUTOLOAD is not 0. "
                "Remove that variable if it is set, and restart the session. If this happens again, start a "
                "new TPU runtime."
            ) from None
        super().__init__("tpu")
        defer_and_fuse(self._module)
        self._queued: deque[torch.Event] = deque()

    def hardware(self) -> str:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*experimental")
            return str(self._module.get_device_properties().name)

    def best_precision(self) -> str:
        return "bf16"

    def tune(self, optimizer: Optimizer) -> None:
        fuse(optimizer)

    def sync(self) -> None:
        """Start the operations that were deferred so far, as one graph.

        By itself, TorchTPU does that only for a read, or when at most 128 operations repeat. Recording an
        event does it without waiting. See `EventSnapshot::Record` in
        https://github.com/google-pytorch/torch_tpu/blob/05705297d9bb69017ba9c458dc746c7571d3a08a/csrc/eager/events_queue.cc
        """
        self._queued.append(torch.Event(self.device))
        self._queued[-1].record(torch.accelerator.current_stream(self.device))
        if len(self._queued) > _MOST_QUEUED:
            self._queued.popleft().synchronize()

    def sync_if_traced(self) -> None:
        self.sync()

    def get_rng_state(self) -> Any:
        # From torch 2.13 on, TorchTPU raises if its own getter is called from outside torch.
        generic = getattr(torch.accelerator, "random", None)
        return generic.get_rng_state() if generic else super().get_rng_state()

    def compiles(self) -> int:
        return private.torchtpu_compiles(self._module)
