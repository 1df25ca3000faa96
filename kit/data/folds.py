"""Cross-validation that survives a restart, for any framework."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from kit._atomic import atomic_path
from kit.checkpoints import Checkpoints, record
from kit.checkpoints.budget import watching_for_stops
from kit.checkpoints.driver import Driver
from kit.checkpoints.identity import Described, Difference
from kit.checkpoints.identity.comparing import ROWS
from kit.checkpoints.lifecycle import KEY, LifeCycle
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress, Record
from kit.checkpoints.store import carry
from kit.data.archives import read_arrays
from kit.data.arrays import fixed_permutation
from kit.data.targets import strata
from kit.errors import KitError

Predictions = dict[str, np.ndarray]

FORMAT_VERSION = 1
_PREDICTIONS, _FUNCTION, _TEST = "predictions.npz", "train_fold", "the test predictions"
_SPLIT = "the split or the labels (a splitter that shuffles needs a fixed random_state)"
_OTHER_SPLIT = (
    "was saved for another split or other labels. Mixing the folds would leak validation data into training. "
    "Use another folder, or delete the saved folds. If the splitter shuffles, give it a fixed random_state."
)


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold of a cross-validation. `cross_validate` passes it to your `train_fold` function.

    Attributes:
        number: The number of the fold, counted from 1.
        train: The indices of the examples to train on, as a NumPy array.
        validation: The indices of the examples that this fold holds out, as a NumPy array.
        folder: The folder for this fold's files, such as its trained model.
        checkpoints: A `kit.Checkpoints` in `folder`. Pass it to `Accelerator.resume` or to a Keras runtime's
            `fit`, so that an interrupted fold resumes where it stopped.
    """

    number: int
    train: np.ndarray
    validation: np.ndarray
    folder: Path
    checkpoints: Checkpoints | None = None


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The predictions of all folds, as `cross_validate` returns them.

    Attributes:
        out_of_fold: The validation prediction for each example, in the order of the labels. An example that
            several folds held out has the mean of their predictions. An example that no fold held out has
            NaN.
        test: The mean of the folds' test predictions, or None if `train_fold` returned none.
        folds: A tuple of all the `Fold` objects.
        out_of_time: True if the time budget stopped training early. The last predictions then come from an
            unfinished fold, and later folds have none. Run the same code again to continue.

    Example:
        >>> from kit.data import cross_validate
        >>> def train_fold(fold):
        ...     return [fold.number] * len(fold.validation), [10.0 * fold.number]
        >>> pairs = [([2, 3], [0, 1]), ([0, 1], [2])]
        >>> result = cross_validate(train_fold, [0, 1, 0, 1], pairs, folder="folds")
        >>> result.out_of_fold.tolist(), result.test.tolist(), result.out_of_time
        ([1.0, 1.0, 2.0, nan], [15.0], False)
    """

    out_of_fold: np.ndarray
    test: np.ndarray | None
    folds: tuple[Fold, ...]
    out_of_time: bool = False


def cross_validate(
    train_fold: Callable[[Fold], Any],
    labels: Any,
    splitter: Any = 5,
    *,
    folder: str | os.PathLike[str] | Checkpoints,
    groups: Any = None,
) -> CrossValidation:
    """Train a model on each fold and combine the predictions, with any framework.

    Each finished fold's predictions are saved in `folder`. When you call the function again, for example in a
    new session, it skips the folds that are finished. The code of `train_fold` and the values that it uses
    are part of the experiment. If only the test set or the number of epochs has changed, `train_fold` is
    called again, and a fold that uses `fold.checkpoints` continues from its trained model.

    Args:
        train_fold: A function that takes a `Fold` and trains a new model on the examples `fold.train`. It
            returns the predictions for the examples `fold.validation`, or a tuple of those and the
            predictions for the test set. Test predictions are averaged, so return probabilities or other
            floats, not class numbers.
        labels: The label of each training example. It may be a row of 0 and 1, a row of numbers or a mask.
            The folds are then stratified by the rarest label, the first number, or the highest class.
        splitter: The number of stratified folds, a scikit-learn splitter, or a list of `(train, validation)`
            pairs of indices. A splitter that shuffles needs a fixed `random_state`.
        folder: The folder for the results. You can pass a `kit.Checkpoints` instead, and each
            `fold.checkpoints` then inherits its options and shares its time budget.
        groups: The group of each example, for a splitter such as scikit-learn's `GroupKFold`.

    Returns:
        A `CrossValidation` with the out-of-fold predictions and the averaged test predictions.

    Raises:
        ValueError: The labels or folds are invalid, a fold trains on an example that it holds out, or the
            predictions have the wrong shape or are not finite numbers.
        TypeError: `splitter` is none of the above, or `train_fold` returns no predictions.
        KitError: `folder` contains results that are damaged, or that were saved for another experiment.

    Example:
        >>> import numpy as np
        >>> from kit.data import cross_validate
        >>> x, y = np.array([1.0, 2.0, 3.0, 7.0, 8.0, 9.0]), np.array([0, 0, 0, 1, 1, 1])
        >>> def train_fold(fold):
        ...     threshold = x[fold.train].mean()
        ...     return x[fold.validation] > threshold
        >>> cross_validate(train_fold, y, 3, folder="folds").out_of_fold
        array([0., 0., 0., 1., 1., 1.])
        >>> result = cross_validate(train_fold, y, 3, folder="folds")
        Fold 1 of 3 is already finished.
        Fold 2 of 3 is already finished.
        Fold 3 of 3 is already finished.
    """
    checkpoints = folder if isinstance(folder, Checkpoints) else Checkpoints(Path(folder))
    labels = np.asarray(labels)
    if not labels.ndim or not len(labels):
        raise ValueError("`labels` should hold a label for each training row.")
    pairs = [_check_pair(pair, len(labels), n) for n, pair in enumerate(_pairs(splitter, labels, groups), 1)]
    if not pairs:
        raise ValueError("The splitter gave no folds. If it is a generator, it may have been used up.")
    with _SavedFolds(checkpoints, train_fold, _fingerprint(pairs, labels), len(labels), len(pairs)) as saved:
        children = [saved.child(number) for number in range(1, len(pairs) + 1)]
        folds = tuple(
            Fold(n, *pair, child.folder, child)
            for n, (pair, child) in enumerate(zip(pairs, children, strict=True), 1)
        )
        results: list[Predictions] = []
        for fold in folds:
            if result := saved.finished.get(fold.number):
                print(f"Fold {fold.number} of {len(folds)} is already finished.")
                results.append(result)
                continue
            fold.folder.mkdir(parents=True, exist_ok=True)
            with watching_for_stops() as was_cut_short:
                # Pass copies, because the predictions would be misplaced if `train_fold` shuffled the indices
                # in place.
                returned = train_fold(
                    replace(fold, train=fold.train.copy(), validation=fold.validation.copy())
                )
                out_of_time = was_cut_short()
            earlier = next(iter(results or saved.finished.values()), None)
            results.append(_check_predictions(returned, fold, earlier))
            saved.add(fold.number, fold.validation, results[-1], is_finished=not out_of_time)
            if out_of_time:
                print(f"Fold {fold.number} of {len(folds)} is out of time. Run this code again to resume it.")
                return replace(_join(folds, results, len(labels)), out_of_time=True)
    return _join(folds, results, len(labels))


def _pairs(splitter: Any, labels: np.ndarray, groups: Any) -> Any:
    if hasattr(splitter, "split") and not isinstance(splitter, str):
        # Splitters use the inputs only for their length.
        return splitter.split(np.zeros((len(labels), 1)), labels, *([] if groups is None else [groups]))
    if groups is not None:
        raise ValueError("`groups` needs a splitter that uses them, such as scikit-learn's GroupKFold.")
    if isinstance(splitter, Integral):
        return _stratified(labels, int(splitter))
    if isinstance(splitter, str) or not hasattr(splitter, "__iter__"):
        raise TypeError(f"splitter is {splitter!r}. Give a number of folds or a scikit-learn splitter.")
    return splitter


def _stratified(labels: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    if not 2 <= count <= len(labels):
        raise ValueError(f"{count} stratified folds cannot be made. Give from 2 to {len(labels)} folds.")
    shuffled = fixed_permutation(len(labels))
    by_label = shuffled[np.argsort(strata(labels)[shuffled], kind="stable")]
    fold_of = np.empty(len(labels), np.int64)
    fold_of[by_label] = np.arange(len(labels)) % count
    return [(np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)) for fold in range(count)]


def _check_pair(pair: Any, rows: int, number: int) -> tuple[np.ndarray, np.ndarray]:
    train, validation = (np.flatnonzero(p) if p.dtype == bool else p for p in map(np.asarray, pair))
    for part in (train, validation):
        if (
            part.ndim != 1
            or not len(part)
            or part.dtype.kind not in "iu"
            or part.min() < 0
            or part.max() >= rows
        ):
            raise ValueError(f"Fold {number} should have two lists of row numbers from 0 to {rows - 1}.")
    if len(shared := np.intersect1d(train, validation)):
        raise ValueError(
            f"Fold {number} trains on row {shared[0]}, which it also holds out. Put each row in only one of "
            "the two lists."
        )
    return train.astype(np.int64), validation.astype(np.int64)


def _fingerprint(pairs: list[tuple[np.ndarray, np.ndarray]], labels: np.ndarray) -> str:
    """Hash the folds' indices and the labels, regardless of dtype. Saved folds contain this hash."""
    parts = [hashlib.sha256(rows.astype("<i8").tobytes()) for pair in pairs for rows in pair]
    if labels.dtype.kind in "buif":
        parts.append(hashlib.sha256())
        for start in range(0, len(labels), 64):  # Masks may be too large to convert at once.
            parts[-1].update(labels[start : start + 64].astype("<f8").tobytes())
    else:
        parts.append(hashlib.sha256("\0".join(map(str, labels.flat)).encode()))
    return hashlib.sha256(b"".join(part.digest() for part in parts)).hexdigest()


