"""Save and restore the state that callbacks keep between epochs."""

from __future__ import annotations

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from keras.callbacks import (
    CSVLogger,
    EarlyStopping,
    History,
    ModelCheckpoint,
    ReduceLROnPlateau,
    SwapEMAWeights,
    TensorBoard,
)

from kit._atomic import atomic_path, write_text
from kit.checkpoints.files import remove_partial_files
from kit.checkpoints.identity import Options
from kit.errors import KitError
from kit.keras import private
from kit.keras.hooks import overridden
from kit.keras.resume import archive

_STATE = {
    EarlyStopping: ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    ModelCheckpoint: ("best", *private.SAVER_COUNTS),
    SwapEMAWeights: private.EMA_IS_SWAPPED,
    TensorBoard: private.BOARD_COUNTS,
    CSVLogger: ("keys",),
    History: ("epoch", "history"),
}
_SETTINGS = {
    EarlyStopping: ("patience", "min_delta", "baseline", "start_from_epoch", "restore_best_weights"),
    ReduceLROnPlateau: ("patience", "min_delta", "factor", "cooldown", "min_lr"),
}


def _attributes(table: dict[type, Any], callback: Any) -> list[str]:
    return [name for kind, names in table.items() if isinstance(callback, kind) for name in names]


def _has_own_state(callback: Any) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


class CallbackStates:
    """The states of a run's callbacks.

    A callback is identified by its class, the value that it monitors, and its order among callbacks that have
    both in common.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self._named: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for kind, names in _STATE.items():
            if any(isinstance(callback, kind) for callback in callbacks):
                place = f"keras:callbacks.{kind.__name__}"
                private.Feature(f"resuming a {kind.__name__}", {place: " ".join(names)}).require()
        for callback in callbacks:
            if _attributes(_STATE, callback) or _has_own_state(callback):
                name = type(callback).__name__
                name += f"({callback.monitor})" if hasattr(callback, "monitor") else ""
                seen[name] += 1
                self._named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback

    def of_kind(self, kind: type) -> dict[str, Any]:
        return {name: callback for name, callback in self._named.items() if isinstance(callback, kind)}

    def could_stop_again(self, saved: dict[str, Any]) -> bool:
        """Return whether every callback that could have stopped the saved run is still in use."""
        return all(name in self._named for name, state in saved.items() if state["may_stop"])

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, callback in self._named.items():
            values = {each: getattr(callback, each) for each in _attributes(_SETTINGS, callback)}
            # Keras may negate `min_delta` during the first epoch (`_set_monitor_op`):
            # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/callbacks/monitor_callback.py
            if values:
                values["min_delta"] = abs(values["min_delta"])
                found[name] = Options(values)
        return found

    def capture(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._named.items():
            state: dict[str, Any] = {
                "attributes": {each: getattr(callback, each) for each in _attributes(_STATE, callback)},
                "may_stop": isinstance(callback, EarlyStopping) or not _attributes(_STATE, callback),
            }
            if isinstance(callback, CSVLogger):
                with private.open_file(callback.filename, "rb") as file:
                    state["text"] = file.read().decode()
            if _has_own_state(callback):
                state["own"] = callback.state_dict()
                try:
                    archive.encode(state["own"], {})
                except TypeError as error:
                    raise TypeError(f"{name}.state_dict() cannot be saved. {error}") from None
            states[name] = state
        return states

    def restore_logs(self, saved: dict[str, Any], changes: ExitStack) -> None:
        """Reset each CSV log to its content at the checkpoint. Call this before the loggers open their files.

        The rows that came after the checkpoint are written again when those epochs are repeated.
        """
        for name, logger in self.of_kind(CSVLogger).items():
            if name in saved:
                with private.open_file(logger.filename, "wb") as file:
                    file.write(saved[name]["text"].encode())
                changes.enter_context(overridden(logger, "append", True))
                changes.enter_context(overridden(logger, "append_header", True))

    def restore(self, saved: dict[str, Any]) -> None:
        for name, callback in self._named.items():
            state = copy.deepcopy(saved.get(name, {}))
            vars(callback).update(state.get("attributes", {}))
            if "own" in state and _has_own_state(callback):
                callback.load_state_dict(state["own"])


class BestModels:
    """Stops a resumed ModelCheckpoint from overwriting a better model from after the last checkpoint.

    It records each best model's score and SHA-256 digest just before the model file is put in place, and
    keeps the previous record too. Whenever the run is killed, one of the two records matches the file.
    """

    def __init__(self, folder: Path, callbacks: dict[str, Any]) -> None:
        self._path = folder / "best-models.json"
        self._callbacks = {name: each for name, each in callbacks.items() if "://" not in each.filepath}
        self._records: dict[str, list[dict[str, Any]]] = {}
        self.has_saved = False

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    def restore(self) -> None:
        try:
            records = json.loads(self._path.read_text())["models"] if self._path.exists() else {}
        except (ValueError, KeyError, TypeError):
            raise KitError(
                f"{self._path} is damaged, so the score of the best model is unknown. Make a copy of that "
                "model, because a worse one may replace it. Then delete the damaged file, and run again."
            ) from None
        for name, callback in self._callbacks.items():
            folder = Path(callback.filepath).parent
            noted = records.get(name, [])
            matching = [record for record in noted if _matches(record, folder)]
            self._records[name] = matching[-1:]
            # A first model from after the checkpoint may never have reached its file. It is trained again.
            is_repeated = len(noted) == 1 and noted[0]["best"] != callback.best
            if matching:
                callback.best = matching[-1]["best"]
            elif noted and not is_repeated:
                raise KitError(
                    f"The best model of this run, {noted[-1]['file']}, is missing or has changed. Put it "
                    f"back, or delete {self._path} to go on without it. A model is then saved only if the "
                    "score improves. To keep the best model between sessions, give ModelCheckpoint a path "
                    "under `checkpoints.folder`."
                )

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as changes:
            for name, callback in self._callbacks.items():
                changes.enter_context(private.around_saving(callback, partial(self._save_if_due, name)))
            yield

    def _save_if_due(self, name: str, save_model: Any, *arguments: Any, **options: Any) -> None:
        callback = self._callbacks[name]
        model, method = callback.model, "save_weights" if callback.save_weights_only else "save"
        with overridden(model, method, partial(self._write, name, getattr(model, method))):
            save_model(*arguments, **options)

    def _write(self, name: str, save: Any, file: str, **options: Any) -> None:
        callback, path = self._callbacks[name], Path(file)
        remove_partial_files(path.parent, path.name.__eq__)
        with atomic_path(path) as unfinished:
            save(str(unfinished), **options)
            if callback.save_best_only and callback.best is not None:
                record = {"file": file, "sha256": _digest(unfinished), "best": float(callback.best)}
                self._records[name] = [*self._records.get(name, [])[-1:], record]
                write_text(self._path, json.dumps({"version": 1, "models": self._records}, indent=1))
                self.has_saved = True


def _matches(record: dict[str, Any], folder: Path) -> bool:
    # The folder may have moved, so also look in `folder`, where the callback saves now.
    path = Path(record["file"])
    return record["sha256"] in map(_digest, (folder / path.name, path))


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
