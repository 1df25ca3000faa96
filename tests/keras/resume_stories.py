"""What users do between two sessions. None of it depends on the back end."""

import functools
import json
import signal
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from keras import callbacks
from keras.optimizers import SGD, schedules

import kit
from kit.errors import KitError
from kit.keras import grouping
from tests.keras import resume_cases, resuming
from tests.keras.resume_cases import Augmented, Cut, assert_resumes, cut_off, small
from tests.keras.resuming import At, X, Y, values


def in_a_folder(case):
    @functools.wraps(case)
    def run():
        with tempfile.TemporaryDirectory() as folder:
            case(Path(folder))

    return run


def fit(model, folder, *data, every=(1, "iteration"), accept_changes=False, hours=None, **options):
    checkpoints = kit.Checkpoints(folder, every, accept_changes=accept_changes, hours=hours)
    return resuming.fit(resume_cases.runtime, model, checkpoints, *data, **options)


def seeded(*arguments, **options):
    keras.utils.set_random_seed(0)
    return small(*arguments, **options)


@in_a_folder
def case_a_finished_run_trains_nothing_and_more_epochs_continue(folder):
    whole, _ = fit(expected := seeded(SGD(0.1, use_ema=True)), folder / "whole")
    first, _ = fit(trained := seeded(SGD(0.1, use_ema=True)), folder, epochs=2)
    model, at = small(SGD(0.1, use_ema=True)), At()
    again, said = fit(model, folder, epochs=2, callbacks=[at, kit.keras.dashboard()])
    assert "already finished, after epoch 2" in said
    assert said.count("loss") == 2
    assert (at.steps, again.history, again.seconds) == ([], first.history, first.seconds)
    assert values(model) == values(trained)
    more, _ = fit(model, folder)
    assert (more.history, more.epoch, values(model)) == (whole.history, [0, 1, 2], values(expected))


@in_a_folder
def case_an_early_stopped_run_stays_stopped_also_when_its_cell_is_run_again(folder):
    def watchers(patience):
        stop = callbacks.EarlyStopping("loss", 10, patience, restore_best_weights=True)
        return {"callbacks": [stop, callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10)]}

    model, same = small(), watchers(1)
    fit(model, folder, epochs=5, **same)
    left = values(model)
    for each, options in [(model, same), (small(), watchers(1))]:
        history, said = fit(each, folder, epochs=9, **options)
        assert (history.epoch, values(each)) == ([0, 1], left)
        assert "already finished, after epoch 2" in said
    assert fit(model, folder, epochs=9, accept_changes=True, **watchers(3))[0].epoch == [0, 1, 2, 3]


@in_a_folder
def case_changes_are_named_and_once_accepted_they_win(folder):
    with pytest.raises(Cut):
        fit(small(), folder, callbacks=[At(1, 3, cut_off)])
    for model, data, options, message in [
        (small(SGD(0.5)), (), {}, "learning_rate was 0.1 and is now 0.5"),
        (small(SGD(schedules.CosineDecay(0.1, 9))), (), {}, "is now CosineDecay"),
        (small(SGD(0.1, momentum=0.5)), (), {}, "optimizer's momentum was 0.0"),
        (small(), (), {"batch_size": 4}, "batch_size was 8 and is now 4"),
        (small(), (X[::-1], Y), {"batch_size": 8}, "x has other contents"),
        (small(units=4), (), {"accept_changes": True}, r"another model.*\(5, 3\).*\(5, 4\)"),
    ]:
        before = model.get_weights()
        with pytest.raises(KitError, match=message):
            fit(model, folder, *data, **options)
        np.testing.assert_equal(model.get_weights(), before)
    model, at = small(SGD(0.5)), At()
    history, said = fit(model, folder, batch_size=16, accept_changes=True, callbacks=[at])
    assert (float(model.optimizer.learning_rate), history.epoch) == (0.5, [0, 1, 2])
    assert at.steps == [(epoch, step) for epoch in (1, 2) for step in range(4)]
    assert (int(model.optimizer.iterations), "new settings" in said) == (18, True)
    assert "already finished" in fit(small(SGD(0.5)), folder, batch_size=16)[1]


