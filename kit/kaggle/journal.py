"""The local record of a run's sessions. It is written before each push, so the command can always pick up."""

from __future__ import annotations

import json
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kit._atomic import write_text
from kit.checkpoints.status import FINISHED, OUT_OF_TIME, RunStatus
from kit.errors import KitError

FILE, VERSION = "kit-kaggle.json", 1
FAILED = "failed"


@dataclass
class Session:
    number: int
    id: str  # The run's id and a random part. The pushed notebook and its status file hold it too.
    notebook: str
    program: str  # A digest of the code and the options.
    sources: dict[str, list[str]]
    version: int | None = None  # None until Kaggle is known to have the push.
    dropped: list[str] = field(default_factory=list)
    outcome: str = ""  # FINISHED, OUT_OF_TIME or FAILED, once the session has ended.
    device: str = ""
    runs: dict[str, RunStatus] = field(default_factory=dict)

    @property
    def url(self) -> str:
        return f"https://www.kaggle.com/code/{self.notebook}"

    def progress(self) -> str:
        return "".join(f"\n  {folder}: {run}" for folder, run in self.runs.items())


@dataclass
class Journal:
    folder: Path
    id: str = field(default_factory=lambda: f"kit-{uuid.uuid4().hex[:16]}")
    user: str = ""
    name: str = ""  # The two notebooks are NAME-a and NAME-b.
    sessions: list[Session] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Journal:
        try:
            fields = json.loads((folder / FILE).read_bytes())
            if fields.pop("version") != VERSION:
                raise KitError(f"{folder / FILE} was written by a newer version of the kit. Update the kit.")
            sessions = [Session(**each) for each in fields["sessions"]]
            for session in sessions:
                session.runs = {name: RunStatus(**run) for name, run in session.runs.items()}  # type: ignore[arg-type]
            return cls(folder, **fields | {"sessions": sessions})
        except FileNotFoundError:
            return cls(folder)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise KitError(
                f"{folder / FILE} is damaged. Restore it, or name another folder with -o."
            ) from None

    def write(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_text(self.folder / FILE, json.dumps({"version": VERSION, **fields}, indent=1))

    @property
    def notebooks(self) -> tuple[str, str]:
        return f"{self.user}/{self.name}-a", f"{self.user}/{self.name}-b"

    @property
    def good(self) -> Session | None:
        """The latest session whose output has checkpoints to go on from."""
        usable = [each for each in self.sessions if each.outcome in (FINISHED, OUT_OF_TIME) and each.runs]
        return usable[-1] if usable else None

    @property
    def spent(self) -> int:
        """The number of sessions that have run out of time since the run last finished."""
        count = 0
        for session in self.sessions:
            count = 0 if session.outcome == FINISHED else count + (session.outcome == OUT_OF_TIME)
        return count
