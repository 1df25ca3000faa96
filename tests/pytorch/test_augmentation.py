import pytest
import torch

from kit.pytorch import crop_and_flip
from tests.isolated import cases
from tests.pytorch import augmentation_cases
from tests.pytorch.augmentation_cases import X, moves_in


@pytest.mark.parametrize("case", cases(augmentation_cases))
def test_on_the_cpu(case):
    case()


@pytest.mark.parametrize("padding", range(5))
def test_every_shift_occurs_and_nothing_is_mirrored_unasked(padding):
    torch.manual_seed(0)
    down, across, mirrored = zip(
        *moves_in(crop_and_flip(X, padding=padding, flip=False), padding), strict=True
    )
    assert set(down) == set(across) == set(range(2 * padding + 1))
    assert not any(mirrored)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_the_dtype_is_kept(dtype):
    assert crop_and_flip(X.to(dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("shape", "padding", "message"),
    [((8, 8, 8), 1, "N, C, H, W"), ((2, 8, 8, 3), 1, "channels last"), ((2, 3, 8, 8), 0.5, "whole number")],
)
def test_what_is_no_batch_of_images_is_refused(shape, padding, message):
    with pytest.raises(ValueError, match=message):
        crop_and_flip(torch.zeros(shape), padding=padding)


def test_masks_move_with_their_images_and_other_targets_stay():
    for masks in (X[:, 0].long(), X[:, :1], X):
        images, moved = crop_and_flip(X, masks, padding=1)
        assert len(set(moves_in(images))) > 9
        assert (moved.shape, moved.dtype) == (masks.shape, masks.dtype)
        assert torch.equal(moved.reshape(len(X), -1, 5, 6)[:, 0].float(), images[:, 0])
    for labels in (X[:, 0, 0, 0], X[:, 0, 0]):
        assert crop_and_flip(X, labels, padding=1)[1] is labels
    with pytest.raises(ValueError, match="The masks have the shape"):
        crop_and_flip(X, X.permute(0, 2, 3, 1), padding=1)
