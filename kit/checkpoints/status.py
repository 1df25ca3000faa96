"""The status file of a Kaggle session, which says whether its runs have finished or are out of time.

Kaggle reports both as COMPLETE. This module uses only the standard library.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from kit._atomic import write_text
from kit.errors import KitError
from kit.runtime import platforms
from kit.runtime.gpu import find_gpus
from kit.runtime.tpu import find_tpu

FILE, VERSION = "kit-status.json", 1
TRAINING, FINISHED, OUT_OF_TIME, STOPPED = "training", "finished", "out of time", "stopped"
_SESSION = "_KIT_SESSION"


@dataclass(frozen=True)
class RunStatus:
    state: str = TRAINING
    resumed: bool = False
    iteration: int = 0
    epoch: float = 0
    length: float | None = None
    unit: str = "epoch"

    def __str__(self) -> str:
        done = int(self.epoch) if self.unit == "epoch" else self.iteration
        share = f" ({done:,} of {self.length:,g} {self.unit}s done)" if self.length else ""
        return f"{self.state} at iteration {self.iteration:,}{share}"


@dataclass
class Status:
    device: str = ""
    session: str = ""
    runs: dict[str, RunStatus] = field(default_factory=dict)  # By folder.
    cell: str = ""
    error: str = ""

    @property
    def unfinished(self) -> list[str]:
        return [folder for folder, run in self.runs.items() if run.state == OUT_OF_TIME]

    @classmethod
    def from_json(cls, text: str | bytes) -> Status:
        fields = json.loads(text)
        if fields.pop("version") != VERSION:
            raise KitError(f"{FILE} was written by a newer version of the kit. Update the kit.")
        return cls(**fields | {"runs": {folder: RunStatus(**run) for folder, run in fields["runs"].items()}})

    def write(self) -> None:
        write_text(
            platforms.KAGGLE_WORKING / FILE, json.dumps({"version": VERSION, **asdict(self)}, indent=1)
        )


class Session(NamedTuple):
    """What `kit kaggle run` tells the runs of a session that it has started."""

    id: str
    ends_at: float
    continues: list[str]  # The folders of the runs that the previous session left unfinished.

    def enter(self) -> None:
        os.environ[_SESSION] = json.dumps(self)  # Child processes train too.


def session() -> Session | None:
    return Session(*json.loads(os.environ[_SESSION])) if _SESSION in os.environ else None


def accelerators() -> str:
    """Describe this machine's TPU or GPUs, or return "" if it has none."""
    if tpu := find_tpu():
        return f"TPU {tpu.accelerator_type}"
    return ", ".join(gpu.name for gpu in find_gpus())


def read() -> Status:
    """Return this session's status so far."""
    try:
        return Status.from_json((platforms.KAGGLE_WORKING / FILE).read_bytes())
    except FileNotFoundError:
        return Status(accelerators() or "CPU", mine.id if (mine := session()) else "")


def is_over() -> bool:
    """Return whether a run is out of time, and `kit kaggle run` is going to start another session for it."""
    return bool(session() and read().unfinished)


def note(folder: Path, **changes: Any) -> None:
    """On Kaggle, update the status of the run in `folder`."""
    if platforms.detect_platform().name == "kaggle" and platforms.KAGGLE_WORKING.is_dir():
        status, name = read(), _name(folder)
        status.runs[name] = replace(status.runs.get(name, RunStatus()), **changes)
        status.write()


def require_may_start(folder: Path, *, could_resume: bool) -> None:
    """Raise if a run would start from step 0 before this session has resumed the runs that it continues.

    A program reaches its runs in the same order in every session, so all earlier ones have checkpoints.
    """
    if not (mine := session()):
        return
    resumed = [name for name, run in read().runs.items() if run.resumed]
    waiting = [name for name in mine.continues if name not in resumed]
    name = _name(folder)
    if name in waiting or (waiting and could_resume and not Path(name).is_absolute()):
        raise KitError(
            f"This session should continue {waiting[0]}, but the run in {folder} would start from step 0. "
            "Its checkpoints need the same name in every session, and a Trainer's snapshots need "
            "autoload=True. To start afresh, give `kit kaggle run` another folder with -o."
        )


def _name(folder: Path) -> str:
    folder, kept = folder.resolve(), platforms.KAGGLE_WORKING.resolve()
    return (folder.relative_to(kept) if folder.is_relative_to(kept) else folder).as_posix()
