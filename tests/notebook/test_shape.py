"""The notebooks are short, come to their model early, and twins have the same cells."""

import re

import pytest

from kit.notebook import catalog
from kit.notebook.files import read_notebook

TWINS = [(f"{task}_pytorch_xla", f"{task}_keras_tpu") for task in ("cnn", "autoencoder")]
WITH_A_MODEL = [*sum(TWINS, ()), "finetune_images", "finetune_text", "kaggle_digits", "trainer"]


def cells_of(name):
    """Leave out the folded cell that finds the kit, which the builder puts after the title."""
    title, _, *rest = read_notebook(catalog.NOTEBOOKS / f"{name}.ipynb").cells
    return [title, *rest]


@pytest.mark.parametrize("name", WITH_A_MODEL)
def test_a_notebook_is_short_and_comes_to_its_model_early(name):
    cells = cells_of(name)
    code = [(at, cell.source) for at, cell in enumerate(cells) if cell.cell_type == "code"]
    heading = next(at for at, cell in enumerate(cells) if re.search(r"(?m)^## Models?$", cell.source))
    assert len(code) <= 13
    assert len([line for at, source in code if at < heading for line in source.splitlines() if line]) <= 20


def outline(name):
    """Return each cell's headings, and the data split and model sizes that the stored run printed."""
    cells = cells_of(name)
    printed = "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", ()))
    headings = [(cell.cell_type, re.findall(r"(?m)^## .*", cell.source)) for cell in cells]
    return headings, re.findall(r".*(?: parameters| validation and ).*", printed)


@pytest.mark.parametrize(("pytorch", "keras"), TWINS)
def test_twins_share_cells_headings_split_and_parameter_counts(pytorch, keras):
    headings, sizes = outline(pytorch)
    assert len(sizes) == 3
    assert (headings, sizes) == outline(keras)
