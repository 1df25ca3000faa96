"""What happens to a plain loop's run between two sessions."""

import math
import re
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import kit
from kit.errors import KitError
from kit.pytorch import Accelerator
from tests.pytorch.resuming.loop import DATA, assert_same, cut, cut_off, outcome, train
from tests.trainer.programs import Classifier, Cut, files, points
from tests.trainer.test_snapshots import files_limited_to

VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("KIT_DEVICE", "cpu")


def test_more_epochs_continue_and_a_finished_run_trains_nothing(tmp_path, capsys):
    train(tmp_path / "a", epochs=1)
    assert_same(train(tmp_path / "a", seed=9), train(tmp_path / "b"))
    assert "checkpoint-5.pt: after epoch 1, at iteration 5." in capsys.readouterr().out
    assert_same(train(tmp_path / "a", hook=cut(15), seed=9), train(tmp_path / "b"))
    assert "already finished, after epoch 3" in capsys.readouterr().out


def test_fp16_resumes_with_its_loss_scale(tmp_path):
    acc = Accelerator("cpu", "fp16")
    cut_off(tmp_path / "a", "arrays", 7, acc=acc)
    assert_same(train(tmp_path / "a", seed=9, acc=acc), train(tmp_path / "b", acc=acc))


def test_workers_load_no_skipped_row(tmp_path):
    class Logged:
        def __len__(self):
            return 23

        def __getitem__(self, index):
            with (tmp_path / "loaded").open("a") as file:
                file.write(f"{index}\n")
            return DATA[index]

    source = (DataLoader(Logged(), 5, shuffle=True, num_workers=1),)
    cut_off(tmp_path / "run", source, 4)
    (tmp_path / "loaded").unlink()
    train(tmp_path / "run", source, epochs=1)
    assert len((tmp_path / "loaded").read_text().split()) == 3


@pytest.mark.parametrize("at", [5, 7])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.01}, "optimizer's lr was 0.05 and is now 0.01"),
        ({"gamma": 0.5}, "scheduler's gamma was 0.8 and is now 0.5"),
        ({"source": (DATA.tensors, 4, True)}, "the batch size was 5 and is now 4"),
        ({"source": (points(24).tensors, 5, True)}, "the data.0. had 23 rows and now has 24"),
        ({"source": (points(23, 1).tensors, 5, True)}, "the data.0. has other contents"),
        ({"settings": {"fold": 2}}, "fold was 1 and is now 2"),
    ],
)
def test_a_change_is_named_with_both_ways_on(tmp_path, change, message, at, capsys):
    cut_off(tmp_path, "arrays", at, every=(1, "iteration"), settings={"fold": 1})
    before, change = files(tmp_path), {"settings": {"fold": 1}, **change}
    with pytest.raises(KitError, match=f"{message}.*accept_changes=True.*another folder"):
        train(tmp_path, **change)
    assert files(tmp_path) == before
    run = train(tmp_path, **change, accept_changes=True)
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(
        change.get("lr", 0.05) * change.get("gamma", 0.8) ** 2
    )
    assert re.search(message, capsys.readouterr().out)
    assert train(tmp_path, **change, epochs=4).epoch == 4


def test_another_fold_of_one_data_set_is_told_apart(tmp_path):
    cut_off(tmp_path, (DataLoader(Subset(DATA, range(20)), 5),), 3)
    with pytest.raises(KitError, match=r"indices was range\(0, 20\) and is now range\(3, 23\)"):
        train(tmp_path, (DataLoader(Subset(DATA, range(3, 23)), 5),))


def small(folder, model=None, scheduler=None, every=(1, "iteration"), **parts):
    acc = Accelerator("cpu", "fp32")
    model = model or Classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    parts |= {"scheduler": scheduler(optimizer)} if scheduler else {}
    run = acc.resume(kit.Checkpoints(folder, every), model=model, optimizer=optimizer, **parts)

    def step(batch):
        optimizer.zero_grad()
        acc.backward(model(*batch))
        acc.step(optimizer)

    return acc, model, optimizer, run, step


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda o, n: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, n), "total_steps was 20 and is now 40"),
        (
            lambda o, n: torch.optim.lr_scheduler.LambdaLR(o, lambda step: 1 - step / n),
            "n was 20 and is now 40",
        ),
    ],
)
def test_another_length_of_the_schedule_is_named(tmp_path, schedule, message):
    list(small(tmp_path, scheduler=lambda o: schedule(o, 20))[3].epochs(1))
    with pytest.raises(KitError, match=message):
        small(tmp_path, scheduler=lambda o: schedule(o, 40))


