"""The profiler's report, which has the same form for every framework."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from kit._lines import Line

Shapes = tuple[tuple[int, ...], ...]

# With more distinct shapes than this, the inputs do not count as bucketed.
_MOST_BUCKETS = 8


@dataclass(frozen=True)
class Bottleneck:
    """A cause of slow training, with the line that it comes from and its fix."""

    kind: str
    line: Line
    detail: str
    cure: str

    def __str__(self) -> str:
        return f"{self.line}\n    {self.detail}\n    Fix: {self.cure}"


@dataclass
class Step:
    """One training step. Its four times, in seconds, do not overlap."""

    shapes: Shapes | None = None
    line: Line | None = None
    compiled: bool = False
    is_bucket: bool = False  # True if the batch was deliberately padded to one of a few shapes.
    input: float = 0.0
    tracing: float = 0.0
    compiling: float = 0.0
    device: float = 0.0


class Report:
    """Print it, or read `findings`, `steps`, `compiled_steps`, `seconds` and `data_seconds`."""

    _cures: ClassVar[Mapping[str, str]] = {}  # The framework's fix for each kind of bottleneck.
    _warm_up_steps = 1
    _what_counts = ""  # Completes "A profile counts ...".

    def __init__(self, device: str, compiles: bool) -> None:
        self.device, self._compiles = device, compiles
        self._steps: list[Step] = []
        self._input_line: Line | None = None

    @property
    def steps(self) -> int:
        """The number of training steps that were profiled."""
        return len(self._steps)

    @property
    def compiled_steps(self) -> list[int]:
        """The numbers of the steps that compiled, counted from 1."""
        return [number for number, step in enumerate(self._steps, 1) if step.compiled]

    @property
    def seconds(self) -> dict[str, float]:
        """The total seconds of "input", "tracing", "compiling" and "device", as a dict.

        "input" is the time spent waiting for data, and "tracing" is all other work on the host.
        """
        parts = ("input", "tracing", "compiling", "device")
        return {part: sum(getattr(step, part) for step in self._steps) for part in parts}

    @property
    def data_seconds(self) -> float:
        """The total seconds spent waiting for data. This equals `seconds["input"]`."""
        return self.seconds["input"]

    @property
    def findings(self) -> list[Bottleneck]:
        """The problems that were found. Each has a `kind`, a source `line` and a `detail`.

        The fix is in its `cure` attribute, and printing a finding shows the line, the detail and the fix.
        """
        return [*self._compile_findings(), *self._input_findings()]

    def _new_programs(self) -> list[tuple[int, str]]:
        """Return the number of each step that needs an avoidable compilation, and the reason."""
        first = self._steps[0].shapes if self._steps else None
        seen, short_batches, found = {first}, set[Shapes](), []
        settled: set[Shapes | None] = set()
        for number, (previous, step) in enumerate(zip(self._steps, self._steps[1:], strict=False), 2):
            if number > self._warm_up_steps:
                settled.add(previous.shapes)
            # A step replayed by `acc.compile` calls no module, so its shapes are unknown.
            if step.shapes is None or step.shapes in seen:
                # A shape that was seen only during the warm-up is expected to compile once more.
                if step.compiled and step.shapes in settled:
                    found.append((number, "the operations changed, though the input shape did not"))
                continue
            rest = _without_rows(step.shapes)
            if rest not in short_batches and any(each and _without_rows(each) == rest for each in seen):
                short_batches.add(rest)
            elif not step.is_bucket or len(seen) >= _MOST_BUCKETS:
                change = f"{_spell(previous.shapes)} to {_spell(step.shapes)}"
                found.append((number, f"the input shape changed from {change}"))
            seen.add(step.shapes)
        return found

    def _bottleneck(self, kind: str, line: Line, detail: str) -> Bottleneck:
        return Bottleneck(kind, line, detail, self._cures[kind])

    def _compile_findings(self) -> list[Bottleneck]:
        found = self._new_programs()
        # It is normal for a few shapes to compile once each, even if a rare one first appears late.
        late = sum(number > self.steps / 2 for number, _ in found)
        if not late or (late <= self.steps / 8 and len(found) < _MOST_BUCKETS):
            return []
        verb = "compiled" if self._compiles else "would compile on a TPU"
        lines = [f"Step {number} {verb}: {reason}." for number, reason in found[:3]]
        if (more := len(found) - 3) > 0:
            lines.append("So did 1 more step." if more == 1 else f"So did {more} more steps.")
        line = self._steps[found[0][0] - 1].line
        return [self._bottleneck("compile", line, "\n    ".join(lines))] if line else []

    def _typical(self, *parts: str) -> float:
        """Return the median time per step, which is not skewed by compilation or by starting workers."""
        return statistics.median(sum(getattr(step, part) for part in parts) for step in self._steps)

    def _input_findings(self) -> list[Bottleneck]:
        if self.steps < 3 or not self._input_line:  # With fewer steps, the first batch would skew the median.
            return []
        waited, took = self._typical("input"), self._typical("input", "tracing", "device")
        if waited < max(0.005, took / 3):
            return []
        detail = f"A typical step waits {waited * 1e3:.1f} ms of its {took * 1e3:.1f} ms for data."
        return [self._bottleneck("data", self._input_line, detail)]

    def __repr__(self) -> str:
        lines = [f"Profile of {self.steps} steps on {self.device}."]
        if not self.steps:
            lines.append(f"No step was taken. A profile counts {self._what_counts}.")
            return "\n".join(lines + [str(finding) for finding in self.findings])
        names = {"input": "input", "tracing": "tracing" if self._compiles else "host", "device": "device"}
        times = (f"{name} {self._typical(part) * 1e3:.1f} ms" for part, name in names.items())
        lines.append(f"A typical step: {', '.join(times)}.")
        if self._compiles:
            compiled = self.compiled_steps
            shown = ", ".join(map(str, compiled[:12])) + (", ..." if len(compiled) > 12 else "")
            lines.append(
                f"Compiling took {self.seconds['compiling']:.1f} s, in these steps: {shown or 'none'}. "
                "The first steps compile, and so does each new batch shape."
            )
        return "\n".join(lines + ([str(finding) for finding in self.findings] or ["Nothing to fix."]))


def _without_rows(shapes: Shapes) -> Shapes:
    return tuple(shape[1:] for shape in shapes)


def _spell(shapes: Shapes | None) -> str:
    return " and ".join(map(str, shapes or ["none"]))
