"""The ways in which a run ends early."""

from __future__ import annotations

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
