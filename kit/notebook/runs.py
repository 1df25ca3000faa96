"""A folder of checkpoints for each choice of settings."""

from __future__ import annotations

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from kit.checkpoints.settings import as_setting

_READABLE = re.compile(r"[A-Za-z0-9.+-]{1,24}")


def run_folder(root: str | os.PathLike[str], /, **settings: Any) -> Path:
    """A folder under `root` that is named after `settings`, such as `batch_size-64_data-1f0c39a2`.

    Other settings then start afresh, and earlier ones find their run again. Data is named by a checksum of
    its length and some of its rows, so give it as integers: floats round differently on another machine.
    """
    if not os.fspath(root).strip() or not settings:
        raise ValueError('Name a folder and some settings, as in run_folder("runs/cnn", batch_size=64).')
    return Path(root, "_".join(f"{name}-{_word(as_setting(value))}" for name, value in settings.items()))


def _word(setting: Any) -> str:
    if _READABLE.fullmatch(str(setting)):
        return str(setting)
    return f"{zlib.crc32(json.dumps(setting, sort_keys=True).encode()):08x}"
