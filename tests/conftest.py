import os
import tempfile
import time

import pytest

from kit.runtime import platforms
from kit.runtime.packages import installed_version
from tests.isolated import ROOT, stop_workers

# The tests compile thousands of tiny programs and run each a few times, so optimizing them wastes time.
# These flags affect only how XLA generates machine code for the CPU. The notebooks run without them.
FAST_COMPILE_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_use_fusion_emitters=false",
)


def has_pinned_xla():
    """XLA aborts on a flag that it does not know, and its flags change between versions."""
    pins = (ROOT / "requirements.txt").read_text().replace(";", " ").split()
    versions = {name: installed_version(name) for name in ("jax", "torch_xla", "tensorflow-cpu")}
    return all(f"{name}=={version}" in pins for name, version in versions.items())


@pytest.fixture(scope="module", autouse=True)
def _compile_fast():
    """A test that depends on the generated code passes `XLA_FLAGS=None` to `run_python`."""
    with pytest.MonkeyPatch.context() as patch:
        if "XLA_FLAGS" not in os.environ and has_pinned_xla():
            patch.setenv("XLA_FLAGS", " ".join(FAST_COMPILE_FLAGS))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # No test should depend on what earlier runs compiled.
        yield


@pytest.fixture(scope="module", autouse=True)
def _stop_workers():
    """Files share no Worker, so that a case does not depend on which files ran before it."""
    yield
    stop_workers()


@pytest.fixture
def clock(monkeypatch):
    """A function that moves the clock forward by a number of seconds."""
    passed = [0.0]
    for name in ("time", "monotonic"):
        monkeypatch.setattr(time, name, lambda real=getattr(time, name): real() + passed[0])  # noqa: B008
    return lambda seconds: passed.__setitem__(0, passed[0] + seconds)


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    """Imitate Kaggle's folders. Each call starts a new notebook version with the last output as its input."""
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(platforms, "KAGGLE_INPUT", tmp_path / "kaggle/input")
    monkeypatch.setattr(platforms, "KAGGLE_WORKING", working := tmp_path / "kaggle/working")
    attached = tmp_path / "kaggle/input/notebooks/owner/slug"
    attached.parent.mkdir(parents=True)

    def next_version():
        if attached.exists():
            attached.rename(tmp_path / f"detached-{time.time_ns()}")
        if working.exists():
            working.rename(attached)
        working.mkdir()
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
        monkeypatch.chdir(working)
        return attached

    return next_version
