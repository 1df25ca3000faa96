"""Read and write a checkpoint: nested plain values and arrays in one .npz file, without pickle."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kit.checkpoints import files
from kit.errors import KitError

ENDING, VERSION = ".npz", 2


def write(state: Mapping[str, Any], path: Path) -> None:
    arrays: dict[str, Any] = {}
    index = {"format": "kit.keras", "version": VERSION, "state": encode(state, arrays)}
    with files.writing(path) as partial, partial.open("wb") as file:
        np.savez(file, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **arrays)


def read(path: Path) -> Any:
    with np.load(path, allow_pickle=False) as arrays:
        index = json.loads(arrays["index"].tobytes())
        if index["version"] not in (1, VERSION):
            raise KitError(
                f"The checkpoint has format version {index['version']}, from a newer kit. Update the kit."
            )
        return _decode(index["state"], arrays)


def encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Return `value` in a form that JSON can store, and move the arrays in it to `arrays`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[encode(key, arrays), encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise TypeError(
            f"A checkpoint cannot store a {type(value).__name__}. Use only numbers, strings, None and "
            "arrays, in lists, tuples and dicts."
        )
    name = str(len(arrays))
    # NumPy's files lose the dtypes bfloat16 and float8, so store them as float32, which is exact:
    # https://github.com/jax-ml/ml_dtypes/issues/41
    is_foreign = value.dtype.isbuiltin == 2
    arrays[name] = value.astype(np.float32) if is_foreign else value
    return {"array": name, "dtype": value.dtype.name if is_foreign else None}


def _decode(value: Any, arrays: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {_decode(key, arrays): _decode(item, arrays) for key, item in value["dict"]}
    if "tuple" in value:
        return tuple(_decode(value["tuple"], arrays))
    array = arrays[value["array"]]
    return (array.astype(value["dtype"]) if value["dtype"] else array)[()]
