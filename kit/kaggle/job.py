"""Carry a notebook through Kaggle sessions: push it, follow it, and push the next session or stop."""

from __future__ import annotations

import hashlib
import json
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from kit._atomic import PARTIAL_PREFIX, write_text
from kit.checkpoints.status import FILE, FINISHED, OUT_OF_TIME, Status
from kit.errors import KitError
from kit.kaggle.api import Kaggle, RefusedError
from kit.kaggle.journal import FAILED, Journal, Session
from kit.kaggle.verdict import find_failure, to_continue
from kit.notebook.bundle import Bundle
from kit.notebook.outputs import without_colour
from kit.notebook.terminal import echo

POLL_SECONDS, BUSY_SECONDS, QUEUE_NOTE_SECONDS = 30, 300, 1800
# With less than this, starting the machine and the safety margin would leave too little for training.
LEAST_QUOTA_HOURS = 0.5
ENDED = ("COMPLETE", "ERROR", "CANCEL_ACKNOWLEDGED")


@dataclass(frozen=True)
class Program:
    """What the user has asked to run."""

    bundle: Bundle
    sources: dict[str, list[str]]
    internet: bool
    settings: dict[str, str]

    @property
    def digest(self) -> str:
        parts = [self.bundle.code, self.bundle.accelerator, self.sources, self.internet, self.settings]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


