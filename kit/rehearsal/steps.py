"""Observe a program's batches and optimizer steps, and end each of its loops when it has done enough.

`shorten` uses the counts to tell a training loop from a loop over epochs or an evaluation loop. Other loops
are never shortened.
"""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import length_hint
from pathlib import Path
from typing import Protocol, TypeVar

T = TypeVar("T")

# The second epoch starts from what the first left behind, so it can fail where the first did not.
_EPOCHS = 2
# The most epochs that are ever rehearsed, and the most steps that are tolerated in a loop that is not seen.
_PATIENCE = 100
# The files through which the program tells the process that started the rehearsal what happened.
TRAINED, GAVE_UP = "trained", "gave-up"


class RehearsalOver(SystemExit):
    """Not an Exception, so that the program's own `except Exception` does not swallow it."""


class Profile(Protocol):
    """A framework's profiler, as a context manager that prints as its report."""

    device: str

    @property
    def steps(self) -> int: ...
    def __enter__(self) -> Profile: ...
    def __exit__(self) -> None: ...


class _Counts(threading.local):
    """Each thread counts for itself, so that a loop that loads data in the background is not shortened."""

    steps = backward_passes = batches = training_loops = open_loops = 0
    # The step count when a loop last had the chance to end, and the training loops with no loop around them.
    checked_at = outermost_loops = 0
    # How many of the open loops are past their first epochs. The loops inside them take a single step.
    hurrying = 0


_counts = _Counts()
_is_counted_by_the_kit = False
_limit: int | None = None
_profile: Profile | None = None
_shows_profile = True
# Set when the program's source has been rewritten so that each of its loops calls `shorten`.
sees_every_loop = False


def max_steps(environment: Mapping[str, str] = os.environ) -> int | None:
    """Return the number of steps after which a training loop ends, or None if this is not a rehearsal."""
    asked = environment.get("KIT_MAX_STEPS", "").strip()
    if asked and not (asked.isdecimal() and int(asked)):
        raise ValueError(f"KIT_MAX_STEPS must be a whole number of at least 1, not {asked!r}.")
    return int(asked) if asked else None


def is_active() -> bool:
    return max_steps() is not None


def begin(make_profile: Callable[[], Profile] | None = None, *, is_main: bool = True) -> None:
    """Announce that an Accelerator or a Keras runtime will count the steps, and profile the first of them."""
    global _is_counted_by_the_kit, _limit, _profile, _shows_profile
    _is_counted_by_the_kit, _limit = True, max_steps()
    if not (_limit and make_profile) or (_profile and _profile.steps):
        return
    profile = make_profile()
    if _profile:
        # The last Accelerator is usually the one that trains, unless it only serves to compare with the CPU.
        if profile.device == "cpu" and _profile.device != "cpu":
            return
        _profile.__exit__()
    _profile, _shows_profile = profile.__enter__(), is_main
    atexit.register(print_profile)


def print_profile() -> None:
    """End the profile and print it, unless that has been done."""
    global _profile
    profile, _profile = _profile, None
    if profile:
        profile.__exit__()
        if _shows_profile:
            print(profile, flush=True)


def count_batch() -> None:
    _counts.batches += 1


def count_backward_pass() -> None:
    _counts.backward_passes += 1


def count_step() -> None:
    """Count an optimizer step, and end the program if it trains in a loop that cannot be shortened."""
    if not _limit:
        return
    if _profile and _profile.steps >= _limit:
        print_profile()
    _counts.steps += 1
    is_watched = sees_every_loop or _counts.open_loops
    if _counts.steps - _counts.checked_at >= (_limit + _PATIENCE if is_watched else _limit):
        _give_up()


def count_training_loop(steps: int) -> None:
    """Count a whole training loop that has shortened itself, such as a Keras `fit`."""
    _counts.steps += steps
    _end_training_loop()


def _end_training_loop() -> None:
    _counts.training_loops += 1
    if not _counts.open_loops:
        _counts.outermost_loops += 1
    _counts.checked_at = _counts.steps
    _leave_note(TRAINED)


def _leave_note(name: str) -> None:
    if folder := os.environ.get("KIT_REHEARSAL"):
        Path(folder, name).touch()


def _give_up() -> None:
    _leave_note(TRAINED)
    _leave_note(GAVE_UP)
    print(
        "The rehearsal stops here, because this loop cannot be shortened. The code after it was not run.",
        flush=True,
    )
    raise RehearsalOver(0)


def shorten(items: Iterable[T], *, keep: bool = False, trains: bool = False) -> Iterator[T]:
    """Yield `items` until the loop over them has done enough for a rehearsal.

    `keep` says that later code needs a result from every pass, so only training steps may be left out.
    `trains` says that the loop's body computes gradients. It matters for programs whose steps the kit does
    not count, such as plain torch_xla code.
    """
    counts, limit = _counts, max_steps()
    if not limit:
        yield from items
        return
    if not sees_every_loop and counts.outermost_loops >= _PATIENCE:
        _give_up()
    steps, batches, loops = counts.steps, counts.batches, counts.training_loops
    backward_passes = counts.backward_passes
    limit, is_hurrying = 1 if counts.hurrying else limit, False
    counts.open_loops += 1
    try:
        for passes, item in enumerate(items, 1):
            yield item
            if trains and not _is_counted_by_the_kit and counts.training_loops == loops:
                counts.steps += 1
            if counts.steps == steps:
                evaluates = counts.batches - batches >= passes and counts.backward_passes == backward_passes
                if evaluates and passes >= limit and not keep:
                    return
                continue
            counts.checked_at = counts.steps
            if counts.steps - steps < limit or is_hurrying:
                continue
            if counts.training_loops == loops:
                return  # A loop over batches.
            if passes >= _EPOCHS:
                if not (keep and 0 < length_hint(items) <= _PATIENCE):
                    return  # A loop over epochs.
                is_hurrying, counts.hurrying = True, counts.hurrying + 1
    finally:
        counts.open_loops -= 1
        if is_hurrying:
            counts.hurrying -= 1
        if counts.steps > steps:
            _end_training_loop()


def shorten_batches(batches: Iterator[T]) -> Iterator[T]:
    """Shorten one of the kit's passes over the data, unless the loop that reads it shortens itself."""
    return shorten(batches, keep=True) if is_active() and not sees_every_loop else batches


def iterations() -> Iterator[bool]:
    """For the Trainer's loop: yield whether each iteration ends the rehearsal. Without one, never end."""
    limit = max_steps()
    if not limit:
        return itertools.repeat(False)
    return _counted_iterations(limit)


def _counted_iterations(limit: int) -> Iterator[bool]:
    _counts.open_loops += 1
    try:
        for iteration in range(1, limit + 1):
            yield iteration == limit
            _counts.checked_at = _counts.steps
    finally:
        _counts.open_loops -= 1
        _end_training_loop()
