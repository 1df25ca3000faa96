"""Write files that `torch.load` can open on any machine with its default arguments."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from kit._atomic import atomic_path
from kit._lines import warn
from kit.pytorch.nested import from_numpy, split, to_cpu


def _portable(value: Any) -> Any:
    """Replace the values that `torch.load` rejects by default with plain equivalents, where those exist."""
    if type(value) in (dict, defaultdict):
        return {_portable(key): _portable(item) for key, item in value.items()}
    if type(value) is set:
        return set(map(_portable, value))
    if parts := split(value):
        return parts[1](list(map(_portable, parts[0])))
    # In pandas 3, `.values` can return an extension array instead of a NumPy array.
    if hasattr(value, "to_numpy") and not hasattr(value, "index"):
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
    # Users expect a whole module to need `weights_only=False`, so only warn about other objects, such as an
    # `argparse.Namespace` inside a checkpoint.
    if refused and not isinstance(value, torch.nn.Module):
        warn(
            f"{path} can be opened only with `torch.load(..., weights_only=False)`, because it contains "
            f"{', '.join(sorted(refused)[:3])}. To avoid that, save state dicts instead of objects, and "
            "save settings as a dict, such as `vars(args)`.",
        )
