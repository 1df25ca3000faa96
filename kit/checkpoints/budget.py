"""End a run before the platform cuts it off."""

from __future__ import annotations

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kit.runtime.platforms import detect_platform

_MARGIN_SHARE, _LONGEST_MARGIN_MINUTES = 0.05, 15.0
_STOP_FILE = "_KIT_OUT_OF_TIME"


def process_age(pid: int) -> float:
    """Seconds since a process started."""
    # Only a platform's own limit needs this, and both platforms ship psutil.
    import psutil

    return float(time.time() - psutil.Process(pid).create_time())


class Budget:
    """`hours` from now, or else the platform's limit from the start of the kernel."""

    def __init__(self, hours: float | None = None, margin_minutes: float | None = None) -> None:
        if hours is not None and not hours > 0:
            raise ValueError(f"hours must be above 0, or None for the platform's limit, not {hours!r}.")
        self.hours = hours or detect_platform().time_limit_hours or math.inf
        if margin_minutes is None:
            margin_minutes = min(_LONGEST_MARGIN_MINUTES, _MARGIN_SHARE * self.hours * 60)
        if not 0 <= margin_minutes < self.hours * 60:
            raise ValueError(f"margin_minutes must be from 0 to under the budget, not {margin_minutes!r}.")
        self.margin_minutes = margin_minutes
        used = process_age(_kernel_id()) if hours is None and self.hours < math.inf else 0.0
        # By the wall clock, which also runs while training is interrupted or the machine sleeps.
        self._ends_at = time.time() + self.hours * 3600 - margin_minutes * 60 - used
        self._deadline, self._last_asked, self._slowest = math.inf, 0.0, 0.0

    def seconds_left(self) -> float:
        return self._ends_at - time.time()

    def begin(self, now: float, seconds_left: float) -> None:
        """Training starts or goes on. `now` is on any clock that runs for as long as it lasts."""
        self._deadline, self._last_asked = now + seconds_left, now

    def is_spent(self, now: float) -> bool:
        """Whether the longest stretch between two questions would no longer fit."""
        self._slowest, self._last_asked = max(self._slowest, now - self._last_asked), now
        return now + self._slowest >= self._deadline


@contextmanager
def watching_for_stops() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether a budget has cut training short inside the block, here or in a worker."""
    outer = os.environ.get(_STOP_FILE)
    with tempfile.TemporaryDirectory(prefix="kit-") as folder:
        os.environ[_STOP_FILE] = mark = outer or str(Path(folder, "out-of-time"))
        try:
            yield Path(mark).exists
        finally:
            if outer is None:
                del os.environ[_STOP_FILE]


def note_stop() -> None:
    if mark := os.environ.get(_STOP_FILE):
        Path(mark).touch()


def _kernel_id() -> int:
    # The workers of `launch` are younger than the kernel that started them.
    return os.getppid() if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 else os.getpid()
