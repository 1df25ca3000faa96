"""Progress, speed and curves of one training run."""

from __future__ import annotations

import math
import numbers
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TextIO

from kit.display import frontend
from kit.display.curves import COLOURS, Curves, curves_figure, plain_number
from kit.display.pictures import LivePicture, save_figure
from kit.display.svg import curves_svg
from kit.display.text import duration, escape, named_numbers, number

MAX_POINTS = 512

# Lines that are printed on a timer start with this prefix, so that tools can filter them out.
PROGRESS_PREFIX = "[progress] "
_BLUE, _ORANGE, _GREEN = COLOURS[:3]
_WIDTH = "806px"  # This is the width of two curve panels.

MAX_CURVES = 256
PRINTED_ROWS = 200
# XLA compiles a training step twice, because the optimizer's state exists only from the second step on.
_WARM_UP_CALLS = 2
_COMPILERS = ("torch_xla", "torch_tpu", "jax", "tensorflow")


class Series:
    """One curve, in a fixed amount of memory. When it is full, neighbouring points merge into their mean."""

    def __init__(self) -> None:
        self.count = 0
        self._per_point = 1
        # Each point is the sums of step, epoch and value, and their count.
        self._sums: list[list[float]] = []

    def add(self, step: float, epoch: float, value: float) -> None:
        self.count += 1
        if self._sums and self._sums[-1][3] < self._per_point:
            last = self._sums[-1]
            last[0] += step
            last[1] += epoch
            last[2] += value
            last[3] += 1
            return
        if len(self._sums) == MAX_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
            self._per_point *= 2
        self._sums.append([step, epoch, value, 1])

    @property
    def has_epochs(self) -> bool:
        return not any(math.isnan(point[1]) for point in self._sums)

    def points(self, by_epoch: bool) -> tuple[list[float], list[float]]:
        column = 1 if by_epoch else 0
        return [p[column] / p[3] for p in self._sums], [p[2] / p[3] for p in self._sums]


@dataclass(frozen=True)
class Status:
    fraction: float | None
    facts: list[str]
    latest: Mapping[str, float]

    def line(self, title: str) -> str:
        line = (f"{title}: " if title else "") + ", ".join(self.facts)
        return f"{line}; {named_numbers(self.latest)}" if self.latest else line


class PlainProgress:
    """Progress as plain lines, for a terminal or a batch run."""

    def __init__(self, title: str, out: TextIO | None) -> None:
        self._title = title
        self._out = out

    def show(self, status: Status) -> None:
        frontend.print_line(PROGRESS_PREFIX + status.line(self._title), self._out)

    def close(self, status: Status, finished: bool) -> None:
        frontend.print_line(status.line(self._title), self._out)


class LiveProgress:
    """A progress bar in plain HTML. Unlike a widget, it stays in the notebook if the session is cut off."""

    def __init__(self, title: str, status: Status) -> None:
        self._title = title
        self._slot = frontend.Slot()
        self.show(status)

    def show(self, status: Status, colour: str = _BLUE) -> None:
        self._slot.show({"text/html": self._html(status, colour), "text/plain": status.line(self._title)})

    def close(self, status: Status, finished: bool) -> None:
        self.show(status, _GREEN if finished else _ORANGE)

    def _html(self, status: Status, colour: str) -> str:
        title = (
            f'<b style="font-size:15px;margin-right:12px">{escape(self._title)}</b> ' if self._title else ""
        )
        bar = ""
        if status.fraction is not None:
            percent = f"{100 * status.fraction:.1f}"
            bar = (
                f'<div role="progressbar" aria-valuenow="{percent}" style="margin:6px 0;border-radius:4px;'
                f'background-color:rgba(128,128,128,0.2)"><div style="width:{percent}%;height:8px;'
                f'border-radius:4px;background-color:{colour}"></div></div>'
            )
        latest = " ".join(
            f'<span style="display:inline-block;margin-right:16px">{escape(name)} '
            f"<b>{number(value)}</b></span>"
            for name, value in status.latest.items()
        )
        return (
            f'<div class="kit-dashboard" style="max-width:{_WIDTH};font-size:13px;line-height:20px;'
            f'font-variant-numeric:tabular-nums"><div>{title}{" · ".join(map(escape, status.facts))}</div>'
            f"{bar}<div>{latest}</div></div>"
        )


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, such as len(batch), not {type(value).__name__}.")
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, not {value}.")
    return int(value)


