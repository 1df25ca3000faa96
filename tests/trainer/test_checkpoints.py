"""What happens to a Trainer's run between two sessions."""

import functools
import math
import signal
import threading
from types import SimpleNamespace

import pytest
import torch

import kit
from kit.checkpoints import lifecycle
from kit.errors import KitError
from kit.trainer import iterators, training
from kit.trainer.training import extensions, triggers
from kit.trainer.training.extensions import snapshot_writers
from tests.trainer import programs
from tests.trainer.programs import (
    Classifier,
    cut_at,
    files,
    points,
    run,
    seed_all,
    signal_at,
    simple,
    weights,
)


def build(out, epochs=3, lr=0.1, batch_size=5, data=0, seed=0, length=12):
    seed_all(seed)
    model = Classifier(dropout=0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    updater = training.StandardUpdater(
        iterators.SerialIterator(points(20, data), batch_size), optimizer, model
    )
    trainer = training.Trainer(updater, (epochs, "epoch"), out)
    trainer.extend(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length), trigger=(1, "iteration"))
    if not isinstance(out, kit.Checkpoints):
        trainer.extend(extensions.snapshot(autoload=True, n_retains=1))
    return trainer


def rate(trainer):
    return trainer.updater.get_optimizer("main").param_groups[0]["lr"]


def test_checkpoints_as_the_folder_save_resume_and_keep_the_end(tmp_path):
    cut_at(build(kit.Checkpoints(tmp_path / "a", (5, "iteration"))), 7)
    resumed = run(build(kit.Checkpoints(tmp_path / "a", (5, "iteration")), seed=9))
    torch.testing.assert_close(weights(resumed), weights(run(build(tmp_path / "b"))), rtol=0, atol=0)
    assert files(tmp_path / "a") == ["snapshot_iter_10", "snapshot_iter_12"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.01}, "lr was 0.1 and is now 0.01"),
        ({"length": 24}, "T_max was 12 and is now 24"),
        ({"batch_size": 4}, "batch size was 5 and is now 4"),
    ],
)
def test_a_change_is_named_and_can_be_accepted(tmp_path, change, message):
    run(build(tmp_path, 1))
    with pytest.raises(KitError, match=f"{message}.*accept_changes=True.*start afresh"):
        run(build(tmp_path, 1, **change))
    with pytest.raises(KitError, match=message):
        run(build(kit.Checkpoints(tmp_path), 1, **change))
    accepted = run(build(kit.Checkpoints(tmp_path, accept_changes=True), 1, **change))
    expected = change.get("lr", 0.1) * (1 + math.cos(4 * math.pi / change.get("length", 12))) / 2
    assert rate(accepted) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_more_epochs_just_continue_also_with_the_same_objects(tmp_path):
    first = run(build(tmp_path, 1))
    again = training.Trainer(first.updater, (2, "epoch"), tmp_path, [extensions.snapshot(autoload=True)])
    again.extend(first.get_extension("CosineAnnealingLR").scheduler, trigger=(1, "iteration"))
    assert run(again).updater.iteration == 8


def test_another_folds_snapshot_is_refused(tmp_path):
    run(build(tmp_path))
    with pytest.raises(KitError, match=r"the data's tensors\[0\] has other contents"):
        run(build(tmp_path, data=1))


def test_nan_keeps_the_last_good_snapshot(tmp_path):
    trainer = build(tmp_path)
    weight = trainer.updater.get_all_models()["main"].net[0].weight
    trainer.extend(
        functools.partial(lambda values, _: values.fill_(math.nan), weight.detach()), trigger=(6, "iteration")
    )
    trainer.extend(extensions.snapshot(snapshot_on_error=True), trigger=(99, "epoch"))
    with pytest.raises(KitError, match=r"diverged: main/net.0.weight"):
        trainer.run()
    assert files(tmp_path) == ["snapshot_iter_4", "snapshot_iter_8"]
    with pytest.warns(UserWarning, match="snapshot_iter_8: main/net.0.weight holds NaN"):
        assert weights(run(build(tmp_path)))["net.0.weight"].isfinite().all()


