import math
import os
import subprocess
import sys
import tempfile
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit import rehearsal
from kit.checkpoints import budget as time_budget
from kit.runtime.platforms import Platform
from kit.trainer.training import extensions, get_trigger, triggers
from tests.trainer.programs import files, in_order, pass_time, points, run, simple

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)


def at(iteration, per_epoch=1, **observation):
    updater = SimpleNamespace(
        iteration=iteration, epoch_detail=iteration / per_epoch, epoch=iteration // per_epoch
    )
    return SimpleNamespace(updater=updater, observation=observation, elapsed_time=iteration * 0.7)


def firings(trigger, values, per_epoch=1, key="x"):
    return [i for i, value in enumerate(values, 1) if trigger(at(i, per_epoch, **{key: value}))]


@seeded
@given(st.integers(1, 12), st.sampled_from([1, 2, 4, 8]))
def test_an_interval_fires_when_a_multiple_is_passed(quarters, per_epoch):
    period = Fraction(quarters, 4)
    expected = {math.ceil(k * period * per_epoch) for k in range(1, 200)}
    fired = firings(get_trigger((quarters / 4, "epoch")), range(40), per_epoch)
    assert fired == sorted(i for i in expected if i <= 40)


MAKERS = [
    lambda: triggers.IntervalTrigger(3, "iteration"),
    lambda: triggers.IntervalTrigger(0.7, "epoch"),
    lambda: triggers.ManualScheduleTrigger([0.5, 2, 2.1], "epoch"),
    lambda: triggers.OnceTrigger(),
    lambda: triggers.TimeTrigger(2),
    lambda: triggers.MaxValueTrigger("x"),
    lambda: triggers.MinValueTrigger("x", (2, "iteration")),
    lambda: triggers.EarlyStoppingTrigger(monitor="x", patience=2, mode="min"),
]


@settings(seeded, max_examples=200)
@given(st.sampled_from(MAKERS), st.lists(st.integers(0, 9), min_size=20, max_size=20), st.integers(1, 19))
def test_neither_asking_twice_nor_resuming_changes_an_answer(make, values, cut):
    expected, trigger, fired = firings(make(), values, 3), make(), []
    for iteration, value in enumerate(values, 1):
        answer = trigger(at(iteration, 3, x=value))
        if iteration == cut:
            state, trigger = trigger.state_dict(), make()
            trigger.load_state_dict(state)
        assert trigger(at(iteration, 3, x=value)) is answer
        fired += [iteration] * answer
    assert fired == expected


def test_manual_schedule():
    trigger = triggers.ManualScheduleTrigger([1, 2.5], "epoch")
    assert not trigger.finished
    assert firings(trigger, range(8), 2) == [2, 5]
    assert trigger.finished
    assert firings(triggers.ManualScheduleTrigger(3, "iteration"), range(8)) == [3]


@pytest.mark.parametrize("again", [False, True])
def test_once(again):
    trigger, resumed = triggers.OnceTrigger(again), triggers.OnceTrigger(again)
    assert firings(trigger, range(3)) == [1]
    resumed.load_state_dict(trigger.state_dict())
    assert resumed.finished is not again
    assert [resumed(at(4)), resumed(at(5))] == [again, False]


def test_time():
    trigger = triggers.TimeTrigger(1)
    clock = [0, 0.9, 1.2, 1.3, 5.5, 5.6, 6.1]
    assert [t for t in clock if trigger(SimpleNamespace(elapsed_time=t))] == [1.2, 5.5, 6.1]


def test_best_values_are_interval_means_and_never_nan():
    assert firings(triggers.MaxValueTrigger("x", (2, "iteration")), [1, 3, 0, 4, 9, 0, 4, 4]) == [2, 6]
    assert firings(triggers.MinValueTrigger("x"), [math.nan, 3, 3, 2, math.nan, 1]) == [2, 4, 6]
    assert firings(triggers.BestValueTrigger("x", lambda best, new: new > best + 1), [0, 1, 2]) == [1, 3]
    with pytest.raises(KeyError, match=r"'y' was not reported.*\['x'\]"):
        firings(triggers.MinValueTrigger("y"), [1])


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({"monitor": "loss", "patience": 2}, 5),
        ({"monitor": "loss", "patients": 1}, 2),
        ({"monitor": "accuracy/dice_loss", "patience": 2}, 5),
        ({"monitor": "main/dice", "patience": 2, "mode": "max"}, 4),
        ({"monitor": "main/accuracy", "patience": 0}, 3),
        ({"monitor": "main/accuracy", "patience": 2}, 4),
        ({"monitor": "main/accuracy", "patience": 2, "mode": "min"}, 5),
        ({"monitor": "loss", "max_trigger": (3, "iteration")}, 3),
    ],
)
def test_early_stopping(options, stop):
    assert (
        firings(triggers.EarlyStoppingTrigger(**options), [5, 6, 4, 4, 5, 5], key=options["monitor"])[0]
        == stop
    )


@pytest.mark.parametrize(
    "key", ["dice", "main/acc", "loss/auc", "neg_log_loss", "inaccuracy", "accuracy_drop"]
)
def test_early_stopping_asks_for_a_direction_that_it_does_not_know(key):
    with pytest.raises(ValueError, match='mode="max" if higher is better'):
        triggers.EarlyStoppingTrigger(monitor=key)


