"""Detect Colab or Kaggle, the session's time limit, and the folder that survives the session."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kit.errors import KitError
from kit.runtime.tpu import find_tpu

DRIVE = Path("/content/drive/MyDrive")
KAGGLE_INPUT, KAGGLE_WORKING = Path("/kaggle/input"), Path("/kaggle/working")
_DRIVE_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")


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
    # Test for Kaggle first, because its CPU and GPU images are built on Colab's and look like Colab. See
    # https://github.com/Kaggle/kagglehub/pull/230
    if run_type := env.get("KAGGLE_KERNEL_RUN_TYPE"):
        hours = 9.0 if has_tpu else 12.0
        return Platform("kaggle", run_type.lower() == "batch", hours, KAGGLE_WORKING)
    if colab:
        return Platform("colab", False, 12.0, DRIVE if drive_mounted else None)
    return Platform("local", kept_folder=Path())


def ipython_shell() -> Any:
    """The running IPython shell, if any, without importing IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def has_colab_marks() -> bool:
    """Return whether this looks like Colab, also from a subprocess of the kernel.

    Colab tests for the same file in
    https://github.com/googlecolab/colabtools/blob/3c07d77/google/colab/drive.py
    """
    return "google.colab" in str(type(ipython_shell())) or os.access("/var/colab/hostname", os.F_OK)


def is_drive_mounted() -> bool:
    return os.access(DRIVE, os.F_OK)


def drive_of(path: Path) -> Path | None:
    """Return Google Drive's mount point if the absolute `path` is on Drive, whether or not it is mounted."""
    content = DRIVE.parent.parent
    inside = path.relative_to(content).parts if path.is_relative_to(content) else ()
    return content / inside[0] if len(inside) > 1 and inside[1] in _DRIVE_FOLDERS else None


def require_mounted(path: Path) -> None:
    """Raise KitError if `path` is on Google Drive and Drive is not mounted.

    Writing there would succeed, but would create a local folder that is lost when the session ends. That
    folder would also make Colab refuse to mount Drive. See `mount` in
    https://github.com/googlecolab/colabtools/blob/0270a01/google/colab/drive.py
    """
    path = path.resolve()
    if (mount := drive_of(path)) is None:
        return
    exists = (mount / path.relative_to(mount).parts[0]).is_dir()
    if not exists or (has_colab_marks() and not mount.is_mount()):
        message = (
            f"{path} is on Google Drive, which is not mounted, so it would be lost with this session. First "
            f'run `from google.colab import drive; drive.mount("{mount}")`.'
        )
        if exists:
            message += (
                f" A local folder {mount} is in the way of the mount. Move its files elsewhere, and "
                "delete it."
            )
        raise KitError(message)


def kaggle_inputs() -> list[Path]:
    """Return the folder of each attached competition, dataset and notebook output."""
    layouts = ("competitions/*", "datasets/*/*", "notebooks/*/*", "*")
    return [path for layout in layouts for path in sorted(KAGGLE_INPUT.glob(layout)) if path.name[0] != "."]


def detect_platform() -> Platform:
    return identify_platform(
        os.environ, colab=has_colab_marks(), drive_mounted=is_drive_mounted(), has_tpu=find_tpu() is not None
    )
