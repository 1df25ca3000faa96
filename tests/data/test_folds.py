import numpy as np
import pytest

from kit.data import cross_validate
from kit.errors import KitError

LABELS = np.array([0] * 13 + [1] * 7 + [2] * 3)
ROWS = np.arange(len(LABELS))


def row_numbers(fold):
    return np.stack([fold.validation, -fold.validation], 1), np.full((5, 2), float(fold.number))


def never(fold):
    raise AssertionError(f"fold {fold.number} was trained")


def test_stratified_folds_put_predictions_in_the_original_order(tmp_path):
    result = cross_validate(row_numbers, LABELS, 3, folder=tmp_path)
    np.testing.assert_array_equal(result.out_of_fold, np.stack([ROWS, -ROWS], 1))
    np.testing.assert_array_equal(result.test, np.full((5, 2), 2.0))
    counts = np.array([np.bincount(LABELS[fold.validation]) for fold in result.folds])
    assert (np.ptp(counts, axis=0) <= 1).all()
    assert all(sorted([*fold.train, *fold.validation]) == list(ROWS) for fold in result.folds)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StratifiedKFold", {"n_splits": 3, "shuffle": True, "random_state": 0}),
        ("RepeatedKFold", {"n_splits": 2, "n_repeats": 2, "random_state": 0}),
        ("ShuffleSplit", {"n_splits": 3, "random_state": 0}),
        ("TimeSeriesSplit", {"n_splits": 3}),
        ("GroupKFold", {"n_splits": 3}),
    ],
)
def test_scikit_learn_splitters(tmp_path, name, options):
    splitter = getattr(pytest.importorskip("sklearn.model_selection"), name)(**options)
    groups = ROWS % 4 if "Group" in name else None
    result = cross_validate(lambda fold: fold.validation, LABELS, splitter, folder=tmp_path, groups=groups)
    held_out = np.concatenate([validation for _, validation in splitter.split(ROWS, LABELS, groups)])
    np.testing.assert_array_equal(result.out_of_fold, np.where(np.isin(ROWS, held_out), ROWS, np.nan))
    assert result.test is None


def test_a_restart_trains_only_what_is_missing(tmp_path):
    trained = []

    def cut_off_once(fold):
        trained.append(fold.number)
        if trained == [1, 2]:
            raise KeyboardInterrupt
        return row_numbers(fold)

    with pytest.raises(KeyboardInterrupt):
        cross_validate(cut_off_once, LABELS, 3, folder=tmp_path)
    result = cross_validate(cut_off_once, LABELS.astype(np.uint8), 3, folder=tmp_path)
    assert trained == [1, 2, 2, 3]
    np.testing.assert_array_equal(result.out_of_fold[:, 0], ROWS)
    np.testing.assert_array_equal(result.test, np.full((5, 2), 2.0))


@pytest.mark.parametrize(("labels", "count"), [(LABELS, 2), (LABELS[::-1], 3), (LABELS + 1, 3)])
def test_folds_of_another_split_are_refused_before_any_training(tmp_path, labels, count):
    cross_validate(row_numbers, LABELS, 3, folder=tmp_path)
    (tmp_path / "fold-1/predictions.npz").unlink()
    with pytest.raises(KitError, match=r"the split or the labels.*random_state"):
        cross_validate(never, labels, count, folder=tmp_path)


def test_format_1_still_opens_and_later_ones_are_refused(tmp_path):
    split = "a3d58996d1d293a035839259b22c1268c49d0f8eadce4b5a370c70a9a75652e5"
    for number, rows in [(1, [1, 2]), (2, [0, 3])]:
        (tmp_path / f"fold-{number}").mkdir()
        path = tmp_path / f"fold-{number}/predictions.npz"
        np.savez(path, version=1, split=split, rows=rows, validation=rows)
    labels = ["cat", "cat", "dog", "dog"]
    assert cross_validate(never, labels, 2, folder=tmp_path).out_of_fold.tolist() == [0, 1, 2, 3]
    np.savez(path, version=2)
    with pytest.raises(KitError, match="update the kit"):
        cross_validate(never, labels, 2, folder=tmp_path)
    path.write_bytes(b"PK")
    with pytest.raises(KitError, match=r"predictions\.npz is truncated"):
        cross_validate(never, labels, 2, folder=tmp_path)


@pytest.mark.parametrize(
    ("train_fold", "message"),
    [
        (lambda fold: None, "should return"),
        (lambda fold: fold.train, "one for each of fold.validation"),
        (lambda fold: fold.validation * np.nan, "finite"),
        (lambda fold: (fold.validation, LABELS), "not class numbers"),
        (lambda fold: (fold.validation, np.ones(fold.number)), "other folds"),
    ],
)
def test_faulty_predictions_are_not_saved(tmp_path, train_fold, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cross_validate(train_fold, LABELS, 3, folder=tmp_path)
    assert not (tmp_path / "fold-2/predictions.npz").exists()


@pytest.mark.parametrize(
    ("splitter", "message"),
    [(1, "from 2 to 23"), ([], "no folds"), ([([0, 1], [1])], "also holds out"), ([([0], [23])], "0 to 22")],
)
def test_faulty_splits(tmp_path, splitter, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(never, LABELS, splitter, folder=tmp_path)
