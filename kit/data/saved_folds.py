"""The stored side of a cross-validation: a run whose state is its folds' predictions and child runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kit._atomic import atomic_path
from kit.checkpoints import Checkpoints, record
from kit.checkpoints.driver import Driver
from kit.checkpoints.identity import Described, Difference
from kit.checkpoints.identity.comparing import ROWS
from kit.checkpoints.lifecycle import KEY, LifeCycle
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress, Record
from kit.checkpoints.store import carry
from kit.data.npz import read_arrays
from kit.errors import KitError

Predictions = dict[str, np.ndarray]

FORMAT_VERSION = 1
_PREDICTIONS, _FUNCTION, _TEST = "predictions.npz", "train_fold", "the test predictions"
_SPLIT = "the split or the labels (a splitter that shuffles needs a fixed random_state)"
_OTHER_SPLIT = (
    "was saved for another split or other labels. Mixing the folds would leak validation data into training. "
    "Use another folder, or delete the saved folds. If the splitter shuffles, give it a fixed random_state."
)


class SavedFolds(Driver):
    """The run's record is its only checkpoint. Its epochs are those of the folds, and its steps are folds."""

    pattern = NamePattern(record.FILE, None)

    def __init__(self, checkpoints: Checkpoints, train_fold: Any, split: str, rows: int, count: int) -> None:
        self._train_fold, self._split, self._rows, self._count = train_fold, split, rows, count
        self._cycle = LifeCycle(checkpoints, self)
        self.finished: dict[int, Predictions] = {}

    def describe(self) -> dict[str, Any]:
        split = Described({"kind": "a split", "content": self._split})
        return {_SPLIT: split, _FUNCTION: self._train_fold}

    def allows(self, change: Difference, saved: Record) -> bool:
        """The test set is whatever had a row for each test prediction, unless it fits the labels too."""
        tested = saved.identity.get(_TEST, {}).get(ROWS)
        is_test_set = any(was == tested and now != self._rows for was, now in change.rows)
        return is_test_set or super().allows(change, saved)

    def file_name(self, at: Progress) -> str:
        return record.FILE

    def capture(self) -> dict[str, Any]:
        return {}

    def write(self, state: dict[str, Any], path: Path, then: Callable[[], None]) -> None:
        then()

    def read_file(self, path: Path) -> Any:
        # A call that failed before it stored anything is no experiment that an edit could break.
        return {KEY: path.read_text("utf-8")} if record.has_work(path.parent) else None

    def restore(self, state: Mapping[str, Any], changes: list[Difference]) -> None:
        """Load nothing. Each fold's predictions are checked by themselves, and its own run resumes it."""
        if any(change.root == _SPLIT for change in changes):
            raise KitError(f"It {_OTHER_SPLIT}")

    def __enter__(self) -> SavedFolds:
        cycle = self._cycle
        cycle.open()
        try:
            if not cycle.is_rehearsal:
                self._carry()
                # Check all saved folds first, so that an error does not appear hours into the run.
                for path in sorted(cycle.folder.glob(f"fold-*/{_PREDICTIONS}")):
                    if predictions := self._load(path):
                        self.finished[int(path.parent.name.removeprefix("fold-"))] = predictions
            cycle.begin(Progress(), is_quiet=True)
            if len(self.finished) < self._count or not cycle.resumed_from:
                self._save()
        except BaseException:
            cycle.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._cycle.close(is_finished=len(self.finished) == self._count)

    def child(self, number: int) -> Checkpoints:
        return self._cycle.child(f"fold-{number}", {"the split": self._split, "the fold": number})

    def _carry(self) -> None:
        """Copy finished folds from earlier outputs. The predictions come last: they mark a fold finished."""
        cycle = self._cycle
        for earlier in list(cycle.earlier):
            if (
                (saved := record.read(earlier))
                and cycle.comparison.changes_from(saved)
                and not cycle.checkpoints.accept_changes
            ):
                cycle.earlier.remove(earlier)
                continue
            for path in sorted(earlier.glob(f"fold-*/{_PREDICTIONS}")):
                if not (cycle.folder / path.relative_to(earlier)).exists():
                    self._load(path)
                    own = [file for file in record.own_files(earlier) if file.is_relative_to(path.parent)]
                    carry(earlier, cycle.folder, [*(file for file in own if file != path), path])
                    print(f"Took {path.parent.name} from {earlier}.")

    def _load(self, path: Path) -> Predictions | None:
        """Return a fold's predictions, or None if `train_fold` has to give them again."""
        stored, cycle = read_arrays(path, "Delete it to train that fold again."), self._cycle
        if str(stored.get("version")) != str(FORMAT_VERSION) or "validation" not in stored:
            raise KitError(
                f"{path} is not a fold of format {FORMAT_VERSION}. If a newer version of the kit saved it, "
                "update the kit. Otherwise, use another folder."
            )
        if str(stored.get("split")) != self._split:
            raise KitError(f"{path.parent} {_OTHER_SPLIT}")
        predictions: Predictions = {name: stored[name] for name in ("validation", "test") if name in stored}
        if KEY in stored:
            saved = Record.from_json(stored[KEY].tobytes())
            # The run's own record has been compared already, and knows which changes were accepted.
            if not record.read(path.parent.parent):
                cycle.accept(cycle.comparison.changes_from(saved), path)
            is_outdated = any(
                not c.is_rounding and self.allows(c, saved) for c in cycle.comparison.differences_from(saved)
            )
            return None if is_outdated else predictions
        cycle.accept(
            cycle.comparison.changes_from(Record(), json.loads(str(stored.get("settings", "{}")))), path
        )
        if path.is_relative_to(cycle.folder):
            print(f"Not compared with {path}: {_FUNCTION} and its data (the file does not record them).")
            self._note(predictions)
            self._write(path, stored["rows"], predictions)
        return predictions

    def _note(self, predictions: Predictions) -> None:
        if "test" in predictions:
            self._cycle.record.identity[_TEST] = {ROWS: len(predictions["test"])}

    def add(self, number: int, rows: np.ndarray, predictions: Predictions, is_finished: bool) -> None:
        cycle = self._cycle
        cycle.out_of_time = not is_finished
        if is_finished:
            self.finished[number] = predictions
        if cycle.is_rehearsal:
            return
        self._note(predictions)
        self._save()
        if is_finished:
            folder = cycle.folder / f"fold-{number}"
            self._write(folder / _PREDICTIONS, rows, predictions)
            self._save()

    def _save(self) -> None:
        cycle = self._cycle
        children = [*filter(None, map(record.read, cycle.folder.glob("fold-*/")))]
        children = [child for child in children if child.unit == "epoch" and child.length]
        if children:
            cycle.comparison.length = max(child.length or 0 for child in children)
        at = Progress(1 + len(self.finished), max((child.epoch for child in children), default=0))
        cycle.save(at, is_alone=False)

    def _write(self, path: Path, rows: np.ndarray, predictions: Predictions) -> None:
        saved = np.frombuffer(self._cycle.record.to_json().encode(), np.uint8)
        stored: dict[str, Any] = {"version": FORMAT_VERSION, "split": self._split, "rows": rows, KEY: saved}
        stored.update(predictions)
        with atomic_path(path) as partial:
            np.savez(partial, **stored)