def test_early_stopping_forgets_its_count_when_the_direction_is_corrected():
    wrong, right = (triggers.EarlyStoppingTrigger(monitor="x", mode=mode) for mode in ("min", "max"))
    assert firings(wrong, range(4)) == [4]
    right.load_state_dict(wrong.state_dict())
    assert not right(at(4, x=3))


def validated(out, key, every):
    stop = triggers.EarlyStoppingTrigger(monitor=key, patience=9, max_trigger=(4, "epoch"))
    trainer = simple(out, stop)
    evaluator = extensions.Evaluator(in_order(points(4, 1), 4), trainer.updater.get_all_models())
    trainer.extend(evaluator, trigger=(every, "epoch"))
    return trainer


@pytest.mark.filterwarnings("ignore:.*validation has not run yet")
@pytest.mark.parametrize("every", [1, 2])
def test_a_mistyped_key_raises_at_the_first_evaluation_and_a_rare_key_does_not(tmp_path, every):
    assert run(validated(tmp_path, "validation/main/loss", every)).updater.epoch == 4
    mistyped = validated(tmp_path, "val/main/loss", every)
    with pytest.raises(KeyError, match=r"'val/main/loss' was not reported.*'validation/main/loss'"):
        mistyped.run()
    assert mistyped.updater.epoch_detail == every


@pytest.mark.filterwarnings("error")
def test_a_rehearsal_checks_the_key_after_its_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(rehearsal, "iterations", lambda: iter([False, True]))
    assert run(validated(tmp_path, "validation/main/loss", 1)).stop_trigger.best < math.inf
    with pytest.raises(KeyError, match="'val/main/loss' was not reported"):
        validated(tmp_path, "val/main/loss", 1).run()


def test_early_stopping_says_when_it_stops(capsys):
    trigger = triggers.EarlyStoppingTrigger(patience=1, verbose=True)
    assert trigger.get_training_length() == (100, "epoch")
    assert [trigger(at(i, **{"main/loss": 1})) for i in (2, 3)] == [False, True]
    assert "Epoch 3: early stopping" in capsys.readouterr().out


@pytest.mark.parametrize(
    "make",
    [
        lambda: get_trigger((1, "epochs")),
        lambda: get_trigger((0, "epoch")),
        lambda: get_trigger((math.nan, "epoch")),
        lambda: get_trigger(5),
        lambda: triggers.TimeTrigger(0),
        lambda: triggers.ManualScheduleTrigger("5", "epoch"),
        lambda: triggers.EarlyStoppingTrigger(mode="lowest"),
        lambda: triggers.TimeBudgetTrigger(hours=0),
        lambda: triggers.TimeBudgetTrigger(hours=1, margin_minutes=60),
    ],
)
def test_bad_arguments(make):
    with pytest.raises((TypeError, ValueError), match="not "):
        make()


def with_ten_minute_iterations(trainer):
    trainer.extend(lambda trainer: pass_time(trainer, 600))
    return trainer


def test_the_time_budget_leaves_room_for_an_iteration_and_the_margin(tmp_path, capsys):
    budget = triggers.TimeBudgetTrigger((100, "iteration"), hours=1, margin_minutes=15)
    trainer = run(with_ten_minute_iterations(simple(tmp_path, budget)))
    assert (trainer.updater.iteration, budget.out_of_time) == (4, True)
    assert files(tmp_path) == ["snapshot_iter_4"]
    assert "time budget is used up" in capsys.readouterr().out


def test_the_default_budget_is_the_platforms_from_the_start_of_the_session(tmp_path, monkeypatch):
    local = triggers.TimeBudgetTrigger((100, "iteration"))
    assert run(with_ten_minute_iterations(simple(tmp_path, local))).updater.iteration == 100
    assert (local.out_of_time, local.get_training_length(), files(tmp_path)) == (
        False,
        (100, "iteration"),
        [],
    )
    monkeypatch.setattr(time_budget, "detect_platform", lambda: Platform("kaggle", True, 9.0))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for kernel_age in (8 * 3600, 5):  # The second kernel has just been restarted.
        monkeypatch.setattr(time_budget, "process_age", mock.Mock(return_value=kernel_age))
        trainer = with_ten_minute_iterations(simple(tmp_path, triggers.TimeBudgetTrigger()))
        assert run(trainer).updater.iteration == 4


def test_a_new_process_is_seconds_old_and_younger_than_its_parent():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        age = time_budget.process_age(child.pid)
        child.communicate(b"\n")
    # The system gives its boot time in whole seconds.
    assert -2 < age < 10
    assert age < time_budget.process_age(os.getpid())


@pytest.mark.parametrize("period", [0.1, 0.2, 0.3, 0.7, 1.1])
def test_fractions_of_an_epoch_fire_on_the_iteration_that_reaches_them(tmp_path, period):
    every, fired, scheduled = round(period * 10), [], []
    trainer = simple(tmp_path, (period * 9, "epoch"), rows=20, batch_size=2)
    trainer.extend(lambda t: fired.append(t.updater.iteration), trigger=(period, "epoch"))
    points = triggers.ManualScheduleTrigger([period * n for n in range(1, 10)], "epoch")
    trainer.extend(lambda t: scheduled.append(t.updater.iteration), trigger=points)
    trainer.run()
    assert fired == scheduled == list(range(every, 9 * every + 1, every))
    assert trainer.updater.iteration == 9 * every
