"""Find TPU chips, and the processes that use them, from sysfs and procfs.

Nothing here opens a chip or uses the network. torch_xla's own queries ask the cloud metadata server without a
timeout. See `get_tpu_env` in https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/_internal/tpu.py
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# The PCI ids are those that Google's tpu-info uses. See
# https://github.com/AI-Hypercomputer/cloud-accelerator-diagnostics/blob/fe85c12/tpu_info/tpu_info/device.py
GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0063": "v5e",
    "0x0062": "v5p",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_V2_SUBSYSTEM = "0x004e"  # v2 and v3 share a device id
XLA_ONLY_CHIPS = ("v2", "v3", "v4")  # TorchTPU needs a newer one.
_NODE = re.compile(r"/dev/(accel|vfio/)\d+")


@dataclass(frozen=True)
class PciDevice:
    vendor: str
    device: str
    subsystem_device: str = ""


@dataclass(frozen=True)
class Tpu:
    generation: str
    chips: int
    devices: int

    @property
    def accelerator_type(self) -> str:
        """Cloud TPU's name for this machine. The number counts cores, and v4 and v5p have two per device."""
        name = {"v5e": "v5litepod", "7x": "tpu7x"}.get(self.generation, self.generation)
        return f"{name}-{self.devices * (2 if self.generation in ('v4', 'v5p') else 1)}"


@dataclass(frozen=True)
class Holder:
    """A process with a TPU device node open. Its arguments are left out: they may hold secrets."""

    pid: int
    name: str


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_pci(root: Path = Path("/sys/bus/pci/devices")) -> tuple[PciDevice, ...]:
    """Google's PCI devices, which include network cards and disks as well as TPUs."""
    return tuple(
        PciDevice(GOOGLE, read_text(entry / "device"), read_text(entry / "subsystem_device"))
        for entry in sorted(root.glob("*"))
        if read_text(entry / "vendor") == GOOGLE
    )


def identify_tpu(pci: Iterable[PciDevice]) -> Tpu | None:
    entries = [entry for entry in pci if entry.vendor == GOOGLE and entry.device in _GENERATIONS]
    if not entries:
        return None
    generation, count = _GENERATIONS[entries[0].device], len(entries)
    if generation == "v3":
        return Tpu("v2" if entries[0].subsystem_device == _V2_SUBSYSTEM else "v3", count, 2 * count)
    if generation == "7x":  # each of a chip's two devices has its own entry
        return Tpu(generation, (count + 1) // 2, count)
    return Tpu(generation, count, count)


def find_tpu() -> Tpu | None:
    return identify_tpu(read_pci())


def find_holders(proc: Path = Path("/proc"), node: re.Pattern[str] = _NODE) -> tuple[Holder, ...]:
    """Return the processes that have a TPU chip open, among those that this user may inspect."""
    pids = sorted(int(entry.name) for entry in proc.glob("[0-9]*") if entry.name.isdigit())
    return tuple(
        Holder(pid, read_text(proc / str(pid) / "comm"))
        for pid in pids
        if _holds(proc / str(pid) / "fd", node)
    )


def _holds(descriptors: Path, node: re.Pattern[str]) -> bool:
    # Processes and descriptors come and go during the scan.
    with suppress(OSError):
        for link in descriptors.iterdir():
            with suppress(OSError):
                if node.fullmatch(str(link.readlink())):
                    return True
    return False
