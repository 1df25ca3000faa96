"""`acc.profile()`: why a loop is slow on a TPU, in the user's own source lines."""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from kit.pytorch.backends import Backend
from kit.pytorch.losses import Lookup, lookups_in
from kit.pytorch.nested import tensors_in
from kit.pytorch.profiling.findings import Finding, Line

active_profiles: list[Profile] = []

# The optimizer creates its state in the first step, so the second is another program.
_WARM_UP_STEPS = 2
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


@dataclass
class _Step:
    compiles_before: int
    shapes: tuple[tuple[int, ...], ...] | None = None
    line: Line | None = None
    compiled: bool = False
    seconds: float = 0.0
    data_seconds: float = 0.0
    waits: set[tuple[Line, str]] = field(default_factory=set)


class _Calls(TorchFunctionMode):
    def __init__(self, observe: Callable[[str, tuple[Any, ...], Any, FrameType], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self._observe(getattr(func, "__name__", ""), args, result, sys._getframe(1))
        return result


class Profile:
    """Print it, or read `findings`, `steps`, `compiled_steps` and `data_seconds`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.device = backend.kind
        self._steps: list[_Step] = []
        self._current = _Step(backend.compiles())
        self._fallbacks: dict[Line, Counter[str]] = defaultdict(Counter)
        self._data_line: Line | None = None
        # The latest labels of each line. They are read only for the report, since reading waits.
        self._means: dict[Line, deque[Lookup]] = defaultdict(lambda: deque(maxlen=8))
        self._hooks = ExitStack()

    def __enter__(self) -> Profile:
        self._seen_fallbacks = self._backend.fallbacks()
        self._step_began = time.perf_counter()
        self._hooks.enter_context(register_module_forward_pre_hook(self._on_forward))
        self._hooks.enter_context(_Calls(self._on_call))
        active_profiles.append(self)
        self._hooks.callback(active_profiles.remove, self)
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def _on_forward(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        step = self._current
        if step.shapes is None and torch.is_grad_enabled() and (inputs := list(tensors_in(args))):
            step.shapes = tuple(tuple(tensor.shape) for tensor in inputs)
            step.line = Line.of_user(sys._getframe())
            # What compiled since the last step, such as an evaluation, is not this step's doing.
            step.compiles_before = self._backend.compiles()

    def _on_call(self, name: str, args: tuple[Any, ...], result: Any, caller: FrameType) -> None:
        if (fallbacks := self._backend.fallbacks()) != self._seen_fallbacks:
            new = Counter(fallbacks) - Counter(self._seen_fallbacks)
            self._seen_fallbacks = fallbacks
            if new.pop("aten::_local_scalar_dense", 0):
                self._current.waits.add((Line.of_user(caller), _WAITS.get(name, f"`{name}`")))
            if new:
                self._fallbacks[Line.of_user(caller)].update(new)
        name = "cpu" if name == "to" and self.device != "cpu" and result.is_cpu else name
        if name in _WAITS and args[0].device.type == self.device and self._would_wait(caller):
            self._current.waits.add((Line.of_user(caller), _WAITS[name]))

    def _would_wait(self, caller: FrameType) -> bool:
        if self.device != "cpu":
            return True
        # Libraries keep counters and indices on the CPU on purpose, so there only the user's calls count.
        while caller.f_back and caller.f_code.co_filename.endswith(_DISPATCH_FILES):
            caller = caller.f_back
        return Line.of_user(caller).file == caller.f_code.co_filename

    def got_batch(self, seconds: float) -> None:
        self._current.data_seconds += seconds
        self._data_line = self._data_line or Line.of_user(sys._getframe())

    def got_loss(self, loss: torch.Tensor) -> None:
        """Takes a loss that was given no weight."""
        self._means[Line.of_user(sys._getframe())] += (each for each in lookups_in(loss) if each.is_mean)

    def end_step(self, device: str) -> None:
        if device != self.device:
            self._current = _Step(self._backend.compiles())
            return
        step, now, compiles = self._current, time.perf_counter(), self._backend.compiles()
        step.compiled = compiles > step.compiles_before
        step.seconds, self._step_began = now - self._step_began, now
        step.line = step.line or Line.of_user(sys._getframe())
        self._steps.append(step)
        self._current = _Step(compiles)

    @property
    def steps(self) -> int:
        return len(self._steps)

    @property
    def compiled_steps(self) -> list[int]:
        """Counted from 1."""
        return [number for number, step in enumerate(self._steps, 1) if step.compiled]

    @property
    def data_seconds(self) -> float:
        return sum(step.data_seconds for step in (*self._steps, self._current))

    @property
    def findings(self) -> list[Finding]:
        fallbacks = [
            Finding(
                "fallback", line, f"Ran on the CPU: {', '.join(f'{op} ({n}×)' for op, n in ops.items())}."
            )
            for line, ops in self._fallbacks.items()
        ]
        slow = [*self._compile_findings(), *self._wait_findings(), *fallbacks, *self._data_findings()]
        return [*self._weight_findings(), *slow]

    def _weight_findings(self) -> list[Finding]:
        detail = (
            "The loss has ignored labels or class weights. Under `launch`, or with the Trainer's "
            "`accumulate`, its gradient would not be that of the whole batch."
        )
        lines = [line for line, means in self._means.items() if not all(m.divides_by_rows() for m in means)]
        return [Finding("weight", line, detail) for line in lines]

    def _new_programs(self) -> list[tuple[int, str]]:
        """The steps that need a compile which a good loop would not, each with its reason."""
        first = self._steps[0].shapes if self._steps else None
        seen, short_batches, found = {first}, 0, []
        for number, (previous, step) in enumerate(zip(self._steps, self._steps[1:], strict=False), 2):
            # A replayed step calls no module, and so shows no shapes.
            is_new = step.shapes is not None and step.shapes not in seen
            seen.add(step.shapes)
            if is_new and not short_batches and _differ_in_rows_only(first, step.shapes):
                short_batches += 1
            elif is_new:
                change = f"{_spell(previous.shapes)} to {_spell(step.shapes)}"
                found.append((number, f"the input shape changed from {change}"))
            elif step.compiled and number > _WARM_UP_STEPS:
                found.append((number, "the operations changed, though the input shape did not"))
        return found

    def _compile_findings(self) -> list[Finding]:
        found = self._new_programs()
        # A few buckets compile early and then settle.
        if not found or found[-1][0] <= self.steps / 2:
            return []
        verb = "compiled" if self._backend.lazy else "would compile on a TPU"
        lines = [f"Step {number} {verb}: {reason}." for number, reason in found[:3]]
        lines += [f"So did {len(found) - 3} more steps."] * (len(found) > 3)
        line = self._steps[found[0][0] - 1].line
        return [Finding("compile", line, "\n    ".join(lines))] if line else []

    def _wait_findings(self) -> list[Finding]:
        counts = Counter(wait for step in (*self._steps, self._current) for wait in step.waits)
        verb = "waits for the device" if self.device != "cpu" else "would wait for an accelerator"
        by_line = {line: (what, count) for (line, what), count in counts.most_common()[::-1]}
        # An occasional wait, for a log line, costs nothing worth reporting.
        return [
            Finding("wait", line, f"{what} {verb}, in {min(count, self.steps)} of {self.steps} steps.")
            for line, (what, count) in sorted(by_line.items(), key=lambda item: item[0].number)
            if count >= max(2, self.steps / 2)
        ]

    def _data_findings(self) -> list[Finding]:
        if not self._steps or not self._data_line:
            return []
        # Medians leave out compilation and the start of a loader's workers.
        waited = statistics.median(step.data_seconds for step in self._steps)
        took = statistics.median(step.seconds for step in self._steps)
        if waited < max(0.005, took / 3):
            return []
        detail = f"A typical step waits {waited * 1e3:.1f} ms of its {took * 1e3:.1f} ms for data."
        return [Finding("data", self._data_line, detail)]

    def __repr__(self) -> str:
        compiled = self.compiled_steps
        parts = [f"Profile of {self.steps} steps on {self.device}."]
        if self._backend.lazy:
            shown = ", ".join(map(str, compiled[:12])) + ", ..." * (len(compiled) > 12)
            parts.append(
                f"Steps that compiled: {shown or 'none'} (1, 2 and a shorter last batch are normal)."
            )
        parts.append(f"Waiting for data: {self.data_seconds:.2f} s.")
        if not self.steps:
            return "\n".join([*parts, "No step was taken: a profile counts the calls of `acc.step`."])
        return "\n".join([*parts, *(map(str, self.findings) if self.findings else ["Nothing to mend."])])


def _differ_in_rows_only(first: Any, second: Any) -> bool:
    return bool(first and second) and [shape[1:] for shape in first] == [shape[1:] for shape in second]


def _spell(shapes: Any) -> str:
    return " and ".join(map(str, shapes or ["none"]))