@in_a_folder
def case_changed_schedules_are_named(folder):
    def rising(top):
        class Rising(schedules.LearningRateSchedule):
            def __call__(self, step):
                return top * keras.ops.cast(step, "float32")

        return small(SGD(Rising()))

    fit(rising(0.01), folder / "steps", epochs=1)
    with pytest.raises(KitError, match=r"top was 0\.01 and is now 0\.02"):
        fit(rising(0.02), folder / "steps")
    with pytest.raises(Cut):
        fit(small(), folder, callbacks=[callbacks.LearningRateScheduler(lambda _: 0.5), At(0, 3, cut_off)])
    options = {"epochs": 1, "callbacks": [callbacks.LearningRateScheduler(lambda _: 0.25)]}
    with pytest.raises(KitError, match=r"LearningRateScheduler\[0\] has other code"):
        fit(small(), folder, **options)
    assert fit(small(), folder, accept_changes=True, **options)[0].history["learning_rate"] == [0.25]


@in_a_folder
def case_a_best_model_from_after_the_checkpoint_is_not_replaced_by_a_worse_one(folder):
    path = folder / "best.keras"

    def session(scores, *more):
        score = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]))
        saver = callbacks.ModelCheckpoint(path, "score", save_best_only=True, mode="min")
        fit(small(), folder, every=(1, "hour"), epochs=4, callbacks=[score, saver, *more])

    with pytest.raises(Cut):
        session([5.0, 1.0], At(2, 0, cut_off))
    best = path.read_bytes()
    # Cut off once more, between the note of a still better model and its file.
    replace = Path.replace
    with (
        mock.patch.object(Path, "replace", lambda old, new: cut_off() if new == path else replace(old, new)),
        pytest.raises(Cut),
    ):
        session([5.0, 3.0, 0.1])
    with pytest.raises(Cut):
        session([5.0, 3.0, 2.0], At(3, 0, cut_off))
    assert path.read_bytes() == best
    record = folder / "best-models.json"
    record.write_text((whole := record.read_text())[:20])
    with pytest.raises(KitError, match=r"best-models\.json is damaged"):
        session([5.0, 3.0, 2.0, 0.5])
    record.write_text(whole)
    session([5.0, 3.0, 2.0, 0.5])
    assert int(keras.saving.load_model(path).optimizer.iterations) == 28


@in_a_folder
def case_nan_stops_the_run_and_is_not_saved(folder):
    x = X.copy()
    x[30] = np.nan
    for every in [(1, "iteration"), (1, "hour")]:
        with pytest.raises(KitError, match=r"diverged.*kernel"):
            fit(small(), folder, x, Y, batch_size=8, shuffle=False, every=every)
        assert sorted(path.name for path in folder.glob("*.npz")) == ["checkpoint-2.npz", "checkpoint-3.npz"]


@in_a_folder
def case_the_budget_and_an_interrupt_save_within_an_epoch(folder):
    whole, _ = fit(expected := seeded(), folder / "whole")
    rarely, ended = {"every": (1, "hour")}, []
    with mock.patch.object(time, "time", return_value=time.time()) as clock:
        late = At(1, 1, lambda: setattr(clock, "return_value", clock.return_value + 3600))
        end = callbacks.LambdaCallback(on_train_end=ended.append)
        history, said = fit(seeded(), folder, hours=1, callbacks=[late, end, kit.keras.dashboard()], **rarely)
    assert (history.out_of_time, history.epoch, len(ended)) == (True, [0], 1)
    assert "time budget is used up" in said
    assert "stopped after 9 of 21 steps" in said
    with pytest.raises(KeyboardInterrupt):
        fit(small(), folder, callbacks=[At(2, 3, lambda: signal.raise_signal(signal.SIGINT))], **rarely)
    with mock.patch.object(kit.display.Dashboard, "advance", autospec=True) as advance:
        history, said = fit(model := small(), folder, callbacks=[kit.keras.dashboard()], **rarely)
    assert (history.history, history.out_of_time, values(model)) == (whole.history, False, values(expected))
    assert "in epoch 3, at iteration 18" in said
    assert "at 18 of 21 steps, of which 0 since the resume" in said  # Counting is mocked.
    assert [(call.args[1], call.kwargs["steps"]) for call in advance.mock_calls] == [(8, 1), (8, 1), (5, 1)]


