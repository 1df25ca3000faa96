"""Which service this is, how long a session lasts there, and which folder outlives it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kit.runtime.tpu import find_tpu

DRIVE = Path("/content/drive/MyDrive")


@dataclass(frozen=True)
class Platform:
    name: Literal["kaggle", "colab", "local"]
    batch: bool = False
    time_limit_hours: float | None = None
    kept_folder: Path | None = None  # None on Colab until Drive is mounted

    @property
    def title(self) -> str:
        return "Local machine" if self.name == "local" else self.name.title()


def identify_platform(env: Mapping[str, str], *, colab: bool, drive_mounted: bool, has_tpu: bool) -> Platform:
    # Kaggle comes first: its CPU and GPU images are built on Colab's and inherit its marks.
    if run_type := env.get("KAGGLE_KERNEL_RUN_TYPE"):
        hours = 9.0 if has_tpu else 12.0
        return Platform("kaggle", run_type.lower() == "batch", hours, Path("/kaggle/working"))
    if colab:
        return Platform("colab", False, 12.0, DRIVE if drive_mounted else None)
    return Platform("local", kept_folder=Path())


def ipython_shell() -> Any:
    """The running IPython shell, if any, without importing IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def has_colab_marks() -> bool:
    return "google.colab" in str(type(ipython_shell())) or os.access("/var/colab/hostname", os.F_OK)


def is_drive_mounted() -> bool:
    return os.access(DRIVE, os.F_OK)


def detect_platform() -> Platform:
    return identify_platform(
        os.environ, colab=has_colab_marks(), drive_mounted=is_drive_mounted(), has_tpu=find_tpu() is not None
    )