def test_a_snapshot_waits_for_the_best_model_that_it_counts_as_saved(tmp_path):
    def slowly(state, path):
        threading.Event().wait(0.2)
        torch.save(state, path)

    trainer, seen = simple(tmp_path, (1, "epoch")), []
    model, writer = trainer.updater.get_all_models()["main"], snapshot_writers.ThreadWriter(slowly)
    trainer.extend(
        extensions.snapshot_object(model, "best", writer=writer),
        trigger=triggers.MinValueTrigger("main/loss"),
    )
    trainer.extend(extensions.snapshot(writer=lambda *_: seen.extend(files(tmp_path))))
    trainer.run()
    assert seen == ["best"]


def test_an_extend_cell_that_is_run_twice_is_an_error(tmp_path, monkeypatch):
    trainer, step = simple(tmp_path), torch.optim.lr_scheduler.StepLR
    optimizer = trainer.updater.get_optimizer("main")
    trainer.extend(step(optimizer, 1), trigger=(1, "epoch"))
    with pytest.raises(KitError, match="already steps a StepLR"):
        trainer.extend(step(optimizer, 1), trigger=(1, "epoch"))
    trainer.extend(step(optimizer, 2), trigger=(1, "epoch"))
    monkeypatch.setattr(training.trainer, "ipython_shell", lambda: SimpleNamespace(execution_count=7))
    with pytest.raises(KitError, match="If the cell was run again"):
        trainer.extend(step(optimizer, 3), trigger=(1, "epoch"))
    trainer.extend(step(optimizer, 3), trigger=(1, "epoch"), name="third")


def test_a_budget_counts_the_pause_after_an_interrupt(tmp_path, clock):
    budget = triggers.TimeBudgetTrigger((100, "iteration"), hours=1)
    trainer = simple(tmp_path, budget)
    signal_at(trainer, 3, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    clock(3600)
    assert (run(trainer).updater.iteration, budget.out_of_time) == (3, True)


def test_the_summary_counts_the_steps_that_ran(tmp_path, capsys):
    for epochs, expected in (
        (1, "done after 4 steps"),
        (3, "done at 12 steps, of which 8 since the resume"),
        (3, ""),
    ):
        trainer = build(tmp_path, epochs)
        trainer.extend(extensions.ProgressBar(), priority=-200)
        trainer.run()
        assert (
            "".join(line for line in capsys.readouterr().out.splitlines() if "done" in line)[
                : len(expected) or None
            ]
            == expected
        )


def test_kaggle_versions_carry_the_best_model_and_the_finished_run(kaggle):
    for version, epochs in enumerate((2, 5, 5)):
        kaggle()
        trainer = run(
            programs.rich("result", seed=version, epochs=epochs, every=1, snapshot={"n_retains": 1})
        )
    assert "notebooks/owner/slug" in str(trainer.get_extension("snapshot").loaded_from)
    assert files("result") == ["best", "log", "snapshot_iter_23"]
    programs.assert_same(programs.outcome(trainer), programs.outcome(run(programs.rich("whole"))))


def test_a_pattern_for_kaggles_older_layout_finds_an_attached_notebook(kaggle):
    kaggle()
    run(programs.rich("result", epochs=1, every=5))
    pattern = kaggle().parents[2] / "*/result"
    trainer = run(programs.rich("other", epochs=1, snapshot={"resume_from": pattern}))
    assert trainer.get_extension("snapshot").loaded_from.name == "snapshot_iter_5"


def test_a_rehearsal_takes_no_checkpoint_up(tmp_path, monkeypatch):
    run(build(kit.Checkpoints(tmp_path), 1))
    monkeypatch.setattr(lifecycle, "rehearsal", SimpleNamespace(is_active=lambda: True))
    assert run(build(kit.Checkpoints(tmp_path), 2, lr=0.5)).updater.iteration == 8
    assert files(tmp_path) == ["snapshot_iter_4"]
