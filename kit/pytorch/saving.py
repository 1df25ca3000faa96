"""Write files that plain `torch.load` opens on any machine."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from kit._atomic import atomic_path
from kit.pytorch.nested import from_numpy, split, to_cpu


def _portable(value: Any) -> Any:
    """Without the values that plain `torch.load` refuses and that have a plain equal."""
    if type(value) in (dict, defaultdict):
        return {_portable(key): _portable(item) for key, item in value.items()}
    if type(value) is set:
        return set(map(_portable, value))
    if parts := split(value):
        return parts[1](list(map(_portable, parts[0])))
    if hasattr(value, "to_numpy") and not hasattr(value, "index"):  # What `.values` is in pandas 3.
        value = value.to_numpy()
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(tensor := from_numpy(value), torch.Tensor):
            return tensor
        return _portable((value.astype(str) if value.dtype.kind in "mM" else value).tolist())
    return str(value) if isinstance(value, PurePath) else value


def save(value: Any, path: str | os.PathLike[str]) -> None:
    with atomic_path(path) as partial:
        with partial.open("wb") as file:
            torch.save(_portable(to_cpu(value)), file)
        refused = torch.serialization.get_unsafe_globals_in_checkpoint(partial)
    # That a whole module needs trust is well known; that one of a checkpoint's settings does is not.
    if refused and not isinstance(value, torch.nn.Module):
        warnings.warn(
            f"{path} opens only with `torch.load(..., weights_only=False)`, because it holds "
            f"{', '.join(sorted(refused)[:3])}. Save state dicts, and settings as `vars(args)`.",
            stacklevel=5,
        )
