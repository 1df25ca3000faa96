"""Check the requested device and precision, and choose PyTorch's TPU back end. No framework is imported."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from kit.runtime.packages import installed_version, release
from kit.runtime.tpu import XLA_ONLY_CHIPS, find_tpu

if TYPE_CHECKING:
    from kit.runtime.machine import Machine

DEVICES = ("auto", "cpu", "cuda", "mps", "xla", "tpu")
PRECISIONS = ("fp32", "bf16", "fp16")


def default_device(variables: Mapping[str, str] = os.environ) -> str:
    """Return the value of KIT_DEVICE, normalised but not validated, or "" if it is not set."""
    return _spelled(variables.get("KIT_DEVICE", ""))


def asked_device(asked: object = "auto", variables: Mapping[str, str] = os.environ) -> str:
    """Validate a device name, and return one of DEVICES or "cuda:N". KIT_DEVICE overrides "auto"."""
    name = _spelled(str(asked))
    if name == "auto":
        name = default_device(variables) or name
    if name not in DEVICES and not re.fullmatch(r"cuda:[0-9]+", name):
        raise ValueError(
            f"Unknown device {name!r}. Set the device or KIT_DEVICE to one of: {', '.join(DEVICES)}."
        )
    return name


def require_precision(precision: str, allowed: tuple[str, ...] = ("auto", *PRECISIONS)) -> None:
    if precision not in allowed:
        raise ValueError(f"Unknown precision {precision!r}. Choose one of: {', '.join(allowed)}.")


def _spelled(name: str) -> str:
    name = re.sub(r"^gpu\b", "cuda", name.strip().lower())
    # Only a GPU can be chosen by index. torch prints other devices with an index too, so drop it.
    return re.sub(r"^(cpu|mps|xla|tpu):[0-9]*$", r"\1", name)


def torch_tpu_backend(machine: Machine | None = None) -> Literal["xla", "tpu"] | None:
    """Return the device type that can use this machine's TPU: "xla" (torch_xla) or "tpu" (TorchTPU).

    Return None if there is no TPU or no back end for it. If both back ends are installed, one of them is
    broken, so the one that matches the installed torch is chosen.
    """
    tpu = machine.tpu if machine else find_tpu()
    if tpu is None:
        return None
    version_of = machine.packages.get if machine else installed_version
    xla = version_of("torch_xla")
    if not version_of("torch-tpu") or tpu.generation in XLA_ONLY_CHIPS:
        return "xla" if xla else None
    return "xla" if xla and release(xla)[:2] == release(version_of("torch") or "")[:2] else "tpu"
