"""Filling in a notebook's forms from the command line, and the folder that each choice trains in."""

import argparse

import numpy as np
import pytest

from kit.cli import main
from kit.notebook import run_folder
from tests.notebook.helpers import save

FORM = "import kit\nchosen = kit.display.settings_form(data='mnist', epochs=3, size=['auto', 32])"


def test_fields_are_set_and_a_last_cell_decides_the_status(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.ipynb", FORM)
    (tmp_path / "check.py").write_text("assert chosen.epochs == 3, chosen.epochs")
    settings = ["--set", "data=花=1", "--set", "epochs=7", "--set", "size=32"]
    assert main(["run", "a.ipynb", *settings, "--then", "check.py"]) == 1
    said = capfd.readouterr()
    assert "Settings: data='花=1', epochs=7, size=32" in said.out
    assert "AssertionError: 7" in said.err
    assert main(["run", "a.ipynb", "--set", "epoch=7"]) == 2
    assert "--set epoch: no settings_form" in capfd.readouterr().err


def test_each_choice_has_its_own_folder_which_later_releases_find_again():
    images = np.arange(240, dtype=np.uint8).reshape(60, 2, 2)
    folder = run_folder("runs", batch=64, rate=1e-05, data=images)
    assert folder.as_posix() == "runs/batch-64_rate-1e-05_data-c0ca687f"
    others = [
        images[1:],
        images[::-1],
        255 - images,
        (images, images[:, 0, 0]),
        "../a",
        "a/b",
        "猫",
        "a" * 300,
    ]
    folders = {run_folder("runs", batch=64, rate=1e-05, data=data) for data in [images.copy(), *others]}
    assert folder in folders
    assert len(folders) == 1 + len(others)
    assert all(len(each.parts) == 2 and len(each.name) == len(folder.name) for each in folders)
    with pytest.raises(ValueError, match="Name a folder"):
        run_folder("", batch=64)


def test_a_folder_that_python_3_11_named_is_found_by_any_python(tmp_path):
    (old := tmp_path / "data-3831c87b").mkdir()
    assert run_folder(tmp_path, data=np.arange(240, dtype=np.uint8).reshape(60, 2, 2)) == old


def test_a_config_object_names_its_folder_and_the_first_one_keeps_a_released_name(tmp_path):
    def folder(lr):
        return run_folder(tmp_path, cfg=argparse.Namespace(lr=lr)).name

    assert folder(0.1) == folder(0.1) != folder(0.5)
    (tmp_path / "cfg-Namespace").mkdir()
    assert [folder(lr) == "cfg-Namespace" for lr in (0.1, 0.5, 0.1)] == [True, False, True]
