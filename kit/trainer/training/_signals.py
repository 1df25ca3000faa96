"""Hold an interrupt or SIGTERM back until the iteration has ended and a snapshot is safe."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any


class HeldSignals:
    """On leaving the block, the signal goes to the handler that it would have reached without it."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> HeldSignals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def _hold(self, number: int, frame: FrameType | None) -> None:
        # A second interrupt means now. A forked child inherits this handler, and must still be stoppable.
        is_child = os.getpid() != self._pid
        if (is_child and number == signal.SIGTERM) or (
            not is_child and self.received == number == signal.SIGINT
        ):
            self.received = number
            self._release()
        else:
            self.received = number
            # A SIGTERM for the whole process group ends a DataLoader's workers, at which torch would raise.
            child_ended = getattr(signal, "SIGCHLD", None)
            if child_ended and number == signal.SIGTERM and callable(signal.getsignal(child_ended)):
                self._handlers.setdefault(child_ended, signal.signal(child_ended, lambda *_: None))

    def _release(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self.received = self.received, 0
        if number:
            # SIGTERM's default ends the process without flushing.
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, OSError, RuntimeError, ValueError):
                    stream.flush()
            signal.raise_signal(number)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.received = 0  # The error ends the run too, and says more, such as that the disk is full.
        self._release()
