import json
import re
from pathlib import Path


def outline(name):
    """A notebook's headings, and the data split and model sizes that its stored run printed."""
    path = Path(__file__).parents[2] / "notebooks" / f"{name}.ipynb"
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    prose = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    printed = "".join("".join(out.get("text", "")) for cell in cells for out in cell.get("outputs", ()))
    return re.findall(r"(?m)^## .*", prose), re.findall(r".*(?: parameters,| to train on,).*", printed)


def test_twins_share_headings_split_and_parameter_counts():
    headings, sizes = outline("autoencoder_pytorch_xla")
    assert len(sizes) == 3
    assert (headings, sizes) == outline("autoencoder_keras_tpu")
