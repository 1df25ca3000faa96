import numpy as np
import pytest

from kit.display import images as pictures
from kit.display import show_images
from kit.display.mistakes import Mistakes

IMAGES = np.zeros((3, 4, 6, 1), np.uint8)
TAGS, NAMES = np.float32([[1, 1], [0, 1], [0, 0]]), ("cat", "dog")
MASKS = np.zeros((3, 4, 6), np.uint8)
MASKS[:, :2], MASKS[:, 3] = 1, 255


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts if text.get_text()]


@pytest.fixture
def shown(monkeypatch):
    def show(*arguments, **options):
        figures = []
        monkeypatch.setattr(pictures, "show_figure", lambda draw, *_: figures.append(draw()))
        show_images(IMAGES, *arguments, **options)
        return figures[0]

    return show


def test_captions_name_every_label_or_number(shown):
    assert texts(shown(TAGS, class_names=NAMES)) == ["cat\ndog", "dog", "(none)"]
    assert texts(shown(TAGS, class_names=NAMES, target="regression"))[1] == "cat 0\ndog 1"
    assert texts(shown(np.float32([[31], [4], [5]]), class_names=["age"])) == ["age 31", "age 4", "age 5"]


def test_a_mask_is_painted_below_its_image(shown):
    image, mask = (np.asarray(each.get_array()) for each in shown(MASKS).axes[0].images[::3])
    assert not image.any()
    assert [len(set(pixel)) for pixel in mask[:, 0].tolist()] == [3, 3, 1, 1]


@pytest.mark.parametrize("convert", [lambda p: p, lambda p: np.log(p / (1 - p))])
def test_missed_and_extra_labels_are_named(convert):
    mistakes = Mistakes(IMAGES, TAGS, convert(np.array([[0.3, 0.9], [0.1, 0.6], [0.9, 0.2]])), NAMES)
    assert texts(mistakes.page_figure(None, 1)) == ["extra: cat", "missed: cat"]
    assert (mistakes.rows, mistakes.of_class(1)) == ([2, 0], [0])


def test_the_largest_errors_come_first():
    mistakes = Mistakes(IMAGES, [1.5, 2, 3], np.array([[1], [5], [3]]), None)
    assert texts(mistakes.overview_figure()) == [
        "The worst of 3 images: mean absolute error 1.17",
        "true: 2\nsaid: 5",
        "true: 1.5\nsaid: 1",
    ]


@pytest.mark.parametrize("foreground", [1, 255])
def test_black_and_white_masks_are_not_taken_for_ignored_pixels(foreground):
    truth = np.uint8(MASKS == 1) * 255
    guesses = np.uint8(MASKS == 1) * foreground
    guesses[1] = 0
    mistakes = Mistakes(IMAGES, truth, guesses, None)
    assert (mistakes.rows, texts(mistakes.overview_figure())[1]) == ([1], "50.0% wrong")


def test_masks_are_compared_without_their_ignored_pixels():
    guesses = np.int64(MASKS == 1)
    guesses[1, 0, :3] = guesses[2, 0] = 0
    scores = np.eye(2)[guesses]
    for predictions in (guesses, scores, scores.transpose(0, 3, 1, 2), guesses[:, None] * 6 - 3.0):
        mistakes = Mistakes(IMAGES, MASKS, predictions, None)
        assert mistakes.rows == [2, 1]
    assert texts(mistakes.overview_figure())[1:] == ["33.3% wrong", "16.7% wrong", "true", "said"]
