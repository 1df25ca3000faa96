import numpy as np
import pytest

from kit.display import blend_slider, browse_mistakes, noise_slider
from kit.display.mistakes import Mistakes

# Each image is one grey level, its row number, so a picture tells which rows it shows.
IMAGES = np.arange(60, dtype=np.uint8)[:, None, None, None] * np.ones((5, 5, 1), np.uint8)
LABELS = np.arange(60) // 20


def levels(cell):
    return [round(float(image.mean()) * 255) for image in cell.images()]


def test_browser_filters_by_true_class_and_pages(cell):
    predictions = LABELS.copy()
    predictions[:18], predictions[45] = 1, 0
    browse_mistakes(IMAGES, LABELS, predictions, class_names=["cat", "dog", "<b>"])
    assert len(cell.of_type("image/png")) == 1
    (chooser,), (page,) = cell.widgets("Dropdown"), cell.widgets("IntSlider")
    assert [name for name, _ in chooser.options] == [
        "all (19 of 60 wrong)",
        "cat (18 of 20 wrong)",
        "<b> (1 of 20 wrong)",
    ]
    page.value = 2
    assert levels(cell) == [16, 17, 45]
    chooser.value = 2
    assert (levels(cell), page.max) == ([45], 1)
    assert "true: <b>\nsaid: cat" in cell.texts()


def test_overview_shows_every_class_that_has_a_mistake(cell, monkeypatch):
    monkeypatch.setenv("KIT_PLAIN", "1")
    browse_mistakes(IMAGES, LABELS, np.where(np.arange(60) == 59, 0, np.maximum(LABELS, 1)))
    assert levels(cell) == [*range(15), 59]
    assert "21 of 60 wrong (35.0%): some by class" in cell.texts()
    assert len(cell.outputs) == 1


@pytest.mark.parametrize("as_scores", [lambda p: p, np.log, lambda p: np.log(p) + 1000])
@pytest.mark.parametrize("labels", [[0, 0, 0], [[0], [0], [0]], [[1, 0]] * 3, [0.0] * 3])
def test_probabilities_and_logits_rank_mistakes_alike(as_scores, labels):
    mistakes = Mistakes(IMAGES[:3], labels, as_scores(np.array([[0.4, 0.6], [0.9, 0.1], [0.2, 0.8]])), None)
    assert mistakes.rows == [2, 0]
    assert "true: 0\nsaid: 1\n80% sure" in [t.get_text() for t in mistakes.page_figure(0, 1).axes[0].texts]


def test_no_mistakes(capsys):
    browse_mistakes(IMAGES, LABELS, LABELS[:, None])
    assert capsys.readouterr().out == "No mistakes among 60 images.\n"


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (LABELS[:5], "60 images, 60 labels and 5 predictions"),
        (np.full((60, 3), np.nan), "diverged"),
        (np.full((60, 1), 0.7), "threshold"),
        (["cat"] * 60, "both be numbers"),
    ],
)
def test_bad_predictions_are_named(predictions, message):
    with pytest.raises(ValueError, match=message):
        browse_mistakes(IMAGES, LABELS, predictions)


def test_blend_mixes_codes_and_calls_the_model_only_beforehand(cell):
    calls = []

    def decode(codes):
        calls.append(codes.dtype)
        return codes**2

    blend_slider(IMAGES[0], IMAGES[40], np.sqrt, decode)
    assert levels(cell) == [0, 10, 20, 40]
    (slider,), (picture,) = cell.widgets("SelectionSlider"), cell.widgets("Image")
    before = picture.value
    slider.value = 10
    assert levels(cell) == [0, 40, 40, 40]
    assert picture.value != before
    assert calls == [np.float32]
    assert len(cell.of_type("image/png")) == 1


def test_noise_has_the_stated_strength_and_keeps_the_layout(cell):
    images = np.full((1, 1, 64, 64), 0.5)
    noise_slider(images, lambda batch: 1 - batch[:, 0], max_noise=0.1)
    (slider,) = cell.widgets("SelectionSlider")
    for label in ("0.00", "0.10"):
        slider.label = label
        clean, noisy, restored = cell.images()
        assert (noisy - clean).std() == pytest.approx(float(label), abs=0.005)
        np.testing.assert_allclose(restored, 1 - noisy)


def test_bad_slider_input_is_named():
    with pytest.raises(ValueError, match="one shape"):
        blend_slider(IMAGES[0], IMAGES[0, :2], np.sqrt, np.square)
    with pytest.raises(ValueError, match="encode got 2 rows"):
        blend_slider(IMAGES[0], IMAGES[1], np.mean, np.square)
    with pytest.raises(ValueError, match="Normalise inside restore"):
        noise_slider(IMAGES - 5.0, np.square)
    with pytest.raises(ValueError, match="max_noise"):
        noise_slider(IMAGES, np.square, max_noise=0)