def _check_predictions(returned: Any, fold: Fold, earlier: Predictions | None) -> Predictions:
    parts = returned if isinstance(returned, tuple) else (returned, None)
    if len(parts) != 2 or parts[0] is None:
        raise TypeError(
            "train_fold should return the validation predictions, or a tuple of the validation predictions "
            "and the test predictions."
        )
    result = {
        name: np.array(np.asarray(part))
        for name, part in zip(("validation", "test"), parts, strict=True)
        if part is not None
    }
    for name, array in result.items():
        if not array.ndim or array.dtype.kind not in "buif" or not np.isfinite(array).all():
            raise ValueError(
                f"Fold {fold.number}'s {name} predictions should be an array of finite numbers, such as "
                "probabilities. NaN means that training diverged."
            )
    if len(result["validation"]) != len(fold.validation):
        raise ValueError(
            f"Fold {fold.number} holds out {len(fold.validation):,} rows, but train_fold returned "
            f"{len(result['validation']):,} validation predictions. Return one for each of fold.validation."
        )
    if "test" in result and result["test"].dtype.kind in "iu" and result["test"].max(initial=0) > 1:
        raise ValueError(
            "Test predictions are averaged, so return probabilities or floats, not class numbers."
        )
    if earlier and _shapes(result) != _shapes(earlier):
        raise ValueError(
            f"Fold {fold.number}'s predictions have the shapes {_shapes(result)}, but those of the other "
            f"folds have {_shapes(earlier)}. If the model or the test data has changed, use another folder."
        )
    return result


