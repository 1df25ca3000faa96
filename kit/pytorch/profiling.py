"""Implement `acc.profile()`, which names the user's source lines that make a loop slow on a TPU."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from kit._lines import Line
from kit.display import profile
from kit.pytorch.backend import Backend
from kit.pytorch.batching.buckets import is_bucketed
from kit.pytorch.batching.dispatcher import wait_listeners
from kit.pytorch.nested import tensors_in

active_profiles: list[Profile] = []

_WAITS = {
    "item": ".item()",
    "tolist": ".tolist()",
    "cpu": ".cpu()",
    "numpy": ".numpy()",
    "__array__": "A conversion to NumPy",
    "__bool__": "A tensor in a condition",
    "__float__": "A conversion to float",
    "__int__": "A conversion to int",
    "__index__": "A tensor used as a number",
    "__repr__": "Printing a tensor",
    "__format__": "Printing a tensor",
}
_DISPATCH_FILES = tuple(os.path.join("torch", name) for name in ("_tensor.py", "overrides.py"))  # noqa: PTH118


_CURES = {
    "compile": (
        "Give every step the same shapes. Pad text with kit.pytorch.bucketed or kit.pytorch.pad_to_bucket, "
        "resize images to one size, and use a mask instead of selecting elements. Do not index or branch "
        "with Python numbers that change from step to step."
    ),
    "wait": (
        "Keep the value on the device. Add up loss.detach() and read the total once per epoch, and use "
        "torch.where instead of `if`."
    ),
    "fallback": (
        "XLA does not implement this operation, so the data is copied to the CPU and back. Use an "
        "operation whose output shape does not depend on the values, such as torch.where with a mask, or "
        "move the work into the data loader."
    ),
    "data": (
        "Keep the data in memory as arrays, pass `workers=2` or more to acc.batches, or give the "
        "DataLoader num_workers=2 or more and persistent_workers=True."
    ),
}


class _Calls(TorchFunctionMode):
    def __init__(self, observe: Callable[[str, tuple[Any, ...], Any, FrameType], None]) -> None:
        super().__init__()
        self._observe = observe
        self.seconds = 0.0  # The profiler's own overhead, which is subtracted from the step's time.

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        began = time.perf_counter()
        self._observe(getattr(func, "__name__", ""), args, result, sys._getframe(1))
        self.seconds += time.perf_counter() - began
        return result


class Profile(profile.Report):
    """A report on the training steps that ran inside `with acc.profile() as report:`.

    Print it to see where the time goes and which lines to fix. Each call of `acc.step` counts as one step. On
    a CPU or GPU, the report shows the shape changes and waits that would slow down a TPU. The profile waits
    for the device after every step, so the loop is slower inside the block than outside.

    Attributes:
        device: The type of the profiled device, such as "xla" or "cpu".

    Example:
        >>> import torch
        >>> from kit.pytorch import Accelerator
        >>> acc, model = Accelerator(), torch.nn.Embedding(10, 4)
        >>> model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> with acc.profile() as report:
        ...     for length in range(3, 9):  # Every step has another shape.
        ...         acc.backward(model(acc.shard(torch.ones(8, length, dtype=torch.long))).mean())
        ...         acc.step(optimizer)
        >>> report.steps, report.findings[0].kind
        (6, 'compile')
        >>> print(report.findings[0].detail)
        Step 3 would compile on a TPU: the input shape changed from (8, 4) to (8, 5).
        ...
    """

    _cures = _CURES
    # The optimizer creates its state in the first step, so the second step compiles a different program.
    _warm_up_steps = 2
    _what_counts = "the calls of `acc.step`"

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.kind, backend.lazy)
        self._backend, self._calls = backend, _Calls(self._on_call)
        # For each source line and kind of wait, the steps in which it occurred.
        self._waits: dict[tuple[Line, str], set[int]] = defaultdict(set)
        self._fallbacks: dict[Line, Counter[str]] = defaultdict(Counter)
        self._hooks = ExitStack()

    def __enter__(self) -> Profile:
        self._seen_fallbacks = self._backend.fallbacks()
        self._begin_step()
        self._hooks.enter_context(register_module_forward_pre_hook(self._on_forward))
        self._hooks.enter_context(self._calls)
        active_profiles.append(self)
        self._hooks.callback(active_profiles.remove, self)
        wait_listeners.append(self._on_batch)
        self._hooks.callback(wait_listeners.remove, self._on_batch)
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def _begin_step(self) -> None:
        self._current, self._compiles_before = profile.Step(), self._backend.compiles()
        self._began, self._spent_before = self._clock(), self._backend.seconds_spent()

    def _clock(self) -> float:
        return time.perf_counter() - self._calls.seconds

    def _on_forward(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        step = self._current
        if step.shapes is None and torch.is_grad_enabled() and (inputs := list(tensors_in(args))):
            step.shapes = tuple(tuple(tensor.shape) for tensor in inputs)
            step.line, step.is_bucket = Line.of_user(sys._getframe()), is_bucketed(inputs)
            # Do not blame this step for what compiled since the previous one, such as an evaluation.
            self._compiles_before = self._backend.compiles()

    def _on_call(self, name: str, args: tuple[Any, ...], result: Any, caller: FrameType) -> None:
        if (fallbacks := self._backend.fallbacks()) != self._seen_fallbacks:
            new = Counter(fallbacks) - Counter(self._seen_fallbacks)
            self._seen_fallbacks = fallbacks
            if new.pop("aten::_local_scalar_dense", 0):
                self._waits[Line.of_user(caller), _WAITS.get(name, f"`{name}`")].add(self.steps)
            if new:
                self._fallbacks[Line.of_user(caller)].update(new)
        name = "cpu" if name == "to" and self.device != "cpu" and result.is_cpu else name
        if name in _WAITS and args[0].device.type == self.device and self._would_wait(caller):
            self._waits[Line.of_user(caller), _WAITS[name]].add(self.steps)

    def _would_wait(self, caller: FrameType) -> bool:
        if self.device != "cpu":
            return True
        # Libraries keep counters and indices on the CPU on purpose, and reading those would not wait on a TPU
        # either. So on a CPU, count only the calls in the user's own code.
        while caller.f_back and caller.f_code.co_filename.endswith(_DISPATCH_FILES):
            caller = caller.f_back
        return Line.of_user(caller).file == caller.f_code.co_filename

    def _on_batch(self, seconds: float) -> None:
        self._current.input += seconds
        self._input_line = self._input_line or Line.of_user(sys._getframe())

    def end_step(self, device: str) -> None:
        """Record the times of the step that has just ended on `device`.

        :meta private:
        """
        if device == self.device:
            step, sent = self._current, self._clock()
            self._backend.wait()  # Without waiting, this step's work would be counted in the next step.
            ended, spent = self._clock(), self._backend.seconds_spent()
            step.compiling, running = (
                now - then for now, then in zip(spent, self._spent_before, strict=True)
            )
            rest = max(0.0, ended - self._began - step.input - step.compiling)
            # Only XLA reports the time spent on the device. For other devices, use the time that the host had
            # to wait at the end of the step.
            step.device = min(rest, running if self._backend.lazy else ended - sent)
            step.tracing = rest - step.device
            step.compiled = self._backend.compiles() > self._compiles_before
            step.line = step.line or Line.of_user(sys._getframe())
            self._steps.append(step)
        self._begin_step()

    @property
    def findings(self) -> list[profile.Bottleneck]:
        """The problems that were found, as a list.

        Each finding has a `kind`, the source `line`, a `detail` that describes the problem, and a `cure` that
        describes the fix. The kinds are:

        - "compile": The steps keep compiling, usually because the input shapes change.
        - "wait": A line reads a value from the device in at least half of the steps, as `.item()` does.
        - "fallback": An operation ran on the CPU because XLA does not implement it.
        - "data": A typical step spends more than a third of its time waiting for its batch.
        """
        fallbacks = [
            self._bottleneck(
                "fallback", line, f"Ran on the CPU: {', '.join(f'{op} ({n}×)' for op, n in ops.items())}."
            )
            for line, ops in self._fallbacks.items()
        ]
        return [*self._compile_findings(), *self._wait_findings(), *fallbacks, *self._input_findings()]

    def _wait_findings(self) -> list[profile.Bottleneck]:
        counts = Counter({wait: len(steps) for wait, steps in self._waits.items()})
        verb = "waits for the device" if self.device != "cpu" else "would wait for an accelerator"
        by_line = {line: (what, count) for (line, what), count in counts.most_common()[::-1]}
        # An occasional wait, such as for a log line, costs too little to report.
        return [
            self._bottleneck(
                "wait", line, f"{what} {verb}, in {min(count, self.steps)} of {self.steps} steps."
            )
            for line, (what, count) in sorted(by_line.items(), key=lambda item: item[0].number)
            if count >= max(2, self.steps / 2)
        ]
