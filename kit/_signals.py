"""What an interrupt or SIGTERM does inside a block."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler or `timeout` sends it."""


def _install(handler: Callable[..., None], numbers: Iterable[int]) -> dict[int, Any]:
    """Return the handlers that were replaced. A signal that is ignored or handled natively stays so."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    heeded = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    return {number: signal.signal(number, handler) for number in heeded}


def _restore(handlers: dict[int, Any]) -> None:
    while handlers:
        signal.signal(*handlers.popitem())


@contextmanager
def _handling(handler: Callable[..., None], numbers: Iterable[int]) -> Iterator[None]:
    usual = _install(handler, numbers)
    try:
        yield
    finally:
        _restore(usual)


def sigterm_as_interrupt() -> AbstractContextManager[None]:
    def interrupt(*_: object) -> None:
        raise Terminated

    return _handling(interrupt, [signal.SIGTERM])


def first_stop_noted(stop: threading.Event) -> AbstractContextManager[None]:
    """The first SIGINT or SIGTERM only sets `stop`; a second interrupts."""

    def note(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    return _handling(note, _STOPS)


def pass_on(number: int) -> None:
    """Give a signal that was caught to its present handler."""
    # SIGTERM's default ends the process without flushing.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()
    signal.raise_signal(number)


class StepInterrupts:
    """Holds an interrupt back during a step only. Installing a handler for every step would cost too much."""

    def __init__(self) -> None:
        self._in_step = self._waiting = False

    def between_steps(self) -> AbstractContextManager[None]:
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return _handling(self._receive, [signal.SIGINT] if is_default else [])

    def _receive(self, *_: object) -> None:
        # A second interrupt is obeyed at once, in case the step hangs on its data.
        if not self._in_step or self._waiting:
            raise KeyboardInterrupt
        self._waiting = True

    @contextmanager
    def held(self) -> Iterator[None]:
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False
            if self._waiting:
                self._waiting = False
                raise KeyboardInterrupt


class HeldSignals:
    """On leaving the block, the signal goes to the handler that it would have reached without it."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> HeldSignals:
        self._handlers = _install(self._hold, _STOPS)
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
        _restore(self._handlers)
        number, self.received = self.received, 0
        if number:
            pass_on(number)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.received = 0  # The error ends the run too, and says more, such as that the disk is full.
        self._release()
