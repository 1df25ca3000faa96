"""Collect the facts about a machine. Every diagnosis and plan is a pure function of one `Machine`."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from kit.runtime import gpu
from kit.runtime.packages import installed_version, release
from kit.runtime.platforms import (
    Platform,
    has_colab_marks,
    identify_platform,
    ipython_shell,
    is_drive_mounted,
)
from kit.runtime.tools import ToolOutput, run_tool
from kit.runtime.tpu import Holder, PciDevice, Tpu, find_holders, identify_tpu, read_pci, read_text

# This is in seconds. The tools run in parallel, so the doctor takes under a second even if they hang.
TOOL_TIMEOUT = 0.6

TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
PACKAGES = (
    *("torch", "torchvision", "torch_xla", "torch-tpu", "libtpu", "libtpu-nightly", "jax", "jaxlib"),
    *TENSORFLOWS,
    *("keras", "ipywidgets", "numpy", "transformers", "timm", "peft", "torchao"),
)
# Only these variables are read, because reports get shared in public and others may hold credentials.
VARIABLES = (
    *("KAGGLE_KERNEL_RUN_TYPE", "COLAB_TPU_ADDR", "KIT_DEVICE", "KIT_OFFLINE", "CUDA_VISIBLE_DEVICES"),
    *("PJRT_DEVICE", "JAX_PLATFORMS", "KERAS_BACKEND", "KERAS_TORCH_DEVICE"),
    *("TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"),
    *("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_TENSOR_ALLOCATOR_MAXSIZE", "XRT_TPU_CONFIG"),
)
_FRAMEWORKS = ("torch", "torch_xla", "jax", "tensorflow", "keras")
_GIB = 2**30


@dataclass(frozen=True)
class Machine:
    python: str
    system: str = "linux"
    architecture: str = "x86_64"
    glibc: str | None = None
    shared_libpython: bool = True
    notebook: bool = False
    # This has only the variables that the doctor checks.
    env: Mapping[str, str] = field(default_factory=dict)
    colab: bool = False
    drive_mounted: bool = False
    pid: int = 0
    pci: tuple[PciDevice, ...] = ()
    holders: tuple[Holder, ...] = ()
    gpu_query: ToolOutput = field(default_factory=ToolOutput)
    driver_query: ToolOutput = field(default_factory=ToolOutput)
    toolkit_query: ToolOutput = field(default_factory=ToolOutput)
    packages: Mapping[str, str] = field(default_factory=dict)
    # The lowest Python version that each package's Requires-Python allows.
    oldest_pythons: Mapping[str, str] = field(default_factory=dict)
    torch_cuda: str | None = None  # the CUDA release that torch was built with
    imported: tuple[str, ...] = ()  # frameworks that this process has loaded already
    memory_gib: float | None = None
    free_memory_gib: float | None = None
    free_disk_gib: float | None = None

    @property
    def tpu(self) -> Tpu | None:
        return identify_tpu(self.pci)

    @property
    def gpus(self) -> list[gpu.Gpu]:
        return gpu.parse_gpus(self.gpu_query)

    @property
    def driver_cuda(self) -> str | None:
        """The newest CUDA release that the driver supports."""
        return gpu.parse_driver_cuda(self.driver_query)

    @property
    def toolkit_cuda(self) -> str | None:
        return gpu.parse_toolkit(self.toolkit_query)

    @property
    def libtpu(self) -> str | None:
        return self.packages.get("libtpu") or self.packages.get("libtpu-nightly")

    @property
    def tensorflows(self) -> tuple[str, ...]:
        return tuple(name for name in TENSORFLOWS if name in self.packages)

    @property
    def platform(self) -> Platform:
        return identify_platform(
            self.env, colab=self.colab, drive_mounted=self.drive_mounted, has_tpu=self.tpu is not None
        )

    @property
    def apple_silicon(self) -> bool:
        return (self.system, self.architecture) == ("darwin", "arm64")

    @property
    def offline(self) -> bool:
        return self.env.get("KIT_OFFLINE", "") not in ("", "0")

    def minor(self, package: str) -> tuple[int, ...]:
        """Return a package's major and minor version, or () if it is not installed."""
        return release(self.packages.get(package, ""))[:2]

    @property
    def python_minor(self) -> tuple[int, ...]:
        return release(self.python)[:2]

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Machine:
        """Rebuild a machine from the `machine` entry of `kit doctor --json`."""
        facts = dict(record)
        facts["pci"] = tuple(PciDevice(**entry) for entry in facts.get("pci", ()))
        facts["holders"] = tuple(Holder(**entry) for entry in facts.get("holders", ()))
        facts["imported"] = tuple(facts.get("imported", ()))
        for query in ("gpu_query", "driver_query", "toolkit_query"):
            facts[query] = ToolOutput(**facts.get(query, {}))
        return cls(**facts)


