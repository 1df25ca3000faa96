"""When a run saves: by its schedule, and when its time budget stops it before the session ends."""

from __future__ import annotations

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path

import psutil

from kit._atomic import write_text
from kit.checkpoints import status
from kit.runtime.platforms import detect_platform

_MARGIN_SHARE, _LONGEST_MARGIN_MINUTES = 0.05, 15.0
_STOP_FILE = "_KIT_OUT_OF_TIME"
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}
_UNITS = (*_SECONDS, "iteration", "epoch")
# A time interval is at least this many times as long as the last save, so saving takes under 2% of the run.
_PAUSE_PER_WRITE = 60


def process_age(pid: int) -> float:
    """Return the number of seconds since a process started."""
    return float(time.time() - psutil.Process(pid).create_time())


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


class Budget:
    """A deadline: `hours` from now, or else the platform's limit from the start of the session."""

    def __init__(self, hours: float | None = None, margin_minutes: float | None = None) -> None:
        if hours is not None and not (_is_number(hours) and hours > 0):
            raise ValueError(
                f"hours must be a number above 0, or None for the platform's limit, not {hours!r}."
            )
        self.hours = hours or detect_platform().time_limit_hours or math.inf
        if margin_minutes is None:
            margin_minutes = min(_LONGEST_MARGIN_MINUTES, _MARGIN_SHARE * self.hours * 60)
        if not (_is_number(margin_minutes) and 0 <= margin_minutes < self.hours * 60):
            raise ValueError(
                f"margin_minutes must be from 0 to less than the time budget, not {margin_minutes!r}."
            )
        self.margin_minutes = margin_minutes
        used = _session_age(self.hours) if hours is None and self.hours < math.inf else 0.0
        # This uses the wall clock, which keeps running while training is paused or the machine sleeps.
        self._ends_at = time.time() + self.hours * 3600 - margin_minutes * 60 - used
        if session := status.session():
            self._ends_at = min(self._ends_at, session.ends_at)
        self._deadline, self._last_asked, self._slowest = math.inf, 0.0, 0.0

    def seconds_left(self) -> float:
        return self._ends_at - time.time()

    def begin(self, now: float, seconds_left: float) -> None:
        """Mark the start or resumption of training. `now` must use the same clock as `is_spent`."""
        self._deadline, self._last_asked = now + seconds_left, now

    def is_spent(self, now: float) -> bool:
        """Return whether the time left is shorter than the longest interval so far between two calls."""
        self._slowest, self._last_asked = max(self._slowest, now - self._last_asked), now
        return now + self._slowest >= self._deadline


@contextmanager
def watching_for_stops() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a time budget has stopped training inside the block.

    The stop is recorded in a file, so that a stop in a worker process is seen too.
    """
    outer = os.environ.get(_STOP_FILE)
    with tempfile.TemporaryDirectory(prefix="kit-") as folder:
        os.environ[_STOP_FILE] = mark = outer or str(Path(folder, "out-of-time"))
        try:
            yield Path(mark).exists
        finally:
            if outer is None:
                del os.environ[_STOP_FILE]


def note_stop(path: Path | None) -> str:
    """Record that the time budget has stopped training, and return the message that says so.

    `path` is the last checkpoint, or None for a run that began after its session was out of time.
    """
    if mark := os.environ.get(_STOP_FILE):
        Path(mark).touch()
    if path is None:
        return "This session is out of time, so this run saves nothing and starts in the next one."
    if not status.is_over():  # A Trainer without a snapshot extension has no life cycle to say this.
        status.note(path.parent, state=status.OUT_OF_TIME)
    then = "The next session continues it" if status.session() else "Run the same program again to continue"
    return f"The time budget is used up. Saved {path}. {then}."


def _session_age(limit_hours: float) -> float:
    """Return the seconds since the session's first kernel started.

    The temporary folder survives a restart of the kernel but not the session, so that start is noted there.
    """
    # The workers of `launch` start later than the kernel, so the kernel's age is the one to use.
    age = process_age(os.getppid() if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 else os.getpid())
    note = Path(tempfile.gettempdir(), "kit-session-start")
    # A note that is older than the limit is not from a session to which the limit applies.
    with suppress(OSError, ValueError):
        if age <= (noted := time.time() - float(note.read_text())) < limit_hours * 3600:
            return noted
    write_text(note, str(time.time() - age))
    return age


class Schedule:
    """Decides when to save. Every `epoch` argument is a number of completed epochs."""

    def __init__(self, every: tuple[float, str]) -> None:
        period, unit = every if isinstance(every, tuple | list) and len(every) == 2 else (None, "")
        unit = str(unit).removesuffix("s")
        if not isinstance(period, Real) or not period > 0 or unit not in _UNITS:
            raise ValueError(
                f'every must be a pair such as (10, "minute"), not {every!r}. The units are: '
                f"{', '.join(_UNITS)}."
            )
        if unit not in _SECONDS and float(period) % 1:
            raise ValueError(
                f"every takes a whole number of {unit}s, not {period}. Round it, or use a smaller unit."
            )
        self.period: float = float(period)
        self.unit: str = unit
        self._write_seconds: float = 0.0
        self.begin(0, 0)

    def begin(self, iteration: int, epoch: int) -> None:
        self.iteration, self._epoch, self._since = iteration, epoch, time.monotonic()

    def is_due(self, iteration: int, epoch: int) -> bool:
        if self.unit in _SECONDS:
            pause = max(self.period * _SECONDS[self.unit], _PAUSE_PER_WRITE * self._write_seconds)
            return time.monotonic() - self._since >= pause
        before, now = (self._epoch, epoch) if self.unit == "epoch" else (self.iteration, iteration)
        return before // self.period != now // self.period

    @contextmanager
    def saving(self, iteration: int, epoch: int) -> Iterator[None]:
        """Time a save. The block should include copying the state from the device."""
        began = time.monotonic()
        yield
        self.begin(iteration, epoch)
        self._write_seconds = self._since - began
