"""The live dashboard as a Keras callback."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import keras

from kit.display import Dashboard


class DashboardCallback(keras.callbacks.Callback):
    """Shows the dashboard during fit.

    It counts steps when they begin. A hook at the end of a step would make Keras wait for the device after
    every step (`_configure_async_dispatch`):
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/callbacks/callback_list.py
    """

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self._board: Dashboard | None = None
        self._steps = self._rows = self._batch_rows = 0
        self._in_step = False
        self._resumed: tuple[Any, int, int, int] | None = None

    def resume(self, history: Any, epoch: int, step: int, iteration: int) -> None:
        """Note that training resumes after `step` steps of `epoch`, and after `iteration` steps in total."""
        self._resumed = (history, epoch, step, iteration)

    def on_train_begin(self, logs: Any = None) -> None:
        self.close(KeyboardInterrupt)  # A failed call of Model.fit may have left the dashboard open.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps = self._rows = self._batch_rows = 0
        if self._board is None:  # The first epoch's number is not known before this hook.
            self._open(epoch)

    def _open(self, epoch: int, compiles: bool | None = None) -> None:
        steps = self.params.get("steps")
        total = steps and steps * self.params["epochs"]
        if self._resumed is None:
            self._board = Dashboard(total, self._title, initial_step=epoch * (steps or 0))
            return
        (history, epoch, self._steps, iteration), self._resumed = self._resumed, None
        done = epoch * steps + self._steps if steps else iteration
        self._board = Dashboard(total and max(total, done), self._title, initial_step=done, compiles=compiles)
        # History does not record which epochs a value is missing from, as with validation_freq, so skip such
        # values.
        whole = {name: each for name, each in history.history.items() if len(each) == len(history.epoch)}
        for place, earlier in enumerate(history.epoch):
            self._log(earlier, {name: values[place] for name, values in whole.items()})

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch and batch == self._steps:  # This is the first step of a resumed epoch.
            self._rows = self._rows_so_far()
            self._batch_rows = self._rows // batch
        elif batch and self._board:
            self._batch_rows = self._batch_rows or self._rows_so_far() // batch
            steps = batch - self._steps
            self._board.advance(steps * self._batch_rows, steps=steps)
            self._steps, self._rows = batch, batch * self._batch_rows
        self._in_step = True

    def on_test_begin(self, logs: Any = None) -> None:
        self._count_last_steps()  # Validation is about to reset the metrics.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._count_last_steps()
        self._log(epoch, logs or {})

    def _log(self, epoch: int, logs: dict[str, Any]) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, Real)}
        if self._board:
            self._board.log(**{"epoch": epoch + 1, **numbers})

    def on_train_end(self, logs: Any = None) -> None:
        if self._resumed:  # The resumed run had already finished. Show its curves anyway.
            self._open(0, compiles=False)
        self.close()

    def pause(self) -> None:
        """Close the dashboard because training stops early, between two steps."""
        self._count_last_steps()
        self.close(KeyboardInterrupt)

    def close(self, error_type: type[BaseException] | None = None, *_: object) -> None:
        board, self._board, self._resumed = self._board, None, None
        if board:
            board.close(finished=error_type is None)

    def _rows_so_far(self) -> int:
        """Return the number of examples so far in this epoch. This waits for the device.

        Keras weights the running loss by batch size, so the loss's count is right for any kind of data.
        """
        return int(keras.ops.convert_to_numpy(self.model.metrics[0].count))

    def _count_last_steps(self) -> None:
        if not (self._in_step and self._board):
            return
        self._in_step = False
        rows = self._rows_so_far() - self._rows
        steps = self.model.steps_per_execution
        if self.params.get("steps"):
            steps = min(steps, self.params["steps"] - self._steps)
        elif self._batch_rows:  # With data of unknown length, the last step finds no batch.
            steps = math.ceil(rows / self._batch_rows)
        self._board.advance(max(rows, 0), steps=max(steps, 0))
