"""The choice between PyTorch's two TPU back ends, made from metadata before either is imported."""

from __future__ import annotations

from typing import Literal

from kit.runtime.machine import Machine
from kit.runtime.packages import installed_version, release
from kit.runtime.tpu import find_tpu
from kit.runtime.versions import XLA_ONLY_CHIPS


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
