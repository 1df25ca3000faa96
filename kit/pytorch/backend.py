"""The back end for devices that run each operation as it is called: CPU, CUDA, MPS and TorchTPU."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.moving import parameters_of

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)


def fuse(optimizer: Optimizer) -> None:
    """Switch an unused Adam or AdamW to its fused implementation, unless the user has chosen one."""
    if type(optimizer) not in _FUSABLE or optimizer.state:
        return
    if not all(parameter.is_floating_point() for parameter in parameters_of(optimizer)):
        return
    for group in optimizer.param_groups:
        if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
            group["fused"] = True
    if all(group["fused"] for group in optimizer.param_groups):
        private.allow_scaling_on_device(optimizer)


def defer_and_fuse(tpu: Any) -> None:
    """Make TorchTPU fuse operations instead of launching each one, unless the user has chosen a mode."""
    if not any(map(os.environ.get, ("TORCH_TPU_DEFER_AND_FUSE", "TORCH_TPU_LAUNCH_BLOCKING"))):
        # Setting the variable would have no effect after the device's first use, so this sets the property.
        # TorchTPU marks that property as experimental, so a later release may lack it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*experimental")
            if hasattr(tpu, "EagerMode") and tpu.eager_mode == tpu.EagerMode.DEFER_NEVER:
                tpu.eager_mode = tpu.EagerMode.DEFER_AND_FUSE


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy to pinned memory. `Tensor.pin_memory` keeps the strides, so it fails on an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _tpu_device() -> torch.device:
    # TorchTPU 0.2 creates `torch.tpu` even without a chip, so that attribute proves nothing. Its `load`
    # registers the device type only if it finds a usable chip, and until then torch rejects the name:
    # https://github.com/google-pytorch/torch_tpu/blob/64804a43c6c17f790d56b1d7671d8d216b842c8a/torch_tpu/_loader.py
    try:
        return torch.device("tpu")
    except RuntimeError:
        raise KitError(
            "TorchTPU is installed, but it did not register the TPU when torch was imported. It does so only "
            "if the chip has a device file in /dev/vfio and TORCH_DEVICE_BACKEND_AUTOLOAD is not 0. "
            "Remove that variable if it is set, and restart the session. If this happens again, start a "
            "new TPU runtime."
        ) from None


class Backend:
    """An eager device. `XlaBackend` overrides these methods, including those that have nothing to do here."""

    lazy = False
    cores = 1

    def __init__(self, name: str) -> None:
        self.device = _tpu_device() if name == "tpu" else torch.device(name)
        self.kind = self.device.type
        self.accelerated = self.kind != "cpu"
        self._module = getattr(torch, self.kind)
        if self.kind == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        if self.kind == "tpu":
            defer_and_fuse(self._module)
        self.places_from_threads = self.kind == "cuda"

    def hardware(self) -> str:
        if self.kind in ("cuda", "tpu"):
            return str(self._module.get_device_name(self.device))
        return "Apple GPU" if self.accelerated else "CPU"

    def best_precision(self) -> str:
        if self.kind == "cuda":
            # `is_bf16_supported()` also returns True on a T4, which only emulates bf16.
            major, _ = torch.cuda.get_device_capability(self.device)
            if major >= 8:
                return "bf16"
            return "fp16" if major == 7 else "fp32"
        return "bf16" if self.kind == "tpu" or (self.kind == "cpu" and private.cpu_has_bf16()) else "fp32"

    def has_room_for(self, size: int) -> bool:
        """Whether a data set of `size` bytes can stay on the device and leave the model most of it."""
        return self.kind == "cuda" and size < torch.cuda.mem_get_info(self.device)[0] // 8

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.kind == "cuda" and tensor.is_cpu and tensor.layout is torch.strided:
            # Only a copy from pinned memory lets the host run ahead of the GPU.
            with torch.cuda.device(self.device):  # A background thread would otherwise use GPU 0.
                return pinned(tensor).to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def replicate(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor that each of this process's cores holds in full."""
        return tensor

    def tune(self, optimizer: Optimizer) -> None:
        if self.kind in ("cuda", "tpu"):
            fuse(optimizer)

    def sync(self) -> None:
        """Do nothing, because every operation was sent to the device when it was called."""

    def sync_if_traced(self) -> None:
        """Do nothing, because an eager device never traces."""

    def wait(self) -> None:
        if self.accelerated:
            torch.accelerator.synchronize()

    def seed(self, seed: int) -> None:
        if self.accelerated:
            self._module.manual_seed(seed)

    def get_rng_state(self) -> Any:
        if self.kind == "tpu" and (generic := getattr(torch.accelerator, "random", None)):
            # From torch 2.13 on, TorchTPU raises if its own getter is called from outside torch.
            return generic.get_rng_state()
        return self._module.get_rng_state(self.device) if self.accelerated else None

    def set_rng_state(self, state: Any) -> None:
        if self.accelerated:
            self._module.set_rng_state(state, self.device)

    @staticmethod
    def compiles() -> int:
        return 0

    @staticmethod
    def seconds_spent() -> tuple[float, float]:
        return 0.0, 0.0

    @staticmethod
    def fallbacks() -> dict[str, int]:
        return {}
