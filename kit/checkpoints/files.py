"""Write, check and remove single checkpoint files."""

from __future__ import annotations

import errno
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kit._atomic import PARTIAL_PREFIX, atomic_path

BORROWED_ENDING = ".partial"
_PARTIAL = re.compile(re.escape(PARTIAL_PREFIX) + r"[0-9a-f]+-(.+)")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """As `atomic_path`, and safe against a power cut before older files are removed."""
    try:
        with atomic_path(path) as partial:
            yield partial
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None or cause.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            cause.errno,
            f"There is no space for {path} ({cause.strerror}). Earlier snapshots are intact, and the next "
            "run goes on from the newest. Free some space, or keep fewer.",
        ) from error
    with suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def verify(path: Path) -> None:
    """`torch.load` ignores a zip file's checksums, and would return changed weights."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # They are 0 after `torch.serialization.set_crc32_options(False)`.
            if any(member.CRC for member in archive.infolist()) and (bad := archive.testzip()):
                raise ValueError(f"the checksum of {bad} is wrong")


def discard(path: Path) -> None:
    """Emptied first: a deleted file goes to Drive's trash, where it still counts against the quota."""
    with suppress(OSError):
        if not path.is_symlink() and path.stat().st_nlink == 1:
            os.truncate(path, 0)
    path.unlink(missing_ok=True)


def remove_partial_files(folder: Path, is_mine: Callable[[str], bool]) -> None:
    """Remove what a killed run was writing, given a test of the name that it would have got."""
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        if (match := _PARTIAL.fullmatch(path.name)) and is_mine(match[1].removesuffix(BORROWED_ENDING)):
            with suppress(OSError):
                discard(path)
