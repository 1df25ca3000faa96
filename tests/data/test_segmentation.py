"""The manual's segmentation example learns on eight devices, in both frameworks."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.isolated import run_python

PAGE = Path(__file__).parents[2] / "docs/segmentation.md"
DRAW, PYTORCH, KERAS = re.findall(r"```py(?:thon)?\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
RUNS = {
    "torch_xla": (
        PYTORCH + "assert acc.device.type == 'xla'; import torch_xla.runtime as xr\n"
        "assert xr.global_runtime_device_count() == 8",
        {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "8"},
    ),
    "jax": (
        KERAS + "assert len(scores) == 15 and len(model.weights[0].value.devices()) == 8",
        {"JAX_NUM_CPU_DEVICES": "8"},
    ),
}


@pytest.mark.parametrize("library", RUNS)
def test_the_example_learns_on_eight_devices(library, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    code, variables = RUNS[library]
    done = run_python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{DRAW}{code}", **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"Test IoU: (\S+)", done.stdout)[1]) > 0.8
    assert (tmp_path / "worst.png").is_file()
