import tempfile
import time

import pytest

from kit.runtime import platforms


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
