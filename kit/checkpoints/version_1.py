"""Read the settings that 4dcb11f and 161f84c stored, and that `run_folder` turns into names.

They are a flat dict of plain values. A dataset is a summary: its length and one number for each of a few
sampled rows. Nothing here may change, or those checkpoints and folders would no longer match.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

from kit.checkpoints.identity import Data, Difference, Tree
from kit.checkpoints.identity.comparing import differences

Adder = Callable[[Iterable[float]], float]

_SAMPLED_ROWS, _DEPTH = 48, 4
# A Dataset may hold a cache or a shuffled order beside its data, so only these attributes are trusted.
_DATA_ATTRIBUTES = (
    *("dataset", "datasets", "tensors", "samples", "data", "targets", "labels", "df"),
    *("images", "paths", "files", "texts", "x", "X", "y"),
)


def as_setting(value: Any, add: Adder = sum) -> Any:
    """Convert `value` to a plain value that can be stored. Large values are replaced by a summary."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Real) or (getattr(value, "shape", None) == () and hasattr(value, "item")):
        number = value.item() if hasattr(value, "item") else value
        return int(number) if isinstance(number, Integral) else number
    if isinstance(value, list | tuple | Mapping) and len(value) <= _SAMPLED_ROWS:
        items = list(value.values() if isinstance(value, Mapping) else value)
        if not any(len(getattr(item, "shape", ())) for item in items):
            if isinstance(value, Mapping):
                return {str(key): as_setting(item, add) for key, item in value.items()}
            return [as_setting(item, add) for item in items]
    return (
        _summary(value, add)
        if hasattr(value, "__len__") or hasattr(value, "__iter__")
        else type(value).__name__
    )


def _summary(data: Any, add: Adder) -> dict[str, Any]:
    sample: list[float] = []
    return {"rows": _sample(data, sample, _DEPTH, add), "sample": sample}


def _sample(data: Any, sample: list[float], depth: int, add: Adder) -> int | None:
    """Append to `sample` one number per sampled row of each array in `data`. Return the number of rows."""
    if (
        isinstance(data, str | bytes)
        or not depth
        or not hasattr(data, "__len__")
        or getattr(data, "shape", 1) == ()
    ):
        return None
    if isinstance(data, Mapping) and len(data) > _SAMPLED_ROWS:  # A large mapping holds examples by id.
        return len(data)
    is_array = hasattr(data, "shape") and hasattr(data, "dtype")
    if isinstance(data, Mapping) or (
        isinstance(data, tuple | list) and 0 < len(data) <= 8 and _has_rows(data[0])
    ):
        parts = [data[key] for key in sorted(data, key=str)] if isinstance(data, Mapping) else data
        return next(iter([_sample(part, sample, depth - 1, add) for part in parts]), None)
    try:
        rows = len(data)
    except TypeError:  # A stream has no length.
        return None
    if is_array or hasattr(data, "iloc") or isinstance(data, list | tuple | range):
        by_position = getattr(data, "iloc", data)
        # The stride is a prime, so that data with a short repeating pattern still gives varied samples.
        chosen = (
            range(rows) if rows <= _SAMPLED_ROWS else [n * 2654435761 % rows for n in range(_SAMPLED_ROWS)]
        )
        with suppress(Exception):  # Rows that cannot be read this way are not compared.
            sample += [_number(by_position[row], add) for row in chosen]
    else:
        attributes = getattr(data, "__dict__", {})
        # Next to a `dataset` attribute, `indices` selects a subset. Otherwise it is usually a shuffled order,
        # which changes between runs.
        names = (*_DATA_ATTRIBUTES, "indices") if "dataset" in attributes else _DATA_ATTRIBUTES
        for name in names:
            _sample(attributes.get(name), sample, depth - 1, add)
    return rows


def _has_rows(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "shape", 1) != ()


def _number(row: Any, add: Adder) -> float:
    if hasattr(row, "numpy") and not hasattr(row, "tolist"):  # This is a TensorFlow tensor.
        row = row.numpy()
    if hasattr(row, "reshape") and hasattr(row, "tolist"):
        flat = row.reshape(-1)
        row = flat[:: len(flat) // 61 + 1].tolist()
    elif hasattr(row, "tolist"):
        row = row.tolist()
    if isinstance(row, Mapping | tuple | list):
        items = list(row.values() if isinstance(row, Mapping) else row[:64])
        return add((1 + place / 7) * _number(item, add) for place, item in enumerate(items))
    if isinstance(row, str | PurePath):
        # Only the file name counts, because the same files may be mounted elsewhere in the next session.
        return zlib.crc32(str(row).rpartition("/")[2].encode(errors="replace")) % 1000
    return float(row) if isinstance(row, Real) and math.isfinite(row) else 0.0


def changes(
    saved: Mapping[str, Any], things: Mapping[str, Any], mine: Mapping[str, Tree]
) -> list[Difference]:
    """Compare stored settings with the run's `things`, whose descriptions are `mine`."""
    found = []
    for name, was in saved.items():
        root, place = _place_of(name, mine)
        if root not in things:
            continue
        if isinstance(was, dict) and was.keys() == {"rows", "sample"} and not place:
            thing = things[root]
            found += _summary_changes(
                root, was, _summary(thing.value if isinstance(thing, Data) else thing, sum)
            )
            continue
        now = mine[root]
        for key in place:
            now = now.get(key, now.get(f"[{key[1:]!r}]", {})) if isinstance(now, dict) else {}
        # Text is left out, because paths, devices and objects were stored in other words.
        if isinstance(was, int | float) and isinstance(now, int | float):
            found += [each._replace(place="".join(place)) for each in differences({root: was}, {root: now})]
        elif root.startswith("the setting ") and not place and (now := as_setting(things[root])) != was:
            found.append(Difference(root, "", f"was {str(was)[:80]} and is now {str(now)[:80]}"))
    return found


def _place_of(name: str, mine: Mapping[str, Tree]) -> tuple[str, list[str]]:
    """Return where today's description has the setting with this name."""
    if f"the setting {name}" in mine:
        return f"the setting {name}", []
    if name == "the learning rate":
        return "the optimizer", [".learning_rate"]
    if match := re.fullmatch(r"(\w+) of (layer .+)", name):
        return "the model", [f".{match[2]}", f".{match[1]}"]
    if match := re.fullmatch(r"(?P<root>.+)'s (?P<key>.+)", name) or re.fullmatch(
        r"(?P<key>\w+) of (?P<root>.+)", name
    ):
        return match["root"], [f".{match['key']}"]
    return name, []


def _summary_changes(name: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> list[Difference]:
    if was["rows"] != now["rows"]:
        return [Difference(name, "", f"had {was['rows']} rows and now has {now['rows']}")]
    # Preprocessing rounds differently on another machine.
    scale = max(map(abs, was["sample"]), default=0)
    is_close = all(abs(a - b) <= 1e-5 * scale for a, b in zip(was["sample"], now["sample"], strict=False))
    return [] if is_close else [Difference(name, "", "has other contents")]
