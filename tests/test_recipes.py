"""The CNN notebooks' definitions, as the benchmarks load them."""

import numpy as np
import pytest
import torch

from benchmarks.notebooks import definitions
from kit.pytorch import Accelerator


@pytest.mark.parametrize("shape", [(28, 28, 1), (16, 16, 3), (33, 22, 3)])
def test_the_networks_fit_any_images_even_blank_ones(shape):
    notebook, blank = definitions("cnn_pytorch_xla"), np.zeros((2, *shape), "uint8")
    for model in notebook.make_classic(shape, 7), notebook.make_fast(blank, 7):
        scores = model(torch.ones(2, *shape).permute(0, 3, 1, 2))
        assert scores.shape == (2, 7)
        assert scores.isfinite().all()


def test_the_fast_recipe_learns_and_leaves_its_first_layer_alone():
    acc, labels = Accelerator("cpu", "fp32"), np.arange(60) % 3
    images = np.random.default_rng(0).integers(128, size=(60, 16, 16, 3), dtype="uint8")
    images[np.arange(60), :, :, labels] += 100
    notebook = definitions("cnn_pytorch_xla", acc=acc)
    model = notebook.train_fast(images[:45], labels[:45], classes=3, epochs=40, processes=1)
    np.testing.assert_array_equal(acc.predict(model, images[45:]).argmax(1), labels[45:])
    np.testing.assert_array_equal(model[0].weight, notebook.patch_filters(images[:45]))
