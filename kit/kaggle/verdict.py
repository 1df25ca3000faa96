"""Decide from Kaggle's state and the status file whether a session that has ended did its work."""

from __future__ import annotations

from pathlib import PurePosixPath

from kit.checkpoints.status import FILE, FINISHED, OUT_OF_TIME, RunStatus, Status
from kit.kaggle.journal import Session
from kit.notebook.endings import Failure

_ENDINGS = {
    "CANCEL_ACKNOWLEDGED": "was cancelled, or reached Kaggle's time limit",
    "NEW_SCRIPT": "was saved, but Kaggle never started it",
}


def to_continue(previous: Session | None) -> list[str]:
    """Return the folders of the runs that the session after `previous` must resume."""
    runs = previous.runs if previous else {}
    return [folder for folder, run in runs.items() if run.state == OUT_OF_TIME and run.iteration]


def find_failure(
    session: Session, previous: Session | None, state: str, message: str, status: Status | None, log: str
) -> Failure | None:
    """`status` is None if the output has no status file of this session."""
    if session.dropped:
        return Failure(f"It ran without {', '.join(session.dropped)}, which Kaggle did not attach")
    if state != "COMPLETE" or (status and status.error):
        how = _ENDINGS.get(state, "failed")
        cell, error = (status.cell, status.error) if status else ("", "")
        details = "\n\n".join(filter(None, [message, error or "\n".join(log.splitlines()[-30:])]))
        return Failure(f"It {how}{'. This cell was running' if cell else ''}", cell, details)
    if status is None:
        return Failure(f"Its output has no {FILE}, so it is not known whether training has finished")
    for folder in to_continue(previous):
        if not status.runs.get(folder, RunStatus()).resumed:
            return Failure(f"It did not continue the run in {folder}, which is unfinished")
    for folder in status.unfinished:
        if PurePosixPath(folder).is_absolute():
            return Failure(
                f"It ran out of time, and Kaggle does not keep its checkpoints in {folder}. Use "
                'kit.Checkpoints.named("NAME")'
            )
    if status.unfinished and not _has_advanced(previous.runs if previous else {}, status.runs):
        return Failure(
            "It ran out of time and made no progress. Shorten what the notebook does before it trains, and "
            "train with kit.Checkpoints"
        )
    return None


def _has_advanced(before: dict[str, RunStatus], after: dict[str, RunStatus]) -> bool:
    """A run takes one step before it looks at the clock, so one step is no progress."""
    pairs = [(before.get(folder, RunStatus()), run) for folder, run in after.items()]
    return any(now.iteration - was.iteration > (now.state != FINISHED) for was, now in pairs)
