"""`KIT_MAX_STEPS`, with which `kit run --max-steps` asks for a rehearsal."""

from __future__ import annotations

import os
from collections.abc import Mapping


class RehearsalOver(SystemExit):
    """Not an Exception, so that the program's own `except Exception` does not swallow it."""


def max_steps(environment: Mapping[str, str] = os.environ) -> int | None:
    """None if this is no rehearsal."""
    asked = environment.get("KIT_MAX_STEPS", "").strip()
    if asked and not (asked.isdecimal() and int(asked)):
        raise ValueError(f"KIT_MAX_STEPS must be a whole number of at least 1, not {asked!r}.")
    return int(asked) if asked else None