class Job:
    """Every step may be cut off and repeated. An outcome is recorded only after it has been shown."""

    def __init__(self, kaggle: Kaggle, journal: Journal, program: Program) -> None:
        self._kaggle, self._journal, self._program = kaggle, journal, program

    def run(self, most_sessions: int) -> int:
        """Return the exit status, which is 0 only if the run has finished."""
        journal = self._journal
        self._settle_push()
        while True:
            last = journal.sessions[-1] if journal.sessions else None
            if last and not last.outcome:
                self._finish(last)
                if last.outcome == FAILED:
                    return 1
            if last and last.outcome == FINISHED and last.program == self._program.digest:
                self._download(last)
                _say(f"The run has finished. On Kaggle, attach its output with --notebook {last.notebook}.")
                return 0
            hours, reason = self._allowance(most_sessions)
            if reason:
                if journal.good and journal.good.outcome == OUT_OF_TIME:
                    self._download(journal.good)
                _say(f"The run has not finished. {reason}")
                return 1
            self._push(hours)

    def _allowance(self, most_sessions: int) -> tuple[float | None, str]:
        """Return the hours of quota for another session, and any reason not to start one."""
        if (spent := self._journal.spent) >= most_sessions:
            return None, f"It has used {spent} of {most_sessions} sessions. To go on, raise --sessions."
        if not (accelerator := self._program.bundle.accelerator):
            return None, ""
        hours, refresh = self._kaggle.quota(accelerator)
        if hours is None or hours >= LEAST_QUOTA_HOURS:
            return hours, ""
        when = f"on {refresh.astimezone():%A, %Y-%m-%d at %H:%M %Z}" if refresh else "once a week"
        left = f"Only {hours * 60:.0f} minutes of your {accelerator.upper()} quota are left"
        return hours, f"{left}. It refreshes {when}; run the same command again then."

    def _settle_push(self) -> None:
        """Find out whether a push arrived whose reply the last command did not live to record."""
        sessions = self._journal.sessions
        if sessions and (last := sessions[-1]).version is None:
            if version := self._kaggle.find(last.notebook, last.id, last.sources):
                last.version, last.dropped = version
            else:
                sessions.pop()
            self._journal.write()

    def _push(self, hours: float | None) -> None:
        journal, program, previous = self._journal, self._program, self._journal.good
        self._require_own_notebooks()
        # A notebook cannot attach its own output, and the one with the good checkpoints must stay as it is.
        notebook = next(each for each in journal.notebooks if not previous or each != previous.notebook)
        sources = dict(program.sources)
        sources["kernel"] = [*sources["kernel"], *([previous.notebook] if previous else [])]
        mark = f"{journal.id}-{uuid.uuid4().hex[:8]}"
        session = Session(len(journal.sessions) + 1, mark, notebook, program.digest, sources)
        text, _ = program.bundle.render(
            outputs=False,
            id=mark,
            previous=previous and previous.id,
            continues=to_continue(previous),
            hours=hours,
            settings=program.settings,
        )
        if any(map(self._kaggle.holds_secret, [text, *program.bundle.code])):
            raise KitError("The notebook, a module or a setting holds your Kaggle token. Take it out first.")
        if journal.sessions and journal.sessions[-1].program != program.digest:
            _say("The notebook or its options have changed. The next session runs the new ones.")
        journal.sessions.append(session)
        journal.write()
        accelerator = program.bundle.accelerator
        try:
            session.version, session.dropped = self._kaggle.push(
                notebook, text, mark, sources=sources, accelerator=accelerator, internet=program.internet
            )
        except RefusedError as error:
            journal.sessions.pop()
            journal.write()
            if "session count" not in str(error):
                raise
            _say(f"{error} Waiting {BUSY_SECONDS // 60} minutes for one of your other sessions to end.")
            time.sleep(BUSY_SECONDS)
            return
        journal.write()
        quota = f", with {hours:.1f} hours of quota left" if hours else ""
        attached = f", and the output of session {previous.number} attached" if previous else ""
        _say(f"Pushed session {session.number} for a {(accelerator or 'cpu').upper()}{quota}{attached}.")
        if session.dropped:
            raise KitError(
                f"Kaggle did not attach {', '.join(session.dropped)}, but started the session all the same. "
                f"Stop it at {session.url}. Check each name, your access to it and, for a competition, that "
                "you have accepted its rules. Then run the command again."
            )

    def _require_own_notebooks(self) -> None:
        for notebook in self._journal.notebooks:
            if notebook.lower() in (name.lower() for name in self._program.sources["kernel"]):
                raise KitError(f"{notebook} would be this run's own notebook. Name another folder with -o.")
            if (source := self._kaggle.source(notebook)) is not None and self._journal.id not in source:
                raise KitError(
                    f"You have a notebook {notebook} that the run in {self._journal.folder} did not create, "
                    "and it is left as it is. If it belongs to an earlier run, give that run's folder with "
                    "-o. To start a new run, give a folder with another name."
                )

    def _finish(self, session: Session) -> None:
        """Follow a session to its end, and record how it ended."""
        assert session.version
        journal = self._journal
        state, message, shown = self._follow(session)
        files, log = self._kaggle.output(session.notebook, session.version)
        echo(log[shown:])
        status = self._status_of(session, files)
        if status:
            session.device, session.runs = status.device, status.runs
        failure = find_failure(session, journal.good, state, message, status, without_colour(log))
        outcome = FAILED if failure else OUT_OF_TIME if status and status.unfinished else FINISHED
        on = f" on {session.device}" if session.device else ""
        verdict = f"Session {session.number}{on}: {outcome}.{session.progress()}"
        verdict += f"\n\n{failure.describe()}" if failure else ""
        report = journal.folder / f"session-{session.number}.txt"
        write_text(report, f"{session.url}, version {session.version}\n{verdict}\n\n{without_colour(log)}")
        echo(f"\n{verdict}\n\nReport: {report}\n", sys.stderr if failure else sys.stdout)
        if failure:
            self._download(session)
            start = f"the end of session {journal.good.number}" if journal.good else "the beginning"
            _say(f"If you run the command again, it starts another session from {start}.")
        session.outcome = outcome
        journal.write()

    def _follow(self, session: Session) -> tuple[str, str, int]:
        """Return the last state, Kaggle's message, and how many characters of the log were shown."""
        assert session.version
        _say(f"Following session {session.number} at {session.url}")
        if session.dropped:
            _say(f"It lacks {', '.join(session.dropped)}, so its result will not be used. Stop it there.")
        began, shown, notes = time.time(), 0, 0
        while True:
            state, message = self._kaggle.status(session.notebook, session.version)
            waited = time.time() - began
            # NEW_SCRIPT is a version without a session, which is what a refused push may leave behind.
            if state in ENDED or (state == "NEW_SCRIPT" and waited >= QUEUE_NOTE_SECONDS):
                return state, message, shown
            if state in ("RUNNING", "CANCEL_REQUESTED"):
                seen = 0  # Each connection starts from the beginning of the log.
                for text in self._kaggle.live_log(session.notebook, session.version):
                    echo(text[max(0, shown - seen) :])
                    seen += len(text)
                    shown = max(shown, seen)
            elif waited >= notes * QUEUE_NOTE_SECONDS:
                _say(
                    f"Still queued after {waited / 60:.0f} minutes." if notes else "It is in Kaggle's queue."
                )
                notes = int(waited // QUEUE_NOTE_SECONDS) + 1
            time.sleep(POLL_SECONDS)

    def _status_of(self, session: Session, files: dict[str, str]) -> Status | None:
        if FILE not in files:
            return None
        with tempfile.TemporaryDirectory(prefix="kit-") as folder:
            self._kaggle.download(files[FILE], path := Path(folder, FILE))
            status = Status.from_json(path.read_bytes())
        return status if status.session == session.id else None

    def _download(self, session: Session) -> None:
        """The folder gets its name only when it is complete, and a second attempt fetches only the rest."""
        assert session.version
        folder = self._journal.folder / f"session-{session.number}"
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.partial").resolve()
            partial.mkdir(exist_ok=True)
            for leftover in partial.rglob(f"{PARTIAL_PREFIX}*"):
                leftover.unlink()
            files, _ = self._kaggle.output(session.notebook, session.version)
            _say(f"Downloading the output of session {session.number}.")
            for name, url in files.items():
                if partial not in (path := (partial / name).resolve()).parents:
                    _say(f"Skipping {name!r}, which would lie outside {folder}.")
                elif not path.exists():
                    self._kaggle.download(url, path)
            partial.rename(folder)
        _say(f"Output: {folder}")


def _say(text: str) -> None:
    echo(f"{text}\n")