@in_a_folder
def case_a_fold_that_runs_out_of_time_is_not_finished_and_settings_are_compared(folder):
    def train_fold(fold):
        late = At(1, 1, lambda: setattr(clock, "return_value", clock.return_value + 3600))
        resuming.fit(resume_cases.runtime, small(), fold.checkpoints, callbacks=[late])
        return np.zeros(len(fold.validation))

    def run(width):
        checkpoints = kit.Checkpoints(folder, hours=1, settings={"width": width})
        return kit.data.cross_validate(train_fold, [0, 1, 0, 1], 2, folder=checkpoints)

    with mock.patch.object(time, "time", return_value=time.time()) as clock:
        assert run(3).out_of_time
        assert not list(folder.glob("*/predictions.npz"))
        with pytest.raises(KitError, match="width was 3 and is now 4"):
            run(4)


@in_a_folder
def case_the_kit_still_groups_steps(folder):
    groups = []
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_: groups.append(note.model.steps_per_execution))
    with mock.patch.object(grouping, "_FEWEST_STEPS", 50):
        fit(model := small(), folder, batch_size=1, epochs=1, callbacks=[note])
    assert (groups, int(model.optimizer.iterations)) == ([32], 53)
    assert sorted(path.name for path in folder.glob("*.npz")) == ["checkpoint-32.npz", "checkpoint-53.npz"]


@in_a_folder
def case_each_epoch_has_every_row_once_in_a_new_order(folder):
    class Noting(np.ndarray):
        taken = []  # noqa: RUF012

        def __getitem__(self, rows):
            if isinstance(rows, np.ndarray):
                self.taken.extend(rows.tolist())
            return np.asarray(self)[rows]

    fit(small(), folder, X.view(Noting), Y, batch_size=8, epochs=2)
    first, second = Noting.taken[-106:-53], Noting.taken[-53:]
    assert sorted(first) == sorted(second) == list(range(53))
    assert first != second != sorted(second)


def case_a_py_dataset_with_threads():
    class Threaded(Augmented):
        workers = 2

        def __getitem__(self, index):
            return X[self.indices[index::6]], Y[self.indices[index::6]]

    assert_resumes(lambda: [Threaded()], steps_per_epoch=3, cut=(1, 1))


def case_a_data_loader():
    if find_spec("torch") is None:
        return
    import torch

    def loader(generator):
        torch.manual_seed(0)
        return [torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 8, True, generator=generator)]

    assert_resumes(lambda: loader(None), shuffle=False, cut=(2, 3))
    assert_resumes(lambda: loader(torch.Generator()), shuffle=False, cut=(2, 3))


@in_a_folder
def case_bad_input_is_named(folder):
    counter = resuming.Counter()
    counter.state = {"seen": set()}
    with pytest.raises(TypeError, match=r"Counter.state_dict\(\) cannot be saved.*set"):
        fit(small(), folder, callbacks=[counter])
    with pytest.raises(ValueError, match="BackupAndRestore"):
        fit(small(), folder, callbacks=[callbacks.BackupAndRestore(str(folder))])
    with pytest.raises(TypeError, match=r"kit\.Checkpoints"):
        resume_cases.runtime.fit(small(), X, Y, checkpoints=str(folder))
    np.savez(folder / "checkpoint-1.npz", index=np.frombuffer(json.dumps({"version": 3}).encode(), np.uint8))
    with pytest.raises(KitError, match="version 3, from a newer kit"):
        fit(small(), folder)
