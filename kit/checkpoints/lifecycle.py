"""The life cycle of a run, for every way of training: open it, pause it between steps, and close it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kit import rehearsal
from kit._signals import HeldSignals
from kit.checkpoints import experiments, files, places, record, status
from kit.checkpoints.budget import Schedule, note_stop
from kit.checkpoints.comparison import Comparison
from kit.checkpoints.driver import Driver
from kit.checkpoints.experiments import Choice, listed
from kit.checkpoints.frozen import FrozenWeights
from kit.checkpoints.identity import Difference
from kit.checkpoints.identity.comparing import steady_part, unknowns
from kit.checkpoints.policy import Checkpoints
from kit.checkpoints.record import Progress, Record
from kit.checkpoints.store import Store, expand, nothing_to_resume
from kit.errors import KitError

KEY = "run"  # The key under which a checkpoint holds its record.
_OLD = "the model's code, the seed and most of the data (the checkpoint does not record them)"


class _Found(NamedTuple):
    path: Path
    folder: Path
    record: Record
    old_settings: Mapping[str, Any] | None  # Only for a checkpoint without a record.


class LifeCycle:
    """One run under its `Checkpoints`. Under `launch`, every process makes the same calls.

    Only the main process describes the run and touches the folder. A rehearsal (`kit run --max-steps`)
    neither reads nor writes checkpoints. On Kaggle, the run keeps its entry in the status file up to date.
    """

    def __init__(self, checkpoints: Checkpoints, driver: Driver) -> None:
        if not isinstance(checkpoints, Checkpoints):
            raise TypeError(f'Pass `kit.Checkpoints.named("NAME")` as the checkpoints, not {checkpoints!r}.')
        self.checkpoints, self._driver, self._group = checkpoints, driver, driver.group
        self.is_rehearsal, self.is_named = rehearsal.is_active(), checkpoints._experiments is not None
        self.folder = (
            checkpoints._experiments / "rehearsal" if checkpoints._experiments else checkpoints.folder
        )
        self.resumed_from: Path | None = None
        self.newest: Path | None = None
        self.earlier: list[Path] = []  # The folders of this run in earlier outputs.
        self.out_of_time = False
        self.record = Record()
        self.is_active = self._group.rank == 0 and not self.is_rehearsal
        # This run may build on one that is out of time, so the next session must not find its checkpoints.
        self._is_postponed = self.is_active and status.is_over()
        self._schedule, self._frozen = Schedule(checkpoints.every), FrozenWeights(driver.ending)
        self.comparison = Comparison(checkpoints, driver)
        self._found: _Found | None = None
        self._store: Store | None = None
        self._news: list[str] = []
        self._received, self._newest_record = 0, ""
        self._is_announced = self._is_last = self._has_saved = self._could_resume = False

    def open(self, length: float | None = None, unit: str = "epoch", *, resume: bool = True) -> None:
        """Lock the run's folder, and restore its newest checkpoint if that is of the same experiment."""
        self.comparison.length, self.comparison.unit, self._could_resume = length, unit, resume
        if self.is_active:
            self.comparison.describe_program()
        self._load(resume)

    def reopen(self) -> None:
        """Go back to the newest checkpoint, after a loop was left in the middle of an epoch."""
        self.comparison.mine, self._is_announced = dict(self.record.identity), False
        self._load(resume=True, folder=Choice(self.folder, self.earlier))

    def would_move(self, things: Mapping[str, Any], length: float) -> bool:
        """Add what a plain loop reveals just before it trains. Return whether another folder fits that."""
        self.comparison.length = length
        if self.is_active:
            self.comparison.add(things)
        is_open = self.is_active and self.is_named and not self._is_announced
        return bool(self._group.broadcast(is_open and self._choose().folder != self.folder))

    def extend(self, length: float) -> None:
        """Note that the program goes on to a further stage, so that it may ask for this one again."""
        if self.comparison.length is not None and self.comparison.length not in self.record.stages:
            self.record.stages = [*self.record.stages, self.comparison.length]
        self.comparison.length = length

    def move(self) -> None:
        self._release()
        self._load(resume=True)

    def _load(self, resume: bool, folder: Choice | None = None) -> None:
        state = None
        changes: list[Difference] = []
        try:
            if self.is_active:
                state, changes = self._find(folder or self._choose(), resume)
            path = self._found.path if self._found else None
            self.folder, self.resumed_from, changes = self._group.broadcast((self.folder, path, changes))
            self.checkpoints.folder, self.newest = self.folder, self.resumed_from
            if self.resumed_from:
                self._restore(state or self._read(self.resumed_from), changes)
            if self.is_active:
                self._carry()
        except BaseException:
            self._release()
            raise

    def _restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        try:
            self._driver.restore(state, changes)
        except KitError as error:
            raise KitError(f"Cannot resume from {self.resumed_from}. {error}") from None
        self.comparison.identity.note_drift()

    def _choose(self) -> Choice:
        checkpoints = self.checkpoints
        others = expand(checkpoints._resume_from)
        if root := checkpoints._experiments:
            # Experiments stay on the session's disk until Drive is mounted.
            local = (
                [places.LOCAL / root.name] if root.resolve() != (places.LOCAL / root.name).resolve() else []
            )
            return experiments.choose(
                root, [*others, *local], self.comparison.changes_from, checkpoints.accept_changes
            )
        attached = [] if checkpoints._is_child else places.earlier_outputs(checkpoints.folder)
        return Choice(checkpoints.folder, list(dict.fromkeys([*others, *attached])))

    def _read(self, path: Path) -> Any:
        state = self._driver.read_file(path)
        self._frozen.put_back(state, path.parent, self._driver.read_file)
        self._driver.verify(state)
        return state

    def _find(self, choice: Choice, resume: bool) -> tuple[Any, list[Difference]]:
        self.folder, self.earlier, self._news = choice.folder, list(choice.earlier), [choice.message]
        self._store = store = Store(self.folder, self._driver.pattern)
        store.claim()
        if self._driver.shares_folder:
            store.clear_partial_files((self.folder / self._driver.pattern.wildcard).parent)
        else:
            files.remove_partial_files(self.folder, lambda name: True)
        self._before, self._found, self._newest_record = record.listing(self.folder), None, ""
        self.record = Record(
            dict(self.comparison.mine), length=self.comparison.length, unit=self.comparison.unit
        )
        attached, refusal = places.earlier_outputs(self.folder), None
        for folder, path, state in store.readable(self._read, choice.earlier) if resume else ():
            if state is None or (folder != self.folder and folder not in self.earlier):
                continue
            found = self._as_found(path, folder, state)
            changes = self.comparison.changes_from(found.record, found.old_settings)
            if changes and folder in attached and not self.checkpoints.accept_changes:
                self.earlier.remove(folder)
                if (newest := record.read(folder)) and newest.finished:
                    self._news.append(
                        f"Starting anew, because the finished run in {folder} differs: {listed(changes)}."
                    )
                else:
                    refusal = experiments.unfinished_error(folder, changes)
                continue
            self._found, self._news, self._newest_record = found, [], state.get(KEY, "")
            self.record = replace(found.record)
            return state, self.accept(changes, path)
        if refusal:
            raise refusal
        return None, []

    def _as_found(self, path: Path, folder: Path, state: Mapping[str, Any]) -> _Found:
        if KEY in state:
            return _Found(path, folder, Record.from_json(state[KEY]), None)
        return _Found(
            path, folder, Record({}, *self._driver.progress(state)), self._driver.old_settings(state)
        )

    def accept(self, changes: list[Difference], path: Path | None = None) -> list[Difference]:
        self._news += self.comparison.accept(changes, self.record, path or self.resumed_from or self.folder)
        return changes

    def confirm(self) -> list[Difference]:
        """Compare again after `would_move`, and return the accepted changes."""
        try:
            changes = self.accept(self._changes()) if self.is_active else []
        except KitError:
            self._release()
            raise
        return list(self._group.broadcast(changes))

    def _changes(self) -> list[Difference]:
        return self.comparison.changes_from(self.record, self._found.old_settings if self._found else None)

    def observe(self, things: Mapping[str, Any]) -> list[Difference]:
        """Describe things that appear during training. Return the accepted changes.

        Each is compared with the checkpoint the first time. What differs after that changes by design.
        """
        changes: list[Difference] = []
        if self.is_active:
            again = {name: thing for name, thing in things.items() if name in self.comparison.mine}
            for name, tree in self.comparison.identity.describe(again).items():
                self.record.identity[name] = self.comparison.mine[name] = steady_part(
                    self.record.identity[name], tree
                )
            if new := {name: thing for name, thing in things.items() if name not in again}:
                self.comparison.add(new)
                changes = self.accept([change for change in self._changes() if change.root in new])
                self._tell()
        return list(self._group.broadcast(changes))

    def _carry(self) -> None:
        assert self._store
        if (found := self._found) and found.folder != self.folder:
            self._store.carry_from(found.folder, found.path, record.own_files(found.folder))
        if found and (newest := record.read(found.folder)):
            self.record.files, self.record.finished = newest.files, newest.finished
        elif found:
            self.record.files = [
                path.relative_to(found.folder).as_posix() for path in record.own_files(found.folder)
            ]
        if found and found.folder != self.folder:
            self._write_record(replace(found.record, finished=self.record.finished))

    def begin(
        self, at: Progress, *, is_finished: bool = False, unknown: str = "", is_quiet: bool = False
    ) -> None:
        """Mark the start of training, and say once where it starts. `unknown` is what was not compared."""
        self.out_of_time = False
        self._schedule.begin(at.iteration, int(at.epoch))
        budget = self.checkpoints._budget
        budget.begin(time.time(), budget.seconds_left())
        if self._store:
            self._store.hold()
            if not self._is_announced:
                self._note_start()
                places.warn_if_not_kept(self.folder, self.is_named or self.checkpoints._is_child)
                self._announce(at, is_finished, unknown, is_quiet)
                if self.is_named and not self._found:
                    self.comparison.require_untrained()
                    self._write_record(self.record)  # It says whose the files are, before any checkpoint.
                elif self.is_named:
                    (self.folder / record.FILE).touch()  # The next change is described against this run.
            self._tell()
        self._is_announced = True

    def _note_start(self) -> None:
        """Refuse to start from step 0 where a resume was asked for. Only now is the run's folder settled."""
        if self._is_postponed:
            return
        if not self._found:
            try:
                if self._could_resume and self.checkpoints._resume_from and not self.checkpoints._is_child:
                    raise nothing_to_resume(self.checkpoints._resume_from)
                status.require_may_start(self.folder, could_resume=self._could_resume)
            except KitError:
                self._release()
                raise
        self._note_status(status.TRAINING, resumed=bool(self._found))

    def _note_status(self, state: str, **more: Any) -> None:
        if not self._is_postponed:
            progress = {"iteration": self.record.iteration, "epoch": self.record.epoch}
            length = {"length": self.comparison.length, "unit": self.comparison.unit}
            status.note(self.folder, state=state, **progress, **length, **more)

    def _announce(self, at: Progress, is_finished: bool, unknown: str, is_quiet: bool) -> None:
        if not (found := self._found):
            return
        start = (
            f"The run in {self.folder} has already finished, {at}."
            if is_finished
            else f"Resumed from {found.path}: {at}."
        )
        old = _OLD if found.old_settings is not None else ""
        missed = [*filter(None, [unknown, old]), *unknowns(self.record.identity)]
        self._news = ["" if is_quiet else start, *self._news]
        if missed:
            self._news.append(f"Not compared with the saved run: {listed(missed, 12)}.")

    def _tell(self) -> None:
        while self._news:
            if text := self._news.pop(0):
                self._driver.say(text)

    def is_due(self, at: Progress, signals: HeldSignals | None = None, is_last: bool = False) -> bool:
        """Between two steps, return whether to call `pause`: by the schedule, the time budget or a signal."""
        is_main = self._group.rank == 0  # Its clock decides for all processes.
        mine = (
            is_main and self._schedule.is_due(at.iteration, int(at.epoch)),
            is_main and (self.checkpoints._budget.is_spent(time.time()) or self._is_postponed),
            signals.received if signals else 0,
        )
        is_scheduled, is_late, self._received = self._group.maximum(list(map(int, mine)))
        if signals and self._received:
            signals.received = self._received
        self.out_of_time, self._is_last = bool(is_late) and not is_last, is_last
        return bool(is_scheduled or is_late or self._received or is_last)

    def pause(self, at: Progress) -> bool:
        """Save after `is_due`, and return whether training must stop."""
        self.save(at)
        return self.report_stop(at)

    def report_stop(self, at: Progress) -> bool:
        if self._is_postponed:
            self._driver.say(note_stop(None))
        elif self.newest and self.is_active and self._received:
            self._driver.say(f"Stopped at iteration {at.iteration:,}. Saved {self.newest}.")
        elif self.newest and self.is_active and self.out_of_time:
            self._driver.say(note_stop(self.newest))
        return bool(self._received or self.out_of_time)

    @property
    def saved_at(self) -> int:
        """The iteration of the last save, or else the one at which training began."""
        return self._schedule.iteration

    def save(self, at: Progress, *, prune: bool = True, is_alone: bool = True) -> Path:
        """Write a checkpoint, and delete old ones once it is complete.

        `is_alone` says that nothing else in this program writes checkpoints with such names.
        """
        driver, store = self._driver, self._store
        path = self.folder / driver.file_name(at)
        with self._schedule.saving(at.iteration, int(at.epoch)):
            state = driver.capture()
            if store and not self._is_postponed:
                if is_alone:
                    store.require_alone(path)
                self.record.iteration, self.record.epoch, self.record.finished = *at, self._is_last
                self.record.length, self.record.unit = self.comparison.length, self.comparison.unit
                kept = {k: v for k, v in self.record.identity.items() if k not in driver.omitted()}
                saved = replace(self.record, identity=kept, files=[])
                state[KEY] = self._newest_record = saved.to_json()
                self._frozen.take_out(state, driver.frozen(state), self.folder, driver.write_file)

                def finish() -> None:
                    if prune:
                        store.prune(path, self.checkpoints.keep)
                    self._write_record(saved)

                driver.write(state, path, finish)
                self._note_status(status.OUT_OF_TIME if self.out_of_time else status.TRAINING)
        # The other processes wait here. If one of them exited first, `launch` would stop the writing one.
        self.newest, self._has_saved = self._group.broadcast(path), True
        return path

    def _write_record(self, saved: Record) -> None:
        present = record.listing(self.folder)
        written = {name for name, version in present.items() if self._before.get(name) != version}
        self.record.files = sorted(present.keys() & {*written, *self.record.files} - {record.FILE})
        replace(saved, files=self.record.files).write(self.folder)

    def close(self, *, is_finished: bool = False) -> None:
        """Unlock the folder. If the run has finished or is out of time, the session may end next."""
        if not self._store:
            return
        has_saved, self._has_saved = self._has_saved and not self._is_postponed, False
        try:
            if has_saved and (newest := record.read(self.folder)):
                self._write_record(replace(newest, finished=is_finished or newest.finished))
            # A finished fold needs one checkpoint, to predict a new test set or to train further.
            if is_finished and self.checkpoints._is_child and self.newest:
                self._store.prune(self.newest, 1)
            self.comparison.note_training(self._newest_record)
            if self._is_announced:
                ending = status.OUT_OF_TIME if self.out_of_time else status.STOPPED
                self._note_status(status.FINISHED if is_finished else ending)
        finally:
            self._release()
        if has_saved and (is_finished or self.out_of_time):
            places.flush(self.folder)

    def _release(self) -> None:
        if self._store:
            self._store.release()

    def child(self, name: str, settings: Mapping[str, Any]) -> Checkpoints:
        """Return the checkpoints of a part of this run, such as a fold."""
        return self.checkpoints._child(name, settings, self.earlier)
