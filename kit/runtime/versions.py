"""Which releases work together, according to the packages' metadata and the platforms' images."""

from __future__ import annotations

from dataclasses import dataclass

from kit.runtime.machine import Machine
from kit.runtime.packages import release
from kit.runtime.tpu import XLA_ONLY_CHIPS

NIGHTLY_LIBTPU_LINKS = "https://storage.googleapis.com/libtpu-releases/index.html"

TORCH_FOR_TORCH_TPU = "torch>=2.11,<=2.15.0"
LIBTPU_FOR_TORCH_TPU = (0, 0, 50)

# The jax release to install beside a libtpu. Most pairs are the pin in `jax[tpu]`. No jax release pins
# 0.0.21 or 0.0.50, so those two pairs are the ones that Colab ships.
JAX_FOR_LIBTPU: dict[tuple[int, ...], str] = {
    (0, 0, 17): "0.6.2",
    (0, 0, 20): "0.7.1",
    (0, 0, 21): "0.7.2",
    (0, 0, 23): "0.7.2",
    (0, 0, 42): "0.10.2",
    (0, 0, 44): "0.11.0",
    (0, 0, 46): "0.11.1",
    (0, 0, 48): "0.11.2",
    (0, 0, 50): "0.11.2",
}


@dataclass(frozen=True)
class XlaRelease:
    version: str  # torch and torch_xla have the same version
    libtpu: str
    oldest_python: int
    newest_python: int

    @property
    def pythons(self) -> str:
        return f"3.{self.oldest_python} to 3.{self.newest_python}"

    def runs_on(self, python: tuple[int, ...]) -> bool:
        return (3, self.oldest_python) <= python <= (3, self.newest_python)

    def fits_libtpu(self, libtpu: str) -> bool:
        return release(libtpu)[:3] == release(self.libtpu)[:3]

    def libtpu_requirement(self, python: tuple[int, ...]) -> str:
        if "dev" in self.libtpu:
            return f"libtpu-nightly=={self.libtpu}"
        # 0.0.21 has no wheel for Python 3.13, which is why `torch_xla[tpu]` cannot be installed there.
        return (
            "libtpu==0.0.21.1" if self.libtpu == "0.0.21" and python >= (3, 13) else f"libtpu=={self.libtpu}"
        )


XLA_RELEASES = {
    release(xla.version)[:2]: xla
    for xla in (
        XlaRelease("2.1.0", "0.1.dev20230825", 8, 11),
        XlaRelease("2.2.0", "0.1.dev20231130", 8, 11),
        XlaRelease("2.3.0", "0.1.dev20240322", 8, 11),
        XlaRelease("2.4.0", "0.1.dev20240612", 9, 11),
        XlaRelease("2.5.1", "0.1.dev20240916", 9, 11),
        XlaRelease("2.6.0", "0.0.7.1", 9, 11),
        XlaRelease("2.7.0", "0.0.11.1", 9, 11),
        XlaRelease("2.8.0", "0.0.17", 10, 13),
        XlaRelease("2.9.0", "0.0.21", 10, 13),
    )
}
LATEST_XLA = XLA_RELEASES[2, 9]


def torchvision_for(torch: tuple[int, ...]) -> str | None:
    return f"0.{torch[1] + 15}" if len(torch) > 1 and torch[0] == 2 else None


def xla_for_libtpu(machine: Machine) -> XlaRelease | None:
    """The torch_xla release that was built for the installed libtpu."""
    libtpu = machine.packages.get("libtpu", "")
    return next((xla for xla in XLA_RELEASES.values() if xla.fits_libtpu(libtpu)), None)


def has_xla_wheels(machine: Machine) -> bool:
    return (machine.system, machine.architecture) == ("linux", "x86_64")


def xla_obstacle(machine: Machine) -> str | None:
    """Return why no torch_xla wheel works with this machine and its torch, or None if one does."""
    xla = XLA_RELEASES.get(machine.minor("torch"))
    if not has_xla_wheels(machine):
        return (
            f"torch_xla has wheels for Linux on x86-64 only, not {machine.system} on {machine.architecture}"
        )
    if xla is None:
        return f"torch_xla has releases for torch 2.1 to 2.9 only, not {machine.packages.get('torch')}"
    if not xla.runs_on(machine.python_minor):
        return f"torch_xla {xla.version} has wheels for Python {xla.pythons} only, not {machine.python}"
    return None


def torch_suits_torch_tpu(machine: Machine) -> bool:
    return (2, 11) <= release(machine.packages.get("torch", ""))[:3] <= (2, 15, 0)


def torch_tpu_obstacle(machine: Machine) -> str | None:
    """Return why TorchTPU cannot work here even with the right torch, or None if it can."""
    if machine.python_minor < (3, 11):
        return f"TorchTPU needs Python 3.11 or newer, not {machine.python}"
    if machine.glibc and release(machine.glibc) < (2, 31):
        return f"TorchTPU needs glibc 2.31 or newer, not {machine.glibc}"
    if machine.tpu and machine.tpu.generation in XLA_ONLY_CHIPS:
        return f"TorchTPU needs a v5e or newer, not a {machine.tpu.generation}"
    return None


def libtpu_for_torch_backend(machine: Machine) -> str | None:
    """Return the pip requirement for the libtpu that the installed TorchTPU or torch_xla needs."""
    if "torch-tpu" in machine.packages:
        return f"libtpu=={'.'.join(map(str, LIBTPU_FOR_TORCH_TPU))}"
    xla = XLA_RELEASES.get(machine.minor("torch_xla"))
    return xla.libtpu_requirement(machine.python_minor) if xla else None


def libtpu_suits_torch_tpu(machine: Machine) -> bool:
    return release(machine.packages.get("libtpu", "")) >= LIBTPU_FOR_TORCH_TPU
