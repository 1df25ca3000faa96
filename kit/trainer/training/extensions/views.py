"""Extensions that display a run. They update in place in a notebook, and print plain lines elsewhere."""

from __future__ import annotations

import importlib.util
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from kit.checkpoints.files import remove_partial_files
from kit.display import Dashboard, frontend
from kit.display.curves import Curves, curves_figure
from kit.display.pictures import LivePicture, save_figure
from kit.display.svg import curves_svg
from kit.display.table import LiveTable
from kit.trainer._checks import require_count
from kit.trainer.training.extension import Extension, output_path
from kit.trainer.training.extensions.log_report import LogReport
from kit.trainer.training.trigger import (
    EACH_EPOCH,
    IntervalMeans,
    IntervalTrigger,
    TriggerLike,
    as_keys,
    training_length,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kit.trainer.training.trainer import Trainer


def _own_stream(out: TextIO | None) -> TextIO | None:
    """Return None for standard output, so that a notebook gets a display that updates in place."""
    return None if out is sys.stdout else out


def _position(trainer: Trainer) -> dict[str, float]:
    updater = trainer.updater
    return {
        "epoch": updater.epoch_detail,
        "iteration": updater.iteration,
        "elapsed_time": trainer.elapsed_time,
    }


def _was_finished(trainer: Trainer) -> bool:
    """Return whether a notebook resumed a run that had already finished. Its results are shown again."""
    return (
        frontend.in_kernel() and trainer._done and trainer.updater.iteration == trainer._first_iteration > 0
    )


class PrintReport(Extension):
    """An extension that shows the entries of a `LogReport` as a table.

    In a notebook the table updates in place. Elsewhere each new entry is printed as a line.

    Args:
        entries: The keys to show as columns, such as "epoch" and "main/loss".
        log_report: The name of a `LogReport` that was added to the trainer, or a `LogReport` object. If the
            object was not added to the trainer, this extension calls it.
        out: The text stream to print to. None uses the notebook's display or standard output.

    Raises:
        TypeError: If `log_report` is not a name or a `LogReport`.
        ValueError: During training, if the trainer has no extension with that name.
    """

    def __init__(
        self, entries: Iterable[str], log_report: str | LogReport = "LogReport", out: TextIO | None = None
    ) -> None:
        if not isinstance(log_report, str | LogReport):
            raise TypeError(f"log_report must be a LogReport or its name, not {log_report!r}.")
        self._entries, self._log_report, self._out = as_keys(entries), log_report, _own_stream(out)
        self._table: LiveTable | None = None
        self._trainer: Trainer | None = None
        self._shown = 0
        self._calls_log = isinstance(log_report, LogReport)

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # If the trainer already calls this LogReport, a second call would count each observation twice.
        if any(each is self._log_report for each in trainer._manager.of_type(LogReport).values()):
            self._calls_log = False

    def __call__(self, trainer: Trainer) -> None:
        if self._calls_log:
            self._source(trainer)(trainer)
        self._show(trainer)

    def _source(self, trainer: Trainer) -> Any:
        source = self._log_report
        return trainer.get_extension(source) if isinstance(source, str) else source

    def _show(self, trainer: Trainer) -> None:
        log = self._source(trainer).log
        if trainer.accelerator.is_main:
            self._table = self._table or LiveTable(self._entries, out=self._out)
            self._table.add(*log[self._shown :])
            self._shown = len(log)

    def finalize(self) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer and _was_finished(trainer):
            self._show(trainer)
        if self._table:
            self._table.close()
        self._table, self._shown = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {} if isinstance(self._log_report, str) else self._log_report.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and not isinstance(self._log_report, str):
            self._log_report.load_state_dict(state)


class PlotReport(Extension):
    """An extension that plots the means of reported values and saves the plot as an image.

    In a notebook the plot is also shown and updated during training, including the means of the unfinished
    interval.

    Args:
        y_keys: The key or keys of the reported values to plot.
        x_key: The value on the x axis: "iteration", "epoch", "elapsed_time" or a reported key.
        trigger: The interval over which the values are averaged for each point.
        postprocess: A function `(figure, axes, summary)` that can change the plot before it is saved. `axes`
            is the first panel, and `summary` is the latest interval's `DictSummary`.
        filename: The image's file name in `trainer.out`. None writes no file.
        marker: The Matplotlib marker for each point, or None for no markers.
        grid: Whether to draw a grid.
        file_name: Another spelling of `filename`, which some Chainer programs use.

    Raises:
        KeyError: During training, if `x_key` is not one of the values above.
    """

    def __init__(
        self,
        y_keys: str | Iterable[str],
        x_key: str = "iteration",
        trigger: TriggerLike = EACH_EPOCH,
        postprocess: Callable[..., Any] | None = None,
        filename: str | None = "plot.png",
        marker: str | None = "x",
        grid: bool = True,
        *,
        file_name: str | None = "plot.png",
    ) -> None:
        self._x_key, self._postprocess, self._marker, self._grid = x_key, postprocess, marker, grid
        self._filename = file_name if filename == "plot.png" else filename
        self._curves: dict[str, tuple[list[float], list[float]]] = {key: ([], []) for key in as_keys(y_keys)}
        self._means = IntervalMeans(dict.fromkeys([*self._curves, x_key]), trigger)
        self._summary = self._means.summary
        self._picture: LivePicture | None = None
        self._trainer: Trainer | None = None

    @staticmethod
    def available() -> bool:
        """Return whether Matplotlib is installed."""
        return importlib.util.find_spec("matplotlib") is not None

    def initialize(self, trainer: Trainer) -> None:
        self._trainer = trainer
        if self._filename and trainer.accelerator.is_main:
            path = output_path(trainer, self._filename)
            remove_partial_files(path.parent, lambda name: name == path.name)

    def __call__(self, trainer: Trainer) -> None:
        if self._means.add(trainer) or trainer.updater.iteration == 0:
            self._add_points(trainer)
            if self._filename and trainer.accelerator.is_main and self._finished():
                save_figure(self._figure(), output_path(trainer, self._filename))
        self._show(trainer)

    def _show(self, trainer: Trainer) -> None:
        if trainer.accelerator.is_main:
            self._picture = self._picture or LivePicture(
                self._figure, ", ".join(self._curves), preview=partial(self._preview, trainer)
            )
            self._picture.update()

    def _add_points(self, trainer: Trainer) -> None:
        self._summary = self._means.summary
        row = self._means.take() | _position(trainer)
        if self._x_key not in row:
            raise KeyError(
                f'x_key {self._x_key!r} was not reported. Use "epoch", "iteration", "elapsed_time" or a '
                "reported key."
            )
        for key, (xs, ys) in self._curves.items():
            if key in row:
                xs.append(row[self._x_key])
                ys.append(row[key])

    def _finished(self) -> Curves:
        return {key: curve for key, curve in self._curves.items() if curve[0]}

    def _preview(self, trainer: Trainer) -> str:
        row, curves = self._means.summary.compute_mean() | _position(trainer), {}
        for key, (xs, ys) in self._curves.items():
            if key in row and self._x_key in row:
                xs, ys = [*xs, row[self._x_key]], [*ys, row[key]]
            if xs:
                curves[key] = xs, ys
        return curves_svg(curves, self._x_key)

    def _figure(self) -> Figure:
        figure = curves_figure(self._finished(), self._x_key, marker=self._marker, grid=self._grid)
        if self._postprocess is not None:
            self._postprocess(figure, figure.axes[0], self._summary)
        return figure

    def finalize(self) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer and _was_finished(trainer):
            self._show(trainer)
        picture, self._picture = self._picture, None
        if picture and self._finished():
            picture.close()

    def state_dict(self) -> dict[str, Any]:
        return {"means": self._means.state_dict(), "curves": self._curves}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state["means"])
        for key, (xs, ys) in state["curves"].items():
            if key in self._curves:
                self._curves[key] = (list(xs), list(ys))


