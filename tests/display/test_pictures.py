from types import SimpleNamespace

import numpy as np
import pytest

from kit.display import plot_curves, show_images
from kit.display.arrays import first_images

COLOUR = np.random.default_rng(0).integers(0, 256, (3, 6, 5, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "images",
    [
        COLOUR,
        COLOUR / 255,
        COLOUR.transpose(0, 3, 1, 2),
        list(COLOUR),
        COLOUR.astype(int),
        COLOUR.astype(">f4") / 255,
    ],
)
def test_every_layout_and_type_gives_the_same_pixels(images):
    np.testing.assert_allclose(first_images(images, 10), COLOUR / 255, atol=1e-6)


def test_grey_single_dark_and_normalised_images():
    assert first_images(COLOUR[..., 0], 2).shape == (2, 6, 5, 1)
    assert first_images(COLOUR[0], 2).shape == (1, 6, 5, 3)
    assert first_images(np.ones((1, 5, 5), np.uint8), 1).max() == pytest.approx(1 / 255)
    assert first_images(np.array([[[-1, 0, 1, np.nan, np.inf]]]), 1).ravel().tolist() == [0, 0.5, 1, 0, 1]


def test_torch_tensors_in_bf16_with_gradients():
    torch = pytest.importorskip("torch")
    images = torch.full((2, 1, 5, 5), 0.5, dtype=torch.bfloat16, requires_grad=True)
    for batch in (images, list(images)):
        np.testing.assert_array_equal(first_images(batch, 5), np.full((2, 5, 5, 1), 0.5))


def test_named_rows_with_class_names(cell):
    show_images({"$\\a{$": COLOUR, "dark": COLOUR // 2}, [2, 0, 1], class_names=["x", "y", "z"], limit=2)
    assert cell.texts()[:4] == ["$\\a{$", "z", "x", "dark"]
    np.testing.assert_allclose(cell.images(), np.concatenate([COLOUR[:2], COLOUR[:2] // 2]) / 255, atol=1e-6)


def test_a_terminal_names_the_picture_and_saves_it_on_request(tmp_path, capsys):
    show_images(COLOUR, title="three")
    show_images(COLOUR, path=tmp_path / "new" / "three.svg")
    assert capsys.readouterr().out.startswith("[picture] three: shown only in a notebook\n")
    assert "<svg" in (tmp_path / "new" / "three.svg").read_text()


def test_an_unknown_format_keeps_the_old_file(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not supported"):
        show_images(COLOUR, path=tmp_path / "notes.txt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros((50, 784)), {}, r"not \(50, 784\). Reshape"),
        (COLOUR[:0], {}, "N at least 1"),
        ({}, {}, "no images"),
        ("cat.png", {}, "not str"),
        (["cat.png"], {}, "of numbers"),
        (COLOUR, {"labels": [1]}, "1 labels for 3 images"),
        (COLOUR, {"labels": [0, 0, -1], "class_names": ["a"]}, "Label -1 has no name"),
        (COLOUR, {"limit": 10_000}, "1 to 400 images"),
    ],
)
def test_bad_images_are_named(images, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        show_images(images, **options)


@pytest.mark.parametrize(
    "history",
    [
        {"loss": [4, 2], "val_loss": [5, 3], "accuracy": [0.5]},
        SimpleNamespace(history={"loss": np.array([4, 2]), "val_loss": [5, 3], "accuracy": [0.5]}),
        [
            {"epoch": 1, "iteration": 9, "main/loss": 4, "validation/main/loss": 5, "main/accuracy": 0.5},
            {"epoch": 2, "elapsed_time": 3.0, "main/loss": 2, "validation/main/loss": 3, "note": "best"},
        ],
    ],
)
def test_histories_plot_alike_with_a_panel_for_each_metric(cell, history):
    plot_curves(history)
    assert cell.curves() == [[[[1, 4], [2, 2]], [[1, 5], [2, 3]]], [[[1, 0.5]]]]


def test_chosen_keys_and_axis(cell):
    plot_curves([{"lr": 0.1, "loss": 2, "other": 1}], "loss", x="lr")
    assert cell.curves() == [[[[0.1, 2]]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([],), "no numbers"), (([1, 2],), "list of dicts"), (({"loss": [1]}, "los"), "no 'los'. It has: loss")],
)
def test_bad_histories_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot_curves(*arguments)
