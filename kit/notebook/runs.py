"""A folder of checkpoints for each choice of settings."""

from __future__ import annotations

import functools
import json
import operator
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kit._atomic import write_text
from kit.checkpoints import places
from kit.checkpoints.identity import Describer
from kit.checkpoints.version_1 import as_setting

_READABLE = re.compile(r"[A-Za-z0-9.+-]{1,24}")
_OWNER = "settings.txt"


def _plain_sum(numbers: Iterable[float]) -> float:
    return functools.reduce(operator.add, numbers, 0)


def _compensated_sum(numbers: Iterable[float]) -> float:
    """Add as `sum` does since Python 3.12, by Neumaier's method."""
    total: float = 0
    lost: float = 0
    for number in numbers:
        larger, smaller = sorted((total, number), key=abs, reverse=True)
        total += number
        lost += (larger - total) + smaller
    return total + lost


_SUMS = (_compensated_sum, _plain_sum)


def run_folder(root: str | os.PathLike[str], /, **settings: Any) -> Path:
    """Name a checkpoint folder after the settings of a run.

    If you change a setting, you get another folder, so training starts from the beginning. If you change the
    setting back, you get the earlier folder, so that run resumes. The folder is not created.
    `kit.Checkpoints.named` does this for every change to a run, without a list of settings.

    Args:
        root: The parent folder.
        **settings: The values that identify the run. A number or a short word appears in the name as it is.
            Any other value appears as a checksum. For a dataset, the checksum covers its length and a sample
            of its rows. Pass data as integers, such as labels or raw pixels, because floats can round
            differently on another machine.

    Returns:
        The path of a folder directly under `root`.

    Raises:
        ValueError: `root` is empty, or no setting is given.

    Example:
        >>> from kit.notebook import run_folder
        >>> run_folder("runs/cnn", batch_size=64, lr=0.001).as_posix()
        'runs/cnn/batch_size-64_lr-0.001'
        >>> run_folder("runs/cnn", labels=[0, 1, 1, 0]).name
        'labels-0b64cb5b'
    """
    if not os.fspath(root).strip() or not settings:
        raise ValueError('Name a folder and some settings, as in run_folder("runs/cnn", batch_size=64).')
    # A name's checksum depended on how `sum` rounds, which Python 3.12 changed. Either name is found again.
    released = [_path(root, {k: as_setting(v, add) for k, v in settings.items()}) for add in _SUMS]
    folder = next(filter(_copies, released), released[0])
    if not any(map(_is_object, settings.values())):
        return folder
    # Such a name has only the class of an object, so the first configuration that asks for it keeps it.
    described = {
        k: Describer().describe(v) if _is_object(v) else as_setting(v, _SUMS[0]) for k, v in settings.items()
    }
    own = _path(root, described)
    owners = {path.read_text("utf-8") for copy in _copies(folder) if (path := copy / _OWNER).is_file()}
    if not _copies(folder) or owners - {own.name}:
        return own
    write_text(folder / _OWNER, own.name)
    return folder


def _is_object(value: Any) -> bool:
    """Return whether `as_setting` would reduce the value, or one inside it, to the name of its class."""
    setting = as_setting(value)
    if (
        isinstance(setting, list | dict)
        and isinstance(value, list | tuple | dict)
        and len(setting) == len(value)
    ):
        return any(map(_is_object, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, str) and setting == type(value).__name__


def _copies(folder: Path) -> list[Path]:
    return [each for each in (folder, *places.earlier_outputs(folder)) if each.is_dir()]


def _path(root: str | os.PathLike[str], settings: dict[str, Any]) -> Path:
    return Path(root, "_".join(f"{name}-{_word(value)}" for name, value in settings.items()))


def _word(setting: Any) -> str:
    if _READABLE.fullmatch(str(setting)):
        return str(setting)
    return f"{zlib.crc32(json.dumps(setting, sort_keys=True).encode()):08x}"
