"""Drive and Kaggle, as replicas of their folders."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import kit
from kit._atomic import write_text
from kit.checkpoints import files as checkpoint_files
from kit.checkpoints import places
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.runtime import platforms
from tests.pytorch.resuming.loop import train
from tests.trainer.programs import Classifier, files, points, simple


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("KIT_DEVICE", "cpu")


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.setattr(platforms, "DRIVE", tmp_path / "content/drive/MyDrive")
    return platforms.DRIVE


def test_nothing_is_written_under_a_drive_that_is_not_mounted(drive, monkeypatch):
    for write in (
        lambda: kit.Checkpoints(drive / "run"),
        lambda: kit.Checkpoints(drive.parent.with_name("gdrive") / "My Drive/run"),
        lambda: simple(drive / "run").run(),
        lambda: Accelerator().save({}, drive / "model.pth"),
        lambda: kit.data.cross_validate(print, [0, 1], 2, folder=drive),
    ):
        with pytest.raises(KitError, match=r"not mounted.*drive\.mount"):
            write()
    assert not drive.parent.parent.exists()
    drive.mkdir(parents=True)
    monkeypatch.setattr(platforms, "has_colab_marks", lambda: True)
    with pytest.raises(KitError, match=r"A local folder .* is in the way"):
        write_text(drive / "note", "")


def test_drive_is_flushed_at_the_end_unless_files_on_it_are_open(drive, monkeypatch, capsys):
    drive.mkdir(parents=True)
    calls = []
    colab = SimpleNamespace(
        flush_and_unmount=lambda: calls.append(files(drive / "a")[-1]), mount=calls.append
    )
    monkeypatch.setitem(sys.modules, "google.colab.drive", colab)
    train(drive / "a")
    assert calls == ["checkpoint-15.pt", str(drive.parent)]
    with (drive / "data").open("w"):
        train(drive / "b")
    assert len(calls) == 2
    assert "may still be uploading" in capsys.readouterr().out


@pytest.fixture
def colab(drive, tmp_path, monkeypatch):
    """Colab's `drive` module, whose `mount` is left for the test to supply."""
    monkeypatch.setattr(platforms, "has_colab_marks", lambda: True)
    monkeypatch.setattr(Path, "is_mount", lambda path: drive.is_dir())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setitem(
        sys.modules, "google.colab.drive", module := SimpleNamespace(flush_and_unmount=lambda: None)
    )
    monkeypatch.chdir(tmp_path)
    places._ask_for_drive.cache_clear()
    return module


def train_named(epochs):
    run = Accelerator().resume(kit.Checkpoints.named("a"), model=Classifier())
    return list(run.epochs(epochs))


@pytest.mark.filterwarnings("error")
def test_a_named_run_on_colab_mounts_drive_and_saves_there(colab, drive):
    colab.mount = lambda path: Path(path, "MyDrive").mkdir(parents=True, exist_ok=True)
    assert train_named(1) == [0]
    assert files(drive / "runs/a/run-1") == ["checkpoint-0.pt"]
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("error")
def test_without_drive_a_named_run_says_so_once_and_moves_there_later(colab, drive, capsys):
    colab.mount = mock.Mock(side_effect=ValueError("mount failed"))
    assert (train_named(1), train_named(2)) == ([0], [1])
    assert (colab.mount.call_count, capsys.readouterr().out.count("Drive is not mounted")) == (1, 1)
    drive.mkdir(parents=True)
    colab.mount = lambda path: None
    assert train_named(3) == [2]
    assert files(drive / "runs/a/run-1") == ["checkpoint-0.pt"]


@pytest.mark.parametrize("name", ["", "a/b", "..", "a\\b", " ", None, "a" * 300])
def test_a_name_must_be_that_of_one_folder(name):
    with pytest.raises(ValueError, match="one folder"):
        kit.Checkpoints.named(name)


def test_a_file_that_the_run_wrote_is_carried_but_never_code(kaggle):
    def write(run):
        for name in ("notes.txt", "helper.py"):
            Path(name).write_text("")

    kaggle()
    train(".", hook=write, epochs=1)
    kaggle()
    train(".", epochs=1)
    assert set(files(".")) - {"kit-status.json"} == {"best.json", "best.pt", "checkpoint-5.pt", "notes.txt"}


def test_a_removed_checkpoint_reaches_the_trash_empty(tmp_path):
    (tmp_path / "old").write_text("weights")
    with (tmp_path / "old").open() as still_there:
        checkpoint_files.discard(tmp_path / "old")
        assert (still_there.read(), files(tmp_path)) == ("", [])


def test_a_folder_that_ends_with_the_session_gets_a_warning(tmp_path, kaggle, monkeypatch):
    kaggle()
    with pytest.warns(UserWarning, match="Choose a folder under .*working"):
        train(tmp_path / "elsewhere", epochs=1)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    with pytest.warns(UserWarning, match="Persistence"):
        train("run", epochs=1)
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE")
    monkeypatch.setattr(platforms, "has_colab_marks", lambda: True)
    with pytest.warns(UserWarning, match="Mount Drive"):
        train("run", epochs=1)


def test_data_in_an_attached_output_is_found(kaggle):
    attached = kaggle()
    (attached / "mnist").mkdir(parents=True)
    assert kit.data.find_attached("slug") == attached
    assert attached / "mnist" in kit.data.search.candidates("mnist")


def test_folds_go_on_over_kaggle_versions(kaggle, clock):
    x, y = points(30).tensors

    def train_fold(fold):
        acc = Accelerator(precision="fp32", seed=fold.number)
        model = Classifier(dropout=0.3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = acc.resume(fold.checkpoints, model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for batch in run.batches((x[fold.train], y[fold.train]), 5, shuffle=True):
                optimizer.zero_grad()
                acc.backward(model(*batch))
                acc.step(optimizer)
                steps.append(clock(300))
        return acc.predict(model.net, x[fold.validation]), acc.predict(model.net, x[:3])

    results, steps = [], []
    for _ in range(4):
        kaggle()
        results.append(kit.data.cross_validate(train_fold, y, 3, folder=kit.Checkpoints("folds", hours=1)))
    assert ([result.out_of_time for result in results], len(steps)) == ([True, True, False, False], 24)
    assert np.isnan(results[0].out_of_fold).any()
    assert files("folds/fold-1") == ["checkpoint-8.pt", "predictions.npz"]
    whole = kit.data.cross_validate(train_fold, y, 3, folder="whole")
    np.testing.assert_array_equal(results[-1].out_of_fold, whole.out_of_fold)
    np.testing.assert_array_equal(results[-1].test, whole.test)


def test_finished_folds_of_other_settings_are_refused(tmp_path):
    def run(width):
        checkpoints = kit.Checkpoints(tmp_path, settings={"width": width})
        return kit.data.cross_validate(
            lambda fold: fold.validation * 1.0, [0, 1, 0, 1], 2, folder=checkpoints
        )

    run(8)
    with pytest.raises(KitError, match="width was 8 and is now 16"):
        run(16)
