"""The notebooks on a user's images, with small settings, and again after a change in a form."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from kit.notebook import catalog
from kit.notebook.files import code_cells, read_notebook
from tests.notebook.helpers import ROOT, call

NAMES = ["blue <1>", "green", "赤"]
# Runs a notebook's cells, and then once more the training cell alone for each change of the settings.
PROGRAM = """\
import gc, json, sys

gc.set_threshold(100_000)  # For the reason given in tests/__init__.py.
cells, trains, changes, check = json.loads(sys.argv[1])
for code in [*cells, check]:
    exec(code)
for change in changes:
    print("AGAIN")
    vars(settings).update(change)
    exec(next(code for code in cells if trains in code))
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEG files of 19×22 pixels: in a folder for each colour, and without labels."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(60):
        pixels = random.integers(100, size=(19, 22, 3), dtype=np.uint8)
        pixels[..., 2 - number % 3] += 150
        for place in (folder / "labelled" / NAMES[number % 3], folder / "loose"):
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(place / f"{number}.jpg")
    return folder


def run(name, folder, trains, changes, check, **settings):
    cells = [cell.source for cell in code_cells(read_notebook(catalog.NOTEBOOKS / f"{name}.ipynb"))]
    variables = {
        "KIT_SETTINGS": json.dumps(settings, default=str),
        "KIT_DEVICE": "cpu",
        "KERAS_BACKEND": "jax",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling is most of these runs.
    }
    variables |= {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(folder), "KIT_FULL": ""}
    done = call("-c", PROGRAM, json.dumps([cells, trains, changes, check]), cwd=folder, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Warning" not in done.stderr
    return done.stdout.split("AGAIN")


@pytest.mark.parametrize("name", ["cnn_pytorch_xla", "cnn_keras_tpu"])
def test_a_cnn_learns_the_classes_and_starts_afresh_only_after_a_change(name, photos, tmp_path):
    check = f"assert (data.class_names, test_accuracy, fast_accuracy) == ({tuple(NAMES)}, 1, 1)"
    settings = {"epochs": 6, "batch_size": 17, "fast_epochs": 30, "augment": "crop and flip"}
    changes = [{}, {"epochs": 1, "learning_rate": 0.002}]
    first, same, other = run(
        name,
        tmp_path,
        "checkpoints=",
        changes,
        check,
        data=photos / "labelled",
        **settings,
    )
    assert "of 19×22×3, in 3 classes" in first
    assert ["already finished" in said for said in (first, same, other)] == [False, True, False]
    assert "Starting a new experiment" in other
    assert "done after 3 steps" in other


@pytest.mark.parametrize("name", ["autoencoder_pytorch_xla", "autoencoder_keras_tpu"])
def test_an_autoencoder_needs_no_labels_nor_a_whole_batch(name, photos, tmp_path):
    check = (
        "assert [images.shape for images in rebuilt.values()] == [x_test.shape] * 2\n"
        "assert 0 < errors['mean image'] < 0.2 and abs(again - rebuilt['convolutional'][:1]).max() < 1e-5"
    )
    (said,) = run(name, tmp_path, "", [], check, data=photos / "loose", epochs=1, batch_size=500, noise=0)
    assert "convolutional: 20,327 parameters, 1,254 values -> a code of 120" in said


@pytest.mark.parametrize(
    ("target", "architecture"), [("multilabel", "resnet10t"), ("regression", "test_vit")]
)
def test_a_fine_tuned_model_predicts_the_same_without_the_kit(target, architecture, photos, tmp_path):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model(architecture), tmp_path / "start", safe_serialization=True)
    folder = shutil.copytree(photos / "loose", tmp_path / "data")
    colours = np.arange(60) % 3
    numbers = [colours + np.arange(60) / 600, 9000.5 - 500 * colours]
    a, b = numbers if target == "regression" else np.array([colours == 0, colours < 2], int)
    rows = (f"{number}.jpg,{a[number]},{b[number]}\n" for number in range(60))
    (folder / "labels.csv").write_text("file,a,b\n" + "".join(rows))
    check = (
        "assert scores['from scratch'] > max(0.7, scores['baseline']), scores\n"
        "files = map(Image.open, Path('data').glob('*.jpg'))\n"
        "(image,) = [each for each in files if each.resize((32, 32), 2).tobytes() == x_test[0].tobytes()]\n"
        "answer = reloaded(transform(image)[None])[0]\n"
        "torch.testing.assert_close(answer, outputs['pretrained'][0], rtol=1e-4, atol=1e-3)\n"
        "assert names == ['a', 'b']"
    )
    settings = {"model": "start", "image_size": 32, "epochs": 8, "precision": "fp32", "target": target}
    run("finetune_images", tmp_path, "", [], check, data="data", label_column="a, b", **settings)


def test_two_processes_submit_class_names_and_keep_their_folds(photos, tmp_path):
    settings = {"processes": 2, "folds": 2, "epochs": 5, "batch_size": 7}
    check = "from pathlib import Path\n"
    check += "assert len(torch.load(next(Path('runs').glob('*/*/fold-1/checkpoint-*')))['values']) == 2"
    _, again = run(
        "kaggle_digits", tmp_path, "cross_validate(", [{}], check, data=photos / "labelled", **settings
    )
    assert again.count("already finished") == 2
    with (tmp_path / "submission.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["label"] for row in rows) == sorted(NAMES * 2)
    assert all(row["id"].startswith(row["label"]) for row in rows)
