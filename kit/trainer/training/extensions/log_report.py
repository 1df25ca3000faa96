"""Log the means of each interval: in memory and in a JSON file, or to an experiment tracker."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit._atomic import write_text
from kit.checkpoints.files import remove_partial_files
from kit.pytorch.tracking import Tracker
from kit.trainer.training.extension import Extension, output_path
from kit.trainer.training.trigger import EACH_EPOCH, IntervalMeans, TriggerLike

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

Row = dict[str, Any]

_CLOSING = b"\n]\n"


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _lines(rows: list[Row]) -> str:
    return ",\n".join(json.dumps(row, default=_jsonable) for row in rows)


class _LogFile:
    """A JSON list that is extended in place, because rewriting it for each row would take quadratic time."""

    def __init__(self, path: Path, rows: list[Row]) -> None:
        self.path = path
        remove_partial_files(path.parent, lambda name: name == path.name)
        self._rewrite(rows)

    def _rewrite(self, rows: list[Row]) -> None:
        text = f"[\n{_lines(rows)}{_CLOSING.decode()}"
        write_text(self.path, text)
        self._rows, self._size = len(rows), len(text)

    def update(self, rows: list[Row]) -> None:
        if not 0 < self._rows < len(rows) or not self._append(rows[self._rows :]):
            self._rewrite(rows)

    def _append(self, rows: list[Row]) -> bool:
        """Return False if something else has changed the file, or if the disk is full."""
        addition = f",\n{_lines(rows)}".encode() + _CLOSING
        try:
            with self.path.open("rb+", buffering=0) as file:
                if file.seek(0, os.SEEK_END) != self._size:
                    return False
                # First make room with white space, so that a full disk leaves valid JSON behind.
                growth = len(addition) - len(_CLOSING)
                if file.write(b" " * growth) != growth:
                    return False
                file.seek(self._size - len(_CLOSING))
                file.write(addition)
        except OSError:
            return False
        self._rows, self._size = self._rows + len(rows), self._size + growth
        return True


class LogReport(Extension):
    """An extension that logs the means of the reported values, by default after each epoch.

    Each entry is added to `log` and to a JSON file in `trainer.out`. Only the new entry is written, so a long
    log does not slow this down. A snapshot, however, contains the whole log.

    Args:
        keys: The reported keys to log, such as "main/loss". None logs all of them.
        trigger: When to end an interval and log its means.
        postprocess: A function that receives each new entry, and may change it before it is stored.
        filename: The name of the file, or None for no file. It is formatted with the newest entry, so
            "log_{epoch}" writes the whole log to a new file in each epoch.
        log_name: Chainer's older name for `filename`.

    Raises:
        KeyError: During training, if `filename` uses a key that the entry does not have.
        OSError: During training, if the file cannot be written.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        trigger: TriggerLike = EACH_EPOCH,
        postprocess: Callable[[Row], Any] | None = None,
        filename: str | None = "log",
        *,
        log_name: str | None = "log",
    ) -> None:
        self._means = IntervalMeans(keys, trigger)
        self._postprocess = postprocess
        self._filename = log_name if filename == "log" else filename
        self._log: list[Row] = []
        self._file: _LogFile | None = None
        self._trainer: Trainer | None = None

    @property
    def log(self) -> list[Row]:
        """The entries so far, oldest first, including those from before a resume.

        Each is a dict with the means of one interval, "epoch", "iteration" and "elapsed_time" in seconds.
        """
        return self._log

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __call__(self, trainer: Trainer) -> None:
        updater = trainer.updater
        if self._means.add(trainer) or updater.iteration == 0:
            row: Row = self._means.take()
            row.update(epoch=updater.epoch, iteration=updater.iteration, elapsed_time=trainer.elapsed_time)
            if self._postprocess is not None:
                self._postprocess(row)
            self._log.append(row)
            self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        if self._filename is None or not trainer.accelerator.is_main:
            return
        path = output_path(trainer, os.fspath(self._filename).format(**self._log[-1]))
        if self._file is None or self._file.path != path:
            self._file = _LogFile(path, self._log)
        else:
            self._file.update(self._log)

    def finalize(self) -> None:
        trainer, self._trainer = self._trainer, None
        # A resumed run that added no row still leaves its own log, and not the longer one of a killed run.
        if trainer is not None and self._log and self._file is None:
            self._write(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"means": self._means.state_dict(), "log": self._log}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state["means"])
        self._log[:] = state["log"]
        self._file = None


class TrackReport(Extension):
    """An extension that sends the means of reported values to TensorBoard or another tracker.

    Each entry also includes the epoch, and uses the iteration as its step.

    Args:
        *destinations: One or more of these: a folder for TensorBoard logs, a `SummaryWriter`, or an object
            with a `log(dict)` method, such as a Weights & Biases run.
        keys: The reported values to send. None sends all of them.
        trigger: The interval over which the values are averaged and then sent.

    Raises:
        TypeError: If there is no destination, or a destination is none of the above.
        KitError: During training, if a destination is a folder and TensorBoard is not installed.
    """

    def __init__(
        self, *destinations: Any, keys: Iterable[str] | None = None, trigger: TriggerLike = EACH_EPOCH
    ) -> None:
        self._tracker, self._means = Tracker(*destinations), IntervalMeans(keys, trigger)

    def __call__(self, trainer: Trainer) -> None:
        if self._means.add(trainer):
            row = {**self._means.take(), "epoch": trainer.updater.epoch_detail}
            self._tracker.log(row, trainer.updater.iteration)

    def finalize(self) -> None:
        self._tracker.close()

    def state_dict(self) -> dict[str, Any]:
        return self._means.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state)
