"""Which folders survive the end of a Colab or Kaggle session, and where to find them in the next one."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from kit.rehearsal import max_steps
from kit.runtime import platforms

LOCAL = Path("runs")


def lasting_folder() -> Path:
    """Return the folder for named runs, which outlasts the session wherever that is possible."""
    platform = platforms.detect_platform()
    if platform.kept_folder is None and not max_steps():
        _ask_for_drive()
    kept = platforms.detect_platform().kept_folder
    return kept / LOCAL if kept else LOCAL


@functools.cache
def _ask_for_drive() -> None:
    print("Connect Google Drive, so that training can continue after this session ends.", flush=True)
    try:
        importlib.import_module("google.colab.drive").mount(str(platforms.DRIVE.parent))
    except Exception as error:  # Declining, a time-out and a script without a browser raise different types.
        print(
            f"Drive is not mounted ({error}). Training goes on, but its checkpoints in {LOCAL}/ are lost "
            "when this session ends. To keep them, mount Drive and run the notebook again."
        )


def warn_if_not_kept(folder: Path, is_named: bool) -> None:
    platform, folder = platforms.detect_platform(), folder.resolve()
    # `named` has already said that Drive is missing.
    if platform.name == "colab" and platforms.drive_of(folder) is None and not is_named:
        advice = f"Mount Drive, and choose a folder under {platforms.DRIVE}."
    elif platform.name == "kaggle" and not folder.is_relative_to(platforms.KAGGLE_WORKING.resolve()):
        advice = f"Choose a folder under {platforms.KAGGLE_WORKING}."
    elif platform.name == "kaggle" and not platform.batch:
        advice = (
            "An interactive session keeps its files only if Persistence is turned on. For a long run, use "
            "`kit kaggle run`, or use Save Version and attach its output to a copy of this notebook."
        )
    else:
        return
    warnings.warn(f"{folder} is not kept when this {platform.title} session ends. {advice}", stacklevel=2)


def earlier_outputs(folder: Path) -> list[Path]:
    """Return the copies of `folder` in earlier Kaggle outputs that are attached as notebooks or datasets."""
    try:
        inside = folder.resolve().relative_to(platforms.KAGGLE_WORKING.resolve())
    except ValueError:
        return []
    # Unlike Path.is_dir, os.path.isdir does not raise for an input that this user may not read.
    return [output / inside for output in platforms.kaggle_inputs() if os.path.isdir(output / inside)]  # noqa: PTH112


def flush(folder: Path) -> None:
    """Wait until Google Drive has uploaded the folder.

    Colab offers this only together with unmounting, so Drive is mounted again afterwards. See
    `flush_and_unmount` in https://github.com/googlecolab/colabtools/blob/0270a01/google/colab/drive.py
    """
    mount, drive = platforms.drive_of(folder.resolve()), sys.modules.get("google.colab.drive")
    if mount is None:
        return
    if drive is None or _has_files_open(mount):
        print("Drive may still be uploading. Call `drive.flush_and_unmount()` before you end the session.")
        return
    print("Waiting for Drive to upload the checkpoint.", flush=True)
    working = Path.cwd()
    try:
        drive.flush_and_unmount()
        drive.mount(str(mount))
        os.chdir(working)  # The working directory may have been on the old mount.
    except Exception as error:
        warnings.warn(f"Drive is not mounted after the upload ({error}). Mount it again.", stacklevel=2)


def _has_files_open(mount: Path) -> bool:
    """Return whether this process has files open on Drive, such as a dataset. Unmounting would break them."""
    names = []
    with suppress(OSError):
        names += Path("/proc/self/maps").read_text(errors="replace").splitlines()
        names += [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    return any(f"{mount}{os.sep}" in name for name in names)