class ProgressBar(Extension):
    """An extension that shows the number of iterations done, the speed and the remaining time.

    In a notebook it is a bar that updates in place. Elsewhere it prints plain lines.

    Args:
        training_length: The total length, such as `(10, "epoch")`. None takes it from the stop trigger.
        update_interval: Has no effect, because the bar redraws on a timer. It is accepted so that Chainer
            programs run unchanged.
        bar_length: Has no effect, and is accepted for the same reason.
        out: The text stream to print to. None uses the notebook's display or standard output.

    Raises:
        TypeError: If `update_interval` is not an integer.
        ValueError: If `training_length` has an invalid period or unit, or `update_interval` is below 1.
    """

    def __init__(
        self,
        training_length: tuple[float, str] | None = None,
        update_interval: int = 100,
        bar_length: int = 50,
        out: TextIO | None = None,
    ) -> None:
        require_count("update_interval", update_interval)
        self._length = training_length and IntervalTrigger(*training_length).get_training_length()
        self._out = _own_stream(out)
        self._board: Dashboard | None = None
        self._trainer: Trainer | None = None
        self._iteration = self._examples = 0

    def __call__(self, trainer: Trainer) -> None:
        iteration = trainer.updater.iteration
        if not trainer.accelerator.is_main or iteration == trainer._first_iteration:
            return
        # Open the bar here and not in `initialize`. A snapshot may be loaded after `initialize`, and the
        # length of an epoch is known only after the first iteration.
        board = self._board or self._open(trainer)
        steps, self._iteration = iteration - self._iteration, iteration
        board.advance(steps * self._examples, steps=steps)

    def _open(self, trainer: Trainer) -> Dashboard:
        updater: Any = trainer.updater
        iterator = updater.get_iterator("main") if hasattr(updater, "get_iterator") else None
        self._examples = (getattr(iterator, "batch_size", 0) or 0) * getattr(updater, "_batches_per_step", 1)
        self._trainer, self._iteration = trainer, trainer._first_iteration
        total, compiles = self._total_iterations(trainer), trainer.accelerator.device.type in ("xla", "tpu")
        self._board = Dashboard(total, initial_step=self._iteration, compiles=compiles, out=self._out)
        return self._board

    def _total_iterations(self, trainer: Trainer) -> int | None:
        length, updater = self._length or training_length(trainer.stop_trigger), trainer.updater
        if length is None or math.isinf(length[0]):
            return None
        if length[1] == "iteration":
            return math.ceil(length[0])
        if not updater.epoch_detail:
            return None
        return math.ceil(round(length[0] * updater.iteration / updater.epoch_detail, 6))

    def finalize(self) -> None:
        board, trainer, self._board, self._trainer = self._board, self._trainer, None, None
        if board and trainer:
            board.advance(steps=trainer.updater.iteration - self._iteration)
            board.close(finished=trainer._done and not trainer.out_of_time)
