"""Find out which code a traced step runs, and whether it has side effects that a replay would skip."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from kit._lines import Line, is_kit, is_library
from kit.pytorch.randomness import host_state

# The code that a step ran, with its global variables.
Ran = dict[CodeType, dict[str, Any]]

_OUTSIDE = {print: "prints", open: "opens a file", input: "reads input"} | dict.fromkeys(
    (time.time, time.perf_counter, time.monotonic), "reads the clock"
)
_WRITERS = ("write", "send", "sendall")
# These functions of the operating system only compute.
_HARMLESS = ("fspath", "getpid", "_path_normpath", "_path_splitroot_ex")


class Effects(TorchFunctionMode):
    """Watches a block. Afterwards `found` describes its first side effect, or is None.

    With `follows_calls`, which is slow, it fills `ran` too.
    """

    def __init__(self, waits: Callable[[], int], follows_calls: bool) -> None:
        super().__init__()
        self._waits, self._follows_calls = waits, follows_calls
        self.ran: Ran = {}
        self.found: str | None = None

    def __enter__(self) -> Effects:
        self._waited, self._random = self._waits(), _fingerprint()
        self._undo = ExitStack()
        if self._follows_calls:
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
        if event == "call" and frame.f_code.co_name != "<module>":
            self.ran[frame.f_code] = frame.f_globals
        if event != "c_call" or self.found:
            return
        name, file = function.__name__, frame.f_code.co_filename
        if name in _WRITERS and "warnings" not in file:
            self.found = f"it writes output ({Line.of_user(frame)})"
        elif (name == "now" or function in _OUTSIDE) and not is_library(file):
            self.found = f"it {_OUTSIDE.get(function, f'calls `{name}`')} ({Line.of_user(frame)})"
        elif (
            (function is open or function.__module__ == "posix")
            and name not in _HARMLESS
            and not _is_ours(frame)
        ):
            self.found = f"it asks the operating system for `{name}` ({Line.of_user(frame)})"


def _is_ours(frame: FrameType | None) -> bool:
    """Return whether a library was called by the kit or by the import system, rather than by the step."""
    while frame and is_library(file := frame.f_code.co_filename):
        if is_kit(file) or "importlib" in file:
            return True
        frame = frame.f_back
    return False


def _fingerprint() -> Any:
    state = host_state()
    return (
        state["python"],
        state["numpy"][2:],
        *(bytes(t.numpy()) for t in (state["numpy"][1], state["torch"])),
    )
