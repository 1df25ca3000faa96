import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.pytorch import Accelerator
from kit.trainer.training import extensions, triggers
from tests.trainer.programs import (
    SOURCES,
    WORKER_SOURCES,
    assert_same,
    cut_at,
    files,
    outcome,
    pass_time,
    rich,
    run,
    signal_at,
    simple,
)

VERSION_1 = Path(__file__).parent / "snapshots" / "version_1"


@functools.cache
def uncut(source="serial", **options):
    with tempfile.TemporaryDirectory() as out:
        return outcome(run(rich(out, source, **{"every": 1000, **options})))


def test_the_seed_matters():
    with pytest.raises(AssertionError):
        assert_same(uncut(), uncut(seed=1))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.sampled_from(list(SOURCES)), st.integers(1, 4), st.integers(5, 23), st.sampled_from([1000, 150, -100])
)
def test_a_run_cut_at_any_iteration_ends_as_an_uncut_one(source, every, iteration, priority):
    with tempfile.TemporaryDirectory() as out:
        cut_at(rich(out, source, every=every), iteration, priority)
        assert_same(outcome(run(rich(out, source, seed=99, every=every))), uncut(source))


@pytest.mark.parametrize("source", WORKER_SOURCES)
def test_workers_with_random_augmentation(tmp_path, source):
    cut_at(rich(tmp_path, source, epochs=3), 8)
    assert_same(outcome(run(rich(tmp_path, source, epochs=3, seed=99))), uncut(source, epochs=3))


@pytest.mark.parametrize("source", ["serial", "loader"])
def test_loading_by_hand_even_twice_from_one_state(tmp_path, source):
    cut_at(rich(tmp_path, source), 13)
    state = torch.load(tmp_path / "snapshot_iter_12")
    for _ in range(2):
        trainer = rich(tmp_path, source, seed=99, snapshot={"autoload": False})
        noisy = extensions.observe_value("", len)
        noisy.initialize, noisy.trigger = lambda _: torch.rand(1), lambda _: False
        trainer.extend(noisy)
        trainer.load_state_dict(state)
        assert trainer.elapsed_time == state["elapsed_time"] > 0
        assert_same(outcome(run(trainer)), uncut(source))


def test_accumulation_clipping_and_the_loss_scaler(tmp_path):
    def build(out, seed=0):
        return rich(out, seed=seed, device=Accelerator("cpu", "fp16"), accumulate=2, clip_norm=1.0)

    whole = run(build(tmp_path / "whole"))
    cut_at(build(tmp_path / "cut"), 8)
    resumed = run(build(tmp_path / "cut", 99))
    assert_same(outcome(resumed), outcome(whole))
    scalers = [trainer.state_dict()["accelerator"]["scaler"] for trainer in (whole, resumed)]
    assert scalers[0] == scalers[1] is not None


def test_extensions_after_the_snapshot_get_their_turn(tmp_path):
    trainer = rich(tmp_path, every=5)
    trainer._manager.entries["snapshot_object"].priority = -200
    cut_at(trainer, 5, priority=-150)
    assert "best" not in files(tmp_path)
    assert_same(outcome(run(rich(tmp_path, epochs=1))), uncut(epochs=1))


@pytest.mark.parametrize("cut", [4, 6, 8])
def test_early_stopping_stops_where_it_would_have(tmp_path, cut):
    def build():
        trainer = simple(tmp_path, triggers.EarlyStoppingTrigger(monitor="rising", patience=2, mode="min"))
        trainer.extend(extensions.observe_value("rising", lambda trainer: trainer.updater.iteration))
        trainer.extend(extensions.snapshot(autoload=True), trigger=(2, "iteration"))
        return trainer

    cut_at(build(), cut + 1)
    assert run(build()).updater.iteration == 12


def test_a_finished_run_stays_finished_and_can_be_lengthened(tmp_path):
    run(rich(tmp_path, epochs=2, every=1))
    assert run(rich(tmp_path, epochs=2, seed=99)).updater.iteration == 10
    assert_same(outcome(run(rich(tmp_path, seed=99))), uncut())


@pytest.mark.parametrize("source", ["serial", "loader"])
def test_an_interrupt_saves_and_both_the_same_trainer_and_a_new_one_go_on(tmp_path, source):
    trainer = rich(tmp_path / "a", source, every=1000, snapshot={"autoload": False})
    signal_at(trainer, 7)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert "snapshot_iter_7" in files(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert_same(outcome(run(trainer)), uncut(source))
    assert_same(outcome(run(rich(tmp_path / "b", source, seed=99))), uncut(source))


def test_sessions_with_a_time_budget_hand_on_through_read_only_folders(tmp_path):
    def session(number):
        options = (
            {"resume_from": tmp_path / "input [1]" if number == 1 else tmp_path / "in*"} if number else {}
        )
        trainer = rich(tmp_path / "working", seed=number, every=1000, snapshot={**options, "n_retains": 1})
        trainer.stop_trigger = triggers.TimeBudgetTrigger(trainer.stop_trigger, hours=1)
        trainer.extend(lambda trainer: pass_time(trainer, 300))
        return run(trainer)

    for number, name in enumerate(["input [1]", "input 2"]):
        assert session(number).stop_trigger.out_of_time
        (tmp_path / "working").rename(tmp_path / name).chmod(0o555)
    before = [files(tmp_path / name) for name in ("input [1]", "input 2")]
    assert [names[-1] for names in before] == ["snapshot_iter_11", "snapshot_iter_22"]
    last = session(2)
    assert not last.stop_trigger.out_of_time
    assert [files(tmp_path / name) for name in ("input [1]", "input 2")] == before
    assert_same(outcome(last), uncut())


def test_an_extension_that_is_new_to_a_resumed_run_keeps_to_its_interval(tmp_path):
    trainer, calls = simple(tmp_path, (12, "iteration")), []
    trainer.load_state_dict(run(simple(tmp_path, (6, "iteration"))).state_dict())
    trainer.extend(lambda trainer: calls.append(trainer.updater.iteration), trigger=(5, "iteration"))
    trainer.run()
    assert calls == [10]


def test_extensions_may_be_added_after_loading(tmp_path):
    first = simple(tmp_path, (6, "iteration"))
    first.extend(extensions.LogReport())
    second = simple(tmp_path, (2, "epoch"))
    second.load_state_dict(run(first).state_dict())
    second.extend(extensions.LogReport())
    assert [row["iteration"] for row in run(second).get_extension("LogReport").log] == [4, 8]


@pytest.mark.parametrize("source", ["serial", "loader"])
def test_a_snapshot_of_format_version_1_still_resumes(tmp_path, source):
    """The files are `rich(out, source)` at iteration 12. They must never be made again."""
    assert torch.load(VERSION_1 / source / "snapshot_iter_12")["version"] == 1
    trainer = run(rich(tmp_path, source, seed=99, snapshot={"resume_from": VERSION_1 / source}))
    log, expected = trainer.get_extension("LogReport").log, uncut(source)["log"]
    assert len(log) == len(expected) == 5
    # Close and not equal, because another processor rounds differently.
    for row, expected_row in zip(log, expected, strict=True):
        assert row["lr"] == pytest.approx(expected_row["lr"])
        assert row["main/loss"] == pytest.approx(expected_row["main/loss"], rel=1e-3)