class Dashboard:
    """Shows the progress, speed and learning curves of one training run.

    In an interactive notebook, the dashboard is a progress bar and curves that update in place. In a terminal
    or a Kaggle batch run, it prints plain lines. Use it in a `with` block, or call `close()` at the end. When
    several workers run the same loop, only the first one shows anything.

    Args:
        total_steps: The number of steps in the whole run, or None if it is unknown.
        title: The name to show before the progress.
        initial_step: The number of steps that a resumed run has already taken.
        compiles: Whether the first steps compile. If so, the dashboard shows "compiling…" and reports their
            time separately. The default is True if torch_xla, TorchTPU, JAX or TensorFlow has been imported.
        out: A text stream. If given, plain lines are written to it, even in a notebook.

    Raises:
        TypeError: `total_steps` or `initial_step` is not an integer.
        ValueError: `total_steps` or `initial_step` is negative.

    Example:
        >>> from kit.display import Dashboard
        >>> with Dashboard(total_steps=4, title="CNN", compiles=False) as dashboard:
        ...     for epoch in (1, 2):
        ...         for step in range(2):
        ...             dashboard.advance(examples=32)
        ...         dashboard.log(epoch=epoch, loss=1 / epoch)
        epoch 1  loss 1.0000
        epoch 2  loss 0.5000
        CNN: done after 4 steps in ...
    """

    def __init__(
        self,
        total_steps: int | None,
        title: str = "",
        *,
        initial_step: int = 0,
        compiles: bool | None = None,
        out: TextIO | None = None,
    ) -> None:
        self._total = None if total_steps is None else _count("total_steps", total_steps)
        self._step = self._first_step = _count("initial_step", initial_step)
        self._examples = 0
        self._compiles = any(name in sys.modules for name in _COMPILERS) if compiles is None else compiles
        self._out = out
        self._series: dict[str, Series] = {}
        self._latest: dict[str, float] = {}
        self._rows = 0
        self._unprinted = False
        self._closed = False
        self._warm_up_left = _WARM_UP_CALLS
        self._warm: tuple[float, int, int] | None = None  # The time, step and examples after the warm-up.
        self._due = 0.0
        # With torch.distributed, every worker runs the same loop, and only rank 0 shows the dashboard.
        self._silent = os.environ.get("RANK", "0") not in ("", "0")
        self._live = out is None and not self._silent and frontend.is_live()
        self._progress = LiveProgress(title, self._status()) if self._live else PlainProgress(title, out)
        self._picture = LivePicture(
            lambda: curves_figure(*self._curves()),
            f"{title}: curves" if title else "curves",
            preview=lambda: curves_svg(*self._curves()),
        )
        self._throttle = frontend.Throttle(frontend.TEXT_SHARE, shortest_pause=0.25, slows_to=5)
        self._start = time.monotonic()
        self._next_line = self._start + 10
        if self._compiles and not self._live and not self._silent:
            self._progress.show(self._status())

    def __enter__(self) -> Dashboard:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(finished=error_type is None)

    def advance(self, examples: int = 0, *, steps: int = 1) -> None:
        """Count a finished training step. The call is cheap enough to make after every step.

        Args:
            examples: The number of examples that were processed, from which the speed is computed.
            steps: The number of steps to count, if one call stands for several.

        Raises:
            RuntimeError: The dashboard is closed.
            TypeError: A count is not an integer. This is noticed at the next redraw.
        """
        self._step += steps
        self._examples += examples
        if time.monotonic() >= self._due:
            self._advance_slowly()

    def log(self, /, **values: Any) -> None:
        """Add a point to one or more curves.

        Args:
            **values: A number for each curve, such as `loss=0.3`. A tensor with one element is accepted, but
                reading it waits for the device. The names `epoch` and `step` set the position on the x-axis.
                Without them, the point is placed at the current step.

        Raises:
            TypeError: A value is not a single number.
            ValueError: The dashboard would have more than 256 curves.
            RuntimeError: The dashboard is closed.
        """
        self._refuse_if_closed()
        row = {name: plain_number(name, value) for name, value in values.items()}
        names = [name for name in row if name not in ("epoch", "step")]
        new = [name for name in names if name not in self._series]
        if len(self._series) + len(new) > MAX_CURVES:
            raise ValueError(
                f"A dashboard holds at most {MAX_CURVES} curves. Log under the same names each time."
            )
        self._series.update((name, Series()) for name in new)
        self._rows += 1
        step, epoch = row.get("step", self._step or self._rows), row.get("epoch", math.nan)
        for name in names:
            self._series[name].add(step, epoch, row[name])
        self._latest.update(row)
        if not names or self._silent:
            return
        self._picture.update()
        if not self._live:
            # Printing every step would flood the output, so later values appear only in the progress lines.
            self._unprinted = all(self._series[name].count > PRINTED_ROWS for name in names)
            if not self._unprinted:
                frontend.print_line(named_numbers(row), self._out)
        self._redraw()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the curves as an image file.

        Args:
            path: The file to write. Its extension chooses the format, and the default is PNG.

        Raises:
            ValueError: Nothing has been logged yet.
        """
        if not self._series:
            raise ValueError("There are no curves to save. Call log(loss=...) first.")
        if not self._silent:
            save_figure(curves_figure(*self._curves()), path)

    def close(self, *, finished: bool = True) -> None:
        """Show the summary and the final curves as outputs that a saved notebook keeps.

        Calling it a second time does nothing.

        Args:
            finished: If False, the summary says "stopped" instead of "done".
        """
        if self._closed:
            return
        self._closed, self._due = True, 0.0
        if not self._silent:
            self._progress.close(self._summary(finished), finished)
            self._picture.close()

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise RuntimeError("This dashboard is closed. Make a new Dashboard for each run.")

    def _advance_slowly(self) -> None:
        self._refuse_if_closed()
        self._step, self._examples = _count("steps", self._step), _count("examples", self._examples)
        if self._warm_up_left:
            self._warm_up_left -= 1
            if self._warm_up_left:
                return
            self._warm = (time.monotonic(), self._step, self._examples)
        self._redraw()
        self._due = self._throttle.due if self._live else self._next_line

    def _redraw(self) -> None:
        if self._live:
            self._throttle.run(lambda: self._progress.show(self._status()))
            self._picture.refresh()
        elif (now := time.monotonic()) >= self._next_line:
            # The interval grows, so that a twelve-hour run prints fewer than two hundred lines.
            self._next_line = now + min(300, max(10, (now - self._start) / 5))
            if not self._silent:
                self._progress.show(self._status())

    def _speed(self) -> tuple[float, list[str]]:
        """Return the steps per second since the warm-up and the speed as text, or (0, []) if unknown."""
        if self._warm is None:
            return 0, []
        since, step, examples = self._warm
        seconds = time.monotonic() - since
        if self._step <= step or seconds <= 0:
            return 0, []
        step_rate, rate = (self._step - step) / seconds, (self._examples - examples) / seconds
        if not rate:
            return step_rate, [f"{step_rate:.2f} steps/s"]
        return step_rate, [f"{rate:,.0f} examples/s" if rate >= 10 else f"{rate:.2f} examples/s"]

    def _steps(self) -> str:
        if self._total in (None, self._step):
            return "1 step" if self._step == 1 else f"{self._step:,} steps"
        return f"{self._step:,} of {self._total:,} steps"

    def _fraction(self) -> float | None:
        return min(1, self._step / self._total) if self._total else None

    def _status(self) -> Status:
        step_rate, speed = self._speed()
        facts = [self._steps(), *speed]
        if self._warm is None:
            facts.append("compiling…" if self._compiles else "starting…")
        elif step_rate and self._total and self._step < self._total:
            facts.append(f"{duration((self._total - self._step) / step_rate)} left")
        return Status(self._fraction(), facts, self._latest)

    def _summary(self, finished: bool) -> Status:
        outcome = "done" if finished else "stopped"
        took, ran = duration(time.monotonic() - self._start), self._step - self._first_step
        facts = [f"{outcome} after {self._steps()} in {took}"]
        if self._first_step:
            facts = [f"{outcome} at {self._steps()}", f"of which {ran:,} since the resume, in {took}"]
        facts += self._speed()[1]
        if self._compiles and self._warm:
            facts.append(f"{duration(self._warm[0] - self._start)} for the first steps, which compile")
        return Status(self._fraction(), facts, self._latest if self._live or self._unprinted else {})

    def _curves(self) -> tuple[Curves, str]:
        by_epoch = all(series.has_epochs for series in self._series.values())
        curves = {name: series.points(by_epoch) for name, series in self._series.items()}
        return curves, "epoch" if by_epoch else "step"