def test_another_model_is_refused_before_it_is_changed(tmp_path):
    list(small(tmp_path)[3].epochs(1))
    model = Classifier(width=9)
    with pytest.raises(KitError, match=r"Cannot resume from .*model's net.0.out_features was 8 and is now 9"):
        small(tmp_path, model)
    with pytest.raises(KitError, match="parts was model, optimizer and is now average, model, optimizer"):
        small(tmp_path, average=Classifier())
    with pytest.raises(KitError, match=r"Cannot resume from .*another model: its net.0.weight"):
        Accelerator().resume(
            kit.Checkpoints(tmp_path, accept_changes=True), model=model, optimizer=small(tmp_path)[2]
        )


@pytest.mark.parametrize(("at", "every"), [(3, (1, "iteration")), (7, (1, "iteration")), (5, (1, "epoch"))])
def test_accumulation_across_epochs_and_two_loops_in_each_resume_exactly(tmp_path, at, every):
    def session(folder, at=None):
        acc, model, optimizer, run, _ = small(folder, every=every)
        for _ in run.epochs(2):
            for data, count in ((points(6, 1), 1), (points(28), 3)):
                for batch in run.batches(data, 4, shuffle=True):
                    acc.backward(model(*batch))
                    if run.iteration == at:
                        raise Cut
                    if (run.batch + 1) % count == 0:
                        acc.step(optimizer)
                        optimizer.zero_grad()
        return model.state_dict(), run.iteration

    with pytest.raises(Cut):
        session(tmp_path / "a", at)
    torch.testing.assert_close(session(tmp_path / "a"), session(tmp_path / "b"), rtol=0, atol=0)


def test_data_that_changes_each_epoch_is_no_change_of_the_run(tmp_path):
    for epochs in (2, 4):
        *_, run, step = small(tmp_path)
        for epoch in run.epochs(epochs):
            for batch in run.batches(points(6 + epoch, epoch), 3):
                step(batch)
    assert run.epoch == 4


def test_an_early_stop_stays_stopped(tmp_path):
    for expected in ([0, 1], []):
        run = small(tmp_path)[3]
        assert [(epoch, epoch == 1 and run.stop())[0] for epoch in run.epochs(9)] == expected


def test_the_loop_cell_can_be_run_again_after_an_interrupt(tmp_path):
    def cell(run, step, hook):
        for _ in run.epochs(2):
            for batch in run.batches(DATA, 5, shuffle=True):
                hook(run)
                step(batch)

    _, expected, _, run, step = small(tmp_path / "whole")
    cell(run, step, id)
    _, model, _, run, step = small(tmp_path / "cut", every=(1, "hour"))
    with pytest.raises(KeyboardInterrupt):
        cell(run, step, cut(2, signal.SIGINT))
    cell(run, step, id)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_by_default_it_saves_by_the_clock_and_at_the_end(tmp_path, clock):
    train(tmp_path, hook=lambda run: clock(170), every=kit.Checkpoints("any").every, keep=9)
    assert [name for name in files(tmp_path) if "best" not in name] == [
        f"checkpoint-{n}.pt" for n in (12, 15, 4, 8)
    ]


def test_a_slow_disk_stretches_the_interval(tmp_path, clock, monkeypatch):
    save = torch.save
    monkeypatch.setattr(
        torch, "save", lambda state, file: (clock(10 * ("format" in state)), save(state, file))
    )
    train(tmp_path, hook=lambda run: clock(100), every=(1, "minute"), keep=9)
    assert [name for name in files(tmp_path) if "best" not in name] == [
        f"checkpoint-{n}.pt" for n in (1, 15, 8)
    ]


def test_nan_stops_the_run_and_keeps_the_good_checkpoints(tmp_path):
    _, model, _, run, step = small(tmp_path)
    with pytest.raises(KitError, match=r"diverged: model.net.0.weight .* iteration 4"):  # noqa: PT012
        for _ in run.epochs(1):
            for x, y in run.batches(DATA, 5):
                step((x * (math.nan if run.iteration == 3 else 1), y))
    assert files(tmp_path) == ["checkpoint-2.pt", "checkpoint-3.pt"]
    assert small(tmp_path, model)[1].net[0].weight.isfinite().all()


def test_a_file_cut_short_or_a_full_disk_leaves_the_checkpoint_before(tmp_path):
    cut_off(tmp_path / "a", "arrays", 9)
    newest = tmp_path / "a/checkpoint-8.pt"
    newest.write_bytes(newest.read_bytes()[:-300])
    with files_limited_to(lambda: 5000) as fill_disk:
        fill_disk()
        with (
            pytest.raises(OSError, match=r"no space for .*checkpoint-8"),
            pytest.warns(UserWarning, match="damaged.*checkpoint-8"),
        ):
            train(tmp_path / "a")
    with pytest.warns(UserWarning, match="damaged"):
        assert_same(train(tmp_path / "a", seed=9), train(tmp_path / "b"))


