import json

import nbformat
import pytest

from kit.notebook import files
from kit.notebook.files import notebook_text, read_notebook, write_notebook
from kit.notebook.metadata import preselect, preselected
from tests.notebook.helpers import notebook_of

NOTEBOOK = notebook_of("# Größe 数", "x = 1\nprint(x)")
TEXT = notebook_text(NOTEBOOK)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_ordinary_saving_reads_alike(tmp_path, encoding, newline):
    (tmp_path / "a.ipynb").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_notebook(tmp_path / "a.ipynb") == NOTEBOOK


def test_writing_keeps_what_was_read(tmp_path):
    write_notebook(NOTEBOOK, tmp_path / "a.ipynb")
    assert nbformat.read(tmp_path / "a.ipynb", 4) == NOTEBOOK
    assert notebook_text(read_notebook(tmp_path / "a.ipynb")) == TEXT


def test_format_3_is_upgraded(tmp_path):
    cell = {"cell_type": "code", "input": ["x = 1\n", "x"], "language": "python", "outputs": []}
    document = {"nbformat": 3, "nbformat_minor": 0, "metadata": {}, "worksheets": [{"cells": [cell]}]}
    (tmp_path / "a.ipynb").write_text(json.dumps(document))
    assert [cell.source for cell in read_notebook(tmp_path / "a.ipynb").cells] == ["x = 1\nx"]


def test_omitted_fields_are_filled_in(tmp_path):
    (tmp_path / "a.ipynb").write_text('{"metadata": null, "cells": [{"cell_type": "code", "source": ["1"]}]}')
    nbformat.validate(read_notebook(tmp_path / "a.ipynb"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (TEXT.encode()[:-40], "cut off"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{\n<<<<<<< HEAD\n"cells": []', "merge conflict"),
        ('{"cells": "é"}'.encode("latin-1"), "not UTF-8"),
        (b"[" * 100_000, "not complete JSON"),
        (b"[1, 2]", "not a notebook"),
        (b'{"cells": [3]}', "not a notebook"),
        (b'{"cells": [{"source": ""}]}', "not a notebook"),
        (b'{"cells": [], "nbformat": 9}', "not a notebook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.ipynb").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.ipynb.*{cause}"):
        read_notebook(tmp_path / "bad.ipynb")


def test_missing_files_folders_and_huge_files_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read_notebook(tmp_path / "a.ipynb")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        read_notebook(tmp_path)
    with (tmp_path / "a.ipynb").open("wb") as file:
        file.truncate(files.READ_LIMIT_BYTES + 1)
    with pytest.raises(ValueError, match="over 200 MB"):
        read_notebook(tmp_path / "a.ipynb")


def test_preselecting_a_tpu_replaces_a_gpu_and_its_pinned_image():
    metadata = {
        "accelerator": "GPU",
        "colab": {"gpuType": "A100", "name": "mine"},
        "kaggle": {"accelerator": "gpu", "dockerImageVersionId": 30635, "isInternetEnabled": True},
    }
    preselect(metadata, "tpu")
    assert metadata == {
        "accelerator": "TPU",
        "colab": {"gpuType": "V5E1", "name": "mine"},
        "kaggle": {"accelerator": "tpuV5e8", "isGpuEnabled": False, "isInternetEnabled": True},
    }


@pytest.mark.parametrize(("kind", "model", "wanted"), [("GPU", "A100", "A100"), ("TPU", "V28", "V5E1")])
def test_a_chosen_gpu_is_kept_and_a_retired_tpu_is_not(kind, model, wanted):
    metadata = {"accelerator": kind, "colab": {"gpuType": model}}
    preselect(metadata, preselected(metadata))
    assert metadata["colab"]["gpuType"] == wanted


@pytest.mark.parametrize("accelerator", ["tpu", "gpu", None])
def test_preselected_reads_what_preselect_wrote(accelerator):
    metadata = {"accelerator": "TPU", "colab": None, "kaggle": "?"}
    preselect(metadata, accelerator)
    assert preselected(metadata) == accelerator


def test_an_unknown_accelerator_is_refused():
    with pytest.raises(ValueError, match="tpu, gpu"):
        preselect({}, "cuda")
