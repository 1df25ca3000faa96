"""Time the contenders in alternation and compare them within each round, so that noise affects all alike."""

from __future__ import annotations

import gc
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from kit.display.dashboard import PROGRESS_PREFIX

Contenders = Mapping[str, Callable[[], object]]
_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    """Report progress on standard error, so that standard output holds only the table."""
    print(PROGRESS_PREFIX + text, file=sys.stderr, flush=True)


def seconds_of(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    gc.collect()
    began = clock()
    work()
    return clock() - began


def interleave(
    contenders: Contenders, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """Return each contender's seconds per round, after a warm-up round. The order reverses every round."""
    said = time.monotonic()
    for work in contenders.values():
        work()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            say(f"round {number + 1} of {rounds}")
            said = time.monotonic()
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            seconds[name].append(seconds_of(contenders[name], clock))
    return seconds


def print_ratio(measure: str, above: Sequence[float], below: Sequence[float], detail: str = "") -> None:
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    median, low, high = (f"{ratio:.3g}" for ratio in (statistics.median(ratios), min(ratios), max(ratios)))
    print(f"| {measure} | {median}× | {low}–{high} | {detail} |", flush=True)
