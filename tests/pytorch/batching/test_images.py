"""Only a batch's input is scaled, on every route."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kit.pytorch import Accelerator
from kit.trainer import training

IMAGES = torch.full((4, 5, 5, 3), 51, dtype=torch.uint8)
MASKS = torch.ones(4, 1, 5, 5, dtype=torch.uint8)
SCALED = torch.full((4, 3, 5, 5), 0.2)


class Pair(nn.Module):
    def forward(self, first, second):
        return first, second


def first(acc, data, **options):
    return next(iter(acc.batches(data, 4, **options)))


def prepared(acc, data, scale_images=True):
    return acc.prepare(DataLoader(TensorDataset(*data), 4), scale_images=scale_images)


def updated(acc, data, **options):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return training.StandardUpdater(
        acc.batches(data, 4, **options), optimizer, model, device=acc
    ).next_batch()


ROUTES = {
    "arrays": first,
    "examples": lambda acc, data, **options: first(acc, list(zip(*data, strict=True)), **options),
    "loader": lambda acc, data, **options: next(iter(prepared(acc, data, **options))),
    "predict": lambda acc, data, **options: acc.predict(Pair(), data, **options),
    "predict, batches": lambda acc, data, **options: acc.predict(Pair(), acc.batches(data, 4, **options)),
    "Trainer": updated,
}


@pytest.fixture
def acc():
    return Accelerator("cpu", "fp32")


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_second_item_that_may_be_images_or_masks_is_left_to_the_user(acc, route):
    with pytest.raises(ValueError, match=r'item 1 .*`scale_images=\[0\]`.*`scale_images="all"`'):
        route(acc, (IMAGES, MASKS))
    torch.testing.assert_close(route(acc, (IMAGES, MASKS), scale_images=[0]), (SCALED, MASKS))
    torch.testing.assert_close(route(acc, (IMAGES, IMAGES), scale_images="all"), (SCALED, SCALED))
    torch.testing.assert_close(route(acc, (IMAGES, MASKS[:, 0])), (SCALED, MASKS[:, 0]))


def test_a_field_is_known_by_its_name_or_as_the_only_picture(acc):
    got = first(acc, {"id": torch.arange(4), "mask": MASKS, "image": IMAGES})
    torch.testing.assert_close(got, {"id": torch.arange(4), "mask": MASKS, "image": SCALED})
    with pytest.raises(ValueError, match=r"item 'labels' .*`scale_images=\['x'\]`"):
        first(acc, {"x": IMAGES, "labels": MASKS})
    with pytest.raises(ValueError, match=r"item 'seg' .*`scale_images=False`"):
        first(acc, {"x": SCALED, "seg": MASKS})
    with pytest.raises(ValueError, match=r"a list of the batch's items \[0, 1\], not \['image'\]"):
        first(acc, (IMAGES, MASKS), scale_images=["image"])


def test_a_target_that_the_model_never_gets_does_not_matter_to_predict(acc):
    torch.testing.assert_close(acc.predict(nn.Identity(), TensorDataset(IMAGES, MASKS)), SCALED)


def test_fit_takes_masks_as_they_are_loaded(acc):
    images = np.random.default_rng(0).integers(2, size=(8, 6, 6, 1), dtype=np.uint8) * 255
    data, model = (images, images[..., 0] // 255), nn.Conv2d(1, 2, 1)
    options = {"optimizer": torch.optim.SGD(model.parameters(), 5), "validation": data, "verbose": False}
    acc.fit(model, data, loss=F.cross_entropy, epochs=9, **options)
    assert np.array_equal(acc.predict(model, images).argmax(1), data[1])
