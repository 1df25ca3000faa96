"""Which folders outlive a session on Colab and Kaggle, and where earlier ones turn up again."""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from kit.runtime import platforms


def warn_if_not_kept(folder: Path) -> None:
    platform, folder = platforms.detect_platform(), folder.resolve()
    if platform.name == "colab" and platforms.drive_of(folder) is None:
        advice = f"Mount Drive, and choose a folder under {platforms.DRIVE}."
    elif platform.name == "kaggle" and not folder.is_relative_to(platforms.KAGGLE_WORKING.resolve()):
        advice = f"Choose a folder under {platforms.KAGGLE_WORKING}."
    elif platform.name == "kaggle" and not platform.batch:
        advice = (
            "An interactive session keeps it only with Persistence turned on. For a long run use Save "
            "Version, and attach that version's output to the next."
        )
    else:
        return
    warnings.warn(f"{folder} is not kept when this {platform.title} session ends. {advice}", stacklevel=2)


def earlier_outputs(folder: Path) -> list[Path]:
    """The same folder in the outputs of earlier Kaggle versions, attached as notebooks or as data sets."""
    try:
        inside = folder.resolve().relative_to(platforms.KAGGLE_WORKING.resolve())
    except ValueError:
        return []
    # os.path.isdir, because an input that may not be read is no reason to fail.
    return [output / inside for output in platforms.kaggle_inputs() if os.path.isdir(output / inside)]  # noqa: PTH112


def flush(folder: Path) -> None:
    """Wait until Drive has uploaded the folder. Colab offers that only by unmounting."""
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
        os.chdir(working)  # It may have been on the old mount.
    except Exception as error:
        warnings.warn(f"Drive is not mounted after the upload ({error}). Mount it again.", stacklevel=2)


def _has_files_open(mount: Path) -> bool:
    """Unmounting would break them, such as a data set that the next cell reads."""
    names = []
    with suppress(OSError):
        names += Path("/proc/self/maps").read_text(errors="replace").splitlines()
        names += [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    return any(f"{mount}{os.sep}" in name for name in names)
