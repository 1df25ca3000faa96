"""Drive and Kaggle, as replicas of their folders."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kit
from kit._atomic import write_text
from kit.checkpoints import files as checkpoint_files
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.runtime import platforms
from tests.checkpoints.loop import train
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


def test_an_attached_output_of_another_model_is_passed_over(kaggle):
    kaggle()
    train("run", plain=True, epochs=1)
    kaggle()
    with pytest.warns(UserWarning, match="Skipping .*another model"):
        assert train("run", epochs=1).resumed_from is None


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
    assert "checkpoint-8.pt" in files("folds/fold-1")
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
