"""Stop after `KIT_MAX_STEPS` steps and print the profile, as `kit run --max-steps` asks."""

from __future__ import annotations

import atexit
import os

from kit.pytorch.backends import Backend
from kit.pytorch.launching.group import current_group
from kit.pytorch.profiling.profile import Profile


class RehearsalOver(SystemExit):
    """Not an Exception, so that the program's own `except Exception` does not swallow it."""


_profile: Profile | None = None
_max_steps = 0


def begin_if_asked(backend: Backend) -> None:
    global _profile, _max_steps
    asked = os.environ.get("KIT_MAX_STEPS", "").strip()
    if not asked or (_profile and _profile.steps):
        return
    if not asked.isdigit() or not int(asked):
        raise ValueError(f"KIT_MAX_STEPS must be a whole number of at least 1, not {asked!r}.")
    if _profile:
        # The last Accelerator is usually the one that trains, unless it only serves to compare with the CPU.
        if backend.kind == "cpu" and _profile.device != "cpu":
            return
        _profile.__exit__()
    _profile, _max_steps = Profile(backend).__enter__(), int(asked)
    atexit.register(finish)


def stop_if_over() -> None:
    if _profile and _profile.steps >= _max_steps:
        finish()
        raise RehearsalOver(0)


def finish() -> None:
    """Print the profile, unless that has been done."""
    global _profile
    profile, _profile = _profile, None
    if profile:
        profile.__exit__()
        if current_group().rank == 0:
            print(profile, flush=True)