def _shapes(result: Predictions) -> dict[str, tuple[int, ...]]:
    """The folds hold out different numbers of rows, so the validation predictions' length is left out."""
    return {name: array.shape[1:] if name == "validation" else array.shape for name, array in result.items()}


def _join(folds: tuple[Fold, ...], results: list[Predictions], rows: int) -> CrossValidation:
    first = results[0]["validation"]
    dtype = np.float32 if first.ndim > 2 else np.float64  # Masks are large.
    total = np.zeros((rows, *first.shape[1:]), dtype)
    count = np.zeros((rows, *[1] * (first.ndim - 1)))
    for fold, result in zip(folds, results, strict=False):
        np.add.at(total, fold.validation, result["validation"])
        np.add.at(count, fold.validation, 1)
    out_of_fold = np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)
    tests = [result["test"] for result in results if "test" in result]
    test = np.asarray(np.mean(tests, axis=0, dtype=np.float64)) if tests else None
    return CrossValidation(out_of_fold, test, folds)


class _SavedFolds(Driver):
    """The stored side of a cross-validation: a run whose state is its folds' predictions and child runs.

    The run's record is its only checkpoint. Its epochs are those of the folds, and its steps are folds.
    """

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

    def __enter__(self) -> _SavedFolds:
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
            self._write(cycle.folder / f"fold-{number}" / _PREDICTIONS, rows, predictions)
            self._save()

    def _save(self) -> None:
        cycle = self._cycle
        records = map(record.read, cycle.folder.glob("fold-*/"))
        children = [child for child in records if child and child.unit == "epoch" and child.length]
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