def probe_machine(tool_timeout: float = TOOL_TIMEOUT) -> Machine:
    """Collect the facts without importing a framework, opening a device or using the network."""
    queries = (gpu.GPU_QUERY, gpu.DRIVER_QUERY, gpu.TOOLKIT_QUERY)
    with ThreadPoolExecutor(len(queries)) as pool:
        answers = [pool.submit(run_tool, query, tool_timeout) for query in queries]
        pci = read_pci()
        memory, free_memory = read_memory()
        packages = {name: version for name in PACKAGES if (version := installed_version(name))}
        return Machine(
            python=platform.python_version(),
            system=sys.platform,
            architecture=platform.machine(),
            glibc=platform.libc_ver()[1] or None if sys.platform == "linux" else None,
            shared_libpython=bool(sysconfig.get_config_var("Py_ENABLE_SHARED")),
            notebook=ipython_shell() is not None,
            env={name: os.environ[name] for name in VARIABLES if name in os.environ},
            colab=has_colab_marks(),
            drive_mounted=is_drive_mounted(),
            pid=os.getpid(),
            pci=pci,
            holders=find_holders() if identify_tpu(pci) else (),
            packages=packages,
            oldest_pythons={name: oldest for name in packages if (oldest := _oldest_python(name))},
            torch_cuda=_torch_cuda() if "torch" in packages else None,
            imported=tuple(name for name in _FRAMEWORKS if name in sys.modules),
            memory_gib=memory,
            free_memory_gib=free_memory,
            free_disk_gib=_free_disk(),
            gpu_query=answers[0].result(),
            driver_query=gpu.without_process_list(answers[1].result()),
            toolkit_query=answers[2].result(),
        )


def read_memory(root: Path = Path("/")) -> tuple[float | None, float | None]:
    """Return the total and the available memory in GiB.

    A container's cgroup limit is applied, because /proc/meminfo describes the host.
    """
    sizes = {
        name: int(kib) * 1024
        for name, kib in re.findall(r"^(\w+): +(\d+) kB", read_text(root / "proc/meminfo"), re.MULTILINE)
    }
    if "MemTotal" not in sizes:
        return _physical_memory(), None
    total, free = sizes["MemTotal"], sizes.get("MemAvailable", sizes["MemTotal"])
    cgroup = root / "sys/fs/cgroup"
    for folder, limit_file, used_key in (
        (cgroup, "memory.max", "anon"),
        (cgroup / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        limit = read_text(folder / limit_file)
        if limit.isdigit() and int(limit) < total:
            used = re.search(rf"^{used_key} (\d+)", read_text(folder / "memory.stat"), re.MULTILINE)
            total = int(limit)
            free = min(free, max(0, total - (int(used[1]) if used else 0)))
    return round(total / _GIB, 1), round(free / _GIB, 1)


def _physical_memory() -> float | None:
    try:
        return round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _GIB, 1)
    except (AttributeError, ValueError, OSError):
        return None


def _free_disk() -> float | None:
    try:
        return round(shutil.disk_usage(".").free / _GIB, 1)
    except OSError:
        return None


def _oldest_python(package: str) -> str | None:
    needs = metadata.distribution(package).read_text("METADATA") or ""
    found = re.search(r"^Requires-Python:.*>= *(\d+\.\d+)", needs, re.MULTILINE)
    return found[1] if found else None


def _torch_cuda() -> str | None:
    # PyPI's CUDA build has no "+cu" tag, so only torch/version.py distinguishes it from a CPU build.
    torch = metadata.distribution("torch")
    source = read_text(Path(str(torch.locate_file("torch/version.py"))))
    if found := re.search(r"""^cuda\b.*= *['"](\d+\.\d+)""", source, re.MULTILINE):
        return found[1]
    tag = re.search(r"\+cu(\d+)(\d)\b", torch.version)
    return f"{tag[1]}.{tag[2]}" if tag else None
