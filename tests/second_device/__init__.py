"""A stand-in for a GPU or for TorchTPU: a torch device that is not the CPU, but computes on it.

`import torch` loads it in any process that has the variables from `environment`, as it loads TorchTPU. Under
the name "gpu" the kit gives it the code that CUDA runs, and under "tpu" the code that TorchTPU runs. It shows
tensors on the wrong device, reads back to the host, and misuse of autocast and generators. It says nothing
about the real devices' kernels, rounding, speed or races.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from importlib import metadata, util
from pathlib import Path

import pytest

from kit.data.search import cache_folder
from tests import isolated

SOURCE = Path(__file__).with_name("device.cpp")
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
needs_compiler = pytest.mark.skipif(
    not (COMPILER and util.find_spec("torch")), reason="the second device needs torch and a C++ compiler"
)


@functools.cache
def _built():
    """Return a folder that holds the compiled device and its entry point. It is kept for later runs."""
    torch = Path(util.find_spec("torch").origin).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {metadata.version('torch')}".encode()).hexdigest()
    folder = cache_folder() / "second-device" / key[:16]
    (entry := folder / "second_device-0.dist-info").mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "device.so").exists():
            (entry / "METADATA").write_text("Metadata-Version: 2.1\nName: second-device\nVersion: 0\n")
            (entry / "entry_points.txt").write_text(f"[torch.backends]\nsecond = {__name__}.plugin:load\n")
            options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", "-o", folder / "partial"]
            libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([COMPILER, SOURCE, *options, *libraries], check=True)
            (folder / "partial").rename(folder / "device.so")
    return folder


def environment(name="gpu", devices=1):
    """Return the variables that give a process one or two devices, which `Accelerator()` then chooses."""
    paths = [_built(), isolated.ROOT, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "SECOND_DEVICE": f"{name}:{devices}:{_built() / 'device.so'}",
        "KIT_DEVICE": "auto",
    }


class Worker(isolated.Worker):
    """A Worker on the second device. With two `processes`, each has its own device."""

    def __init__(self, name="gpu", processes=1, devices=1):
        super().__init__(processes)
        self._device = name, max(processes, devices)

    def _start(self):
        self._environment = environment(*self._device)
        super()._start()
