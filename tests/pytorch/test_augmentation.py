import pytest
import torch

from kit.pytorch import crop_and_flip
from kit.runtime.packages import installed_version
from tests.isolated import run_here, run_isolated
from tests.pytorch import augmentation_cases
from tests.pytorch.augmentation_cases import X, moves_in


def test_on_the_cpu():
    assert set(run_here(augmentation_cases).values()) == {None}


@pytest.mark.skipif(installed_version("torch_xla") is None, reason="needs torch_xla")
def test_on_eight_cores():
    for failure in run_isolated(augmentation_cases, KIT_DEVICE="xla", CPU_NUM_DEVICES="8").values():
        assert failure is None, failure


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
