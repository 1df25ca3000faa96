"""Store frozen weights once for a run, in a file that its checkpoints refer to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kit.checkpoints import files
from kit.checkpoints.identity.describing import to_numpy
from kit.checkpoints.identity.hashing import digest, hash_array

KEY = "frozen"
# Below this size the saving is too small to be worth a checkpoint that needs a second file.
_LEAST_BYTES = 2**20

# The keys that lead to an array inside a checkpoint's state.
Place = tuple[Any, ...]


def _owner(state: Any, place: Place) -> Any:
    return functools.reduce(operator.getitem, place[:-1], state)


class FrozenWeights:
    """Arrays are matched by their contents, so one that changes after all simply stays in the checkpoint."""

    def __init__(self, ending: str) -> None:
        self._ending, self._name = ending, ""
        self._digests: set[str] = set()

    def take_out(
        self, state: dict[str, Any], places: Iterable[Place], folder: Path, write: Callable[[Any, Path], None]
    ) -> None:
        arrays = {place: _owner(state, place)[place[-1]] for place in places}
        if sum(array.nbytes for array in arrays.values()) < _LEAST_BYTES:
            return
        digests = {
            place: digest(f"{tuple(array.shape)} {array.dtype} {hash_array(array.reshape(-1), to_numpy)[0]}")
            for place, array in arrays.items()
        }
        if not (self._name and (folder / self._name).is_file()):
            self._digests = set(digests.values())
            self._name = f"frozen-{digest(str(sorted(self._digests)))}{self._ending}"
            write({digests[place]: array for place, array in arrays.items()}, folder / self._name)
        shared = [(place, each) for place, each in digests.items() if each in self._digests]
        for place, _ in shared:
            _owner(state, place)[place[-1]] = None
        state[KEY] = {"file": self._name, "places": shared}

    def put_back(self, state: Any, folder: Path, read: Callable[[Path], Any]) -> None:
        if not (isinstance(state, dict) and (shared := state.pop(KEY, None))):
            return
        path = folder / Path(shared["file"]).name
        if not path.is_file():
            raise ValueError(f"it needs the frozen weights in {path.name}, which is not beside it")
        files.verify(path)
        arrays = read(path)
        for place, each in shared["places"]:
            _owner(state, place)[place[-1]] = arrays[each]
        self._name, self._digests = path.name, set(arrays)
