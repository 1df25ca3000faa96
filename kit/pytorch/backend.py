"""The back ends for devices that run each operation as it is called: the CPU, MPS and GPUs.

They reach a device only through `torch.accelerator` and the device's module, and never name CUDA. The tests'
second device therefore runs the code that a GPU runs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from kit.pytorch import private
from kit.pytorch.moving import match_layout

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)


def fuse(optimizer: Optimizer) -> None:
    """Switch Adam or AdamW to its fused implementation, in each group for which the user has chosen none."""
    for group in optimizer.param_groups if type(optimizer) in _FUSABLE else ():
        is_open = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        if is_open and all(parameter.is_floating_point() for parameter in group["params"]):
            group["fused"] = True
            for parameter in group["params"]:
                if state := optimizer.state.get(parameter):
                    state["step"] = state["step"].to(parameter.device, torch.float32)
            match_layout(optimizer)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy to pinned memory. `Tensor.pin_memory` keeps the strides, so it fails on an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class Backend:
    """The CPU or an Apple GPU. Other back ends override these methods, also those that do nothing here."""

    lazy = False
    cores = 1
    places_from_threads = False

    def __init__(self, name: str) -> None:
        self.device = torch.device(name)
        self.kind = self.device.type
        self.accelerated = self.kind != "cpu"
        self._module = torch.get_device_module(self.kind)
        if self.accelerated and self.device.index is None:
            self.device = torch.device(self.kind, torch.accelerator.current_device_index())

    def hardware(self) -> str:
        return "Apple GPU" if self.accelerated else "CPU"

    def best_precision(self) -> str:
        return "bf16" if not self.accelerated and private.cpu_has_bf16() else "fp32"

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def replicate(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor that each of this process's cores holds in full."""
        return tensor

    def tune(self, optimizer: Optimizer) -> None:
        """Choose the optimizer's implementation for this device. Every step calls it, so it must be quick."""

    def sync(self) -> None:
        """Do nothing, because every operation was sent to the device when it was called."""

    def sync_if_traced(self) -> None:
        """Do nothing, because an eager device never traces."""

    def wait(self) -> None:
        if self.accelerated:
            torch.accelerator.synchronize(self.device)

    def seed(self, seed: int) -> None:
        if self.accelerated:
            self._module.manual_seed(seed)

    def get_rng_state(self) -> Any:
        return self._module.get_rng_state(self.device) if self.accelerated else None

    def set_rng_state(self, state: Any) -> None:
        if self.accelerated:
            self._module.set_rng_state(state, self.device)

    def compiles(self) -> int:
        return 0

    @staticmethod
    def seconds_spent() -> tuple[float, float]:
        return 0.0, 0.0

    @staticmethod
    def fallbacks() -> dict[str, int]:
        return {}


class GpuBackend(Backend):
    places_from_threads = True

    def hardware(self) -> str:
        return str(self._module.get_device_properties(self.device).name)

    def best_precision(self) -> str:
        # Go by CUDA's compute capability, because `is_bf16_supported()` counts a T4's emulation too.
        major = getattr(self._module.get_device_properties(self.device), "major", 0)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return tensor.to(self.device)
        # Only a copy from pinned memory lets the host run ahead. Pinning uses the thread's current GPU.
        with torch.accelerator.device_index(self.device.index):
            return pinned(tensor).to(self.device, non_blocking=True)

    def tune(self, optimizer: Optimizer) -> None:
        fuse(optimizer)

    def seed(self, seed: int) -> None:
        with torch.accelerator.device_index(self.device.index):
            super().seed(seed)
