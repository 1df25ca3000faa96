"""What users do between two sessions."""

import json
import signal
import time
from unittest import mock

import keras
import numpy as np
import pytest
from keras import callbacks
from keras.optimizers import SGD

import kit
from kit.errors import KitError
from kit.keras import grouping
from tests.keras.cases import devices
from tests.keras.cases.models import X, Y
from tests.keras.cases.resume.describing import functional
from tests.keras.cases.resume.sessions import (
    At,
    Counter,
    Cut,
    assert_resumes,
    cut_off,
    fit,
    fit_with,
    seeded,
    small,
    values,
)
from tests.keras.worker import on


@on("jax", "tensorflow")
def case_without_shuffling_checkpoints_change_no_result(one, folder):
    options = {"shuffle": False, "class_weight": {0: 2.0, 1: 1.0, 2: 0.5}, "validation_split": 0.2}
    results = []
    for checkpoints in (None, kit.Checkpoints(folder, (2, "iteration"))):
        keras.utils.set_random_seed(0)
        model = small()
        history, _ = fit_with(model, checkpoints, steps_per_epoch=3, **options)
        results.append((values(model), history.history))
    assert results[0] == results[1]


@on("jax", "tensorflow")
def case_grouped_steps(one):
    assert_resumes(lambda: [X, Y], lambda: small(steps_per_execution=3), batch_size=8)


@on("jax")
def case_a_finished_run_trains_nothing_and_more_epochs_continue(one, folder):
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


@on("jax")
def case_an_early_stopped_run_stays_stopped_also_when_its_cell_is_run_again(one, folder):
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


@on("jax")
def case_nan_stops_the_run_and_is_not_saved(one, folder):
    x = X.copy()
    x[30] = np.nan
    for every in [(1, "iteration"), (1, "hour")]:
        with pytest.raises(KitError, match=r"diverged.*kernel"):
            fit(small(), folder, x, Y, batch_size=8, shuffle=False, every=every)
        assert sorted(path.name for path in folder.glob("*.npz")) == ["checkpoint-2.npz", "checkpoint-3.npz"]


@on("jax")
def case_the_budget_and_an_interrupt_save_within_an_epoch(one, folder):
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


@on("jax")
def case_a_fold_that_runs_out_of_time_is_not_finished_and_settings_are_compared(one, folder):
    def train_fold(fold):
        late = At(1, 1, lambda: setattr(clock, "return_value", clock.return_value + 3600))
        fit_with(small(), fold.checkpoints, callbacks=[late])
        return np.zeros(len(fold.validation))

    def run(width):
        checkpoints = kit.Checkpoints(folder, hours=1, settings={"width": width})
        return kit.data.cross_validate(train_fold, [0, 1, 0, 1], 2, folder=checkpoints)

    with mock.patch.object(time, "time", return_value=time.time()) as clock:
        assert run(3).out_of_time
        assert not list(folder.glob("*/predictions.npz"))
        with pytest.raises(KitError, match="width was 3 and is now 4"):
            run(4)


@on("jax")
def case_the_kit_still_groups_steps(one, folder):
    groups = []
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_: groups.append(note.model.steps_per_execution))
    with mock.patch.object(grouping, "_FEWEST_STEPS", 50):
        fit(model := small(), folder, batch_size=1, epochs=1, callbacks=[note])
    assert (groups, int(model.optimizer.iterations)) == ([32], 53)
    assert sorted(path.name for path in folder.glob("*.npz")) == ["checkpoint-32.npz", "checkpoint-53.npz"]


@on("jax")
def case_bad_input_is_named(one, folder):
    counter = Counter()
    counter.state = {"seen": set()}
    with pytest.raises(TypeError, match=r"Counter.state_dict\(\) cannot be saved.*set"):
        fit(small(), folder, callbacks=[counter])
    with pytest.raises(ValueError, match="BackupAndRestore"):
        fit(small(), folder, callbacks=[callbacks.BackupAndRestore(str(folder))])
    with pytest.raises(TypeError, match=r"kit\.Checkpoints"):
        one.fit(small(), X, Y, checkpoints=str(folder))
    np.savez(folder / "checkpoint-1.npz", index=np.frombuffer(json.dumps({"version": 3}).encode(), np.uint8))
    with pytest.raises(KitError, match="version 3, from a newer kit"):
        fit(small(), folder)


@on("jax")
def case_frozen_weights_are_written_once(one, folder):
    fit(trained := functional(width=40_000), folder, epochs=1)
    (frozen,) = folder.glob("frozen-*.npz")
    assert max(path.stat().st_size for path in folder.glob("checkpoint-*")) < frozen.stat().st_size / 20
    fit(model := functional(width=40_000), folder, epochs=1)
    assert values(model) == values(trained)


@on("jax")
def case_a_run_moves_from_eight_devices_to_one_and_back(one, folder):
    whole, _ = fit(expected := seeded("adam"), folder / "whole")
    for name, epoch in [("several", 0), ("one", 1)]:
        devices.set_up(name)
        with pytest.raises(Cut):
            fit(seeded("adam"), folder, callbacks=[At(epoch, 3, cut_off)])
    devices.set_up("several")
    history, said = fit(model := seeded("adam"), folder)
    assert "in epoch 2, at iteration 10" in said
    assert len(model.weights[0].value.devices()) == 8
    np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], atol=1e-6)
    np.testing.assert_allclose(history.history["loss"], whole.history["loss"], atol=1e-6)


class Pair(keras.Model):
    """As a GAN: no `call`, an optimizer of its own, and the global seed generator."""

    def __init__(self):
        super().__init__()
        self.inner, self.second = keras.layers.Dense(1), keras.optimizers.Adam(0.1)
        self.compile("sgd")

    def train_step(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.inner(data[0]) - keras.random.normal(())) ** 2)
        self.second.apply(tape.gradient(loss, self.inner.weights), self.inner.weights)
        return {"error": loss}


@on("tensorflow")
def case_a_model_with_its_own_step_and_optimizer(one):
    assert_resumes(lambda: [X, Y], make=Pair, batch_size=8)
