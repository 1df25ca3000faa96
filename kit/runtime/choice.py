"""Which device was asked for, and which of PyTorch's back ends reaches a TPU. No framework is imported."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Literal

from kit.runtime.machine import Machine
from kit.runtime.packages import installed_version, release
from kit.runtime.tpu import find_tpu
from kit.runtime.versions import XLA_ONLY_CHIPS

DEVICES = ("auto", "cpu", "cuda", "mps", "xla", "tpu")


def default_device(variables: Mapping[str, str] = os.environ) -> str:
    """What KIT_DEVICE says, in the usual spelling but unchecked; "" if nothing."""
    return _spelled(variables.get("KIT_DEVICE", ""))


def asked_device(asked: object = "auto", variables: Mapping[str, str] = os.environ) -> str:
    """One of DEVICES, or "cuda:N". "auto" gives way to KIT_DEVICE."""
    name = _spelled(str(asked))
    if name == "auto":
        name = default_device(variables) or name
    if name not in DEVICES and not re.fullmatch(r"cuda:[0-9]+", name):
        raise ValueError(
            f"Unknown device {name!r}. Set the device or KIT_DEVICE to one of: {', '.join(DEVICES)}."
        )
    return name


def _spelled(name: str) -> str:
    name = re.sub(r"^gpu\b", "cuda", name.strip().lower())
    # Only GPUs are chosen by number, but torch prints other devices with one too.
    return re.sub(r"^(cpu|mps|xla|tpu):[0-9]*$", r"\1", name)


def torch_tpu_backend(machine: Machine | None = None) -> Literal["xla", "tpu"] | None:
    """Name the device type that reaches this machine's TPU: "xla" (torch_xla) or "tpu" (TorchTPU).

    None means no chips or no back end for them. Where both are installed, which breaks one of them,
    the one that fits the installed torch is chosen.
    """
    tpu = machine.tpu if machine else find_tpu()
    if tpu is None:
        return None
    version_of = machine.packages.get if machine else installed_version
    xla = version_of("torch_xla")
    if not version_of("torch-tpu") or tpu.generation in XLA_ONLY_CHIPS:
        return "xla" if xla else None
    return "xla" if xla and release(xla)[:2] == release(version_of("torch") or "")[:2] else "tpu"
