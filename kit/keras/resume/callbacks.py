"""Save and restore the state that callbacks keep between epochs."""

from __future__ import annotations

import copy
from collections import Counter
from contextlib import ExitStack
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

from kit.checkpoints.identity import Options
from kit.keras import private
from kit.keras.patches import shadowed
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


class Memories:
    """The states of a run's callbacks.

    A callback is identified by its class, the value that it monitors, and its order among callbacks that have
    both in common.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self._named: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if _attributes(_STATE, callback) or _has_own_state(callback):
                name = type(callback).__name__
                name += f"({callback.monitor})" if hasattr(callback, "monitor") else ""
                seen[name] += 1
                self._named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback

    def of_kind(self, kind: type) -> dict[str, Any]:
        return {name: callback for name, callback in self._named.items() if isinstance(callback, kind)}

    def has_all(self, saved: dict[str, Any]) -> bool:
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

    def fetch(self) -> dict[str, Any]:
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
                changes.enter_context(shadowed(logger, "append", True))
                changes.enter_context(shadowed(logger, "append_header", True))

    def restore(self, saved: dict[str, Any]) -> None:
        for name, callback in self._named.items():
            state = copy.deepcopy(saved.get(name, {}))
            vars(callback).update(state.get("attributes", {}))
            if "own" in state and _has_own_state(callback):
                callback.load_state_dict(state["own"])
