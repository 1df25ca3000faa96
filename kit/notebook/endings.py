"""The ways in which a run ends early."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# How long a program that was told to stop has to save its work.
GRACE_SECONDS = 20


@dataclass(frozen=True)
class Failure:
    """Why a run stopped early. `code` is the failing cell."""

    summary: str
    code: str = ""
    details: str = ""
    shown: bool = False  # whether the terminal has the details already
    exit_status: int = 1


INTERRUPTED = Failure("Interrupted", exit_status=130)


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler or `timeout` sends it."""


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise Terminated

    earlier_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


@contextmanager
def first_stop_noted(stop: threading.Event) -> Iterator[None]:
    """The first SIGINT or SIGTERM only sets `stop`; a second interrupts."""

    def note(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    heeded = [kind for kind in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(kind) != signal.SIG_IGN]
    earlier_handlers = {kind: signal.signal(kind, note) for kind in heeded}
    try:
        yield
    finally:
        for kind, handler in earlier_handlers.items():
            signal.signal(kind, handler)