def test_a_run_on_another_machine_is_noticed(tmp_path):
    with pytest.raises(KitError, match=r"Another run has written .*checkpoint-99"):
        train(tmp_path, hook=lambda run: (tmp_path / "checkpoint-99.pt").touch())


def test_a_worse_model_never_replaces_the_best_of_an_earlier_session(tmp_path):
    *_, run, _ = small(tmp_path)
    list(run.epochs(1))
    assert run.save_best({"name": "good"}, 0.9)
    *_, run, _ = small(tmp_path)
    assert [run.save_best({"name": "worse"}, score) for score in (0.8, math.nan)] == [False, False]
    assert torch.load(run.best_path) == {"name": "good"}


def test_fused_adam_resumes_in_another_memory_layout(tmp_path):
    def session(folder, epochs, channels_last):
        acc = Accelerator("cpu", "fp32", channels_last=channels_last)
        model = nn.Conv2d(3, 4, 3)
        model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters(), 0.01, fused=True))
        run, images = acc.resume(kit.Checkpoints(folder), model=model, optimizer=optimizer), DATA.tensors[0]
        for _ in run.epochs(epochs):
            for x in run.batches(images.repeat(1, 12).view(23, 3, 4, 4), 8):
                optimizer.zero_grad()
                acc.backward(model(x).square().mean())
                acc.step(optimizer)
        return model.weight

    for first in (True, False):
        session(tmp_path / str(first), 1, first)
        torch.testing.assert_close(
            session(tmp_path / str(first), 2, not first), session(tmp_path / "b", 2, False)
        )


def test_a_scheduler_that_would_not_be_saved_is_an_error(tmp_path):
    *_, optimizer, run, step = small(tmp_path)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(KitError, match="scheduler was not given"):
        list(map(step, run.batches(DATA, 12)))


def test_a_rehearsal_neither_reads_nor_writes_checkpoints(tmp_path, monkeypatch):
    list(small(tmp_path)[3].epochs(1))
    acc, before = Accelerator("cpu"), files(tmp_path)
    monkeypatch.setenv("KIT_MAX_STEPS", "5")
    assert list(acc.resume(kit.Checkpoints(tmp_path), model=Classifier()).epochs(2)) == [0, 1]
    assert files(tmp_path) == before


def test_three_kaggle_versions_hand_the_run_on(tmp_path, kaggle, clock):
    runs = []
    for version in range(4):
        attached = kaggle()
        before = [(path, path.stat().st_mtime_ns) for path in attached.rglob("*")]
        runs.append(
            train("runs/a", "dataset", lambda run: clock(480), seed=version, hours=1, every=(1, "hour"))
        )
        assert [(path, path.stat().st_mtime_ns) for path in attached.rglob("*")] == before
    assert [(run.iteration, run.out_of_time) for run in runs] == [
        (7, True),
        (14, True),
        (15, False),
        (15, False),
    ]
    # The last version trained nothing, and still holds everything.
    assert files("runs/a") == ["best.json", "best.pt", "checkpoint-15.pt"]
    assert_same(runs[-1], train("whole", "dataset"))


def test_a_checkpoint_of_format_version_1_still_resumes(tmp_path):
    """The file is `cut_off(folder, "arrays", 7)`. It must never be made again."""
    resumed = train(tmp_path / "a", seed=9, resume_from=VERSION_1)
    assert resumed.resumed_from.parent == VERSION_1
    # Close and not equal, because another processor rounds differently.
    torch.testing.assert_close(outcome(resumed)[2:], outcome(train(tmp_path / "b"))[2:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: kit.Checkpoints(""), "Name a folder"),
        (lambda folder: kit.Checkpoints(folder, 10), "must be a pair"),
        (lambda folder: kit.Checkpoints(folder, (0.5, "epoch")), "whole number of epochs"),
        (lambda folder: kit.Checkpoints(folder, keep=0), "at least 1"),
        (lambda folder: kit.Checkpoints(folder, hours=-1), "above 0"),
        (lambda folder: kit.Checkpoints(folder, hours="2"), "a number above 0"),
        (lambda folder: Accelerator().resume(folder, model=Classifier()), "kit.Checkpoints"),
        (lambda folder: small(folder, history=[]), "run.values"),
        (lambda folder: small(folder)[3].batches(DataLoader(DATA), 4), "Pass it alone"),
    ],
)
def test_bad_arguments(tmp_path, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tmp_path)
