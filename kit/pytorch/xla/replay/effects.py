"""Detect side effects of a traced step, such as printing, which a replay would skip."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from kit._lines import Line, is_library
from kit.pytorch.randomness import host_state

_OUTSIDE = {print: "prints", open: "opens a file", input: "reads input"} | dict.fromkeys(
    (time.time, time.perf_counter, time.monotonic), "reads the clock"
)
_WRITERS = ("write", "send", "sendall")


class Effects(TorchFunctionMode):
    """Watches a block for side effects. Afterwards `found` describes the first one, or is None."""

    def __init__(self, waits: Callable[[], int]) -> None:
        super().__init__()
        self._waits = waits
        self.found: str | None = None

    def __enter__(self) -> Effects:
        self._waited, self._random = self._waits(), _fingerprint()
        self._undo = ExitStack()
        # Leave an active profiler alone, because one that is written in C cannot be restored.
        if sys.getprofile() is None:
            self._undo.callback(sys.setprofile, None)
            sys.setprofile(self._on_call)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._undo.close()
        if self._waits() > self._waited:
            self.found = self.found or "it waits for the device"
        if _fingerprint() != self._random:
            self.found = self.found or "it draws random numbers on the host; draw them with device=acc.device"

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and self._waits() > self._waited:
            line = Line.of_user(sys._getframe())
            self.found = (
                f"it reads a tensor's value, or uses an operation that XLA does not implement ({line})"
            )
        return result

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self.found:
            return
        name = function.__name__
        if name in _WRITERS and "warnings" not in frame.f_code.co_filename:
            self.found = f"it writes output ({Line.of_user(frame)})"
        elif (name == "now" or function in _OUTSIDE) and not is_library(frame.f_code.co_filename):
            self.found = f"it {_OUTSIDE.get(function, f'calls `{name}`')} ({Line.of_user(frame)})"


def _fingerprint() -> Any:
    state = host_state()
    return (
        state["python"],
        state["numpy"][2:],
        *(bytes(t.numpy()) for t in (state["numpy"][1], state["torch"])),
    )
