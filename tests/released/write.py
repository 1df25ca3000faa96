"""Write stored/. It is the record of 4dcb11f, so only that release may run this:

python -m tests.released.write    # in its checkout, with this folder's .py files copied there
"""

import contextlib
import io
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import nbformat
import numpy as np

import kit
from kit.cli import main
from kit.pytorch import Accelerator, launch
from kit.runtime.report import Report
from tests.released import programs
from tests.runtime.recorded import machine

HERE = Path(__file__).parent
STORED = HERE / "stored"


def write_json(name, value):
    (STORED / name).write_text(json.dumps(value, indent=1) + "\n")


def write_training(scratch):
    reached = {"own_loop": programs.own_loop(STORED / "accelerator.pt", resume=False)}
    for source in programs.SOURCES:
        train = partial(programs.train, source=source, out=scratch / source)
        is_launched = source == "launch"
        reached[source] = (
            launch(train, 2, device="cpu", precision="fp32")
            if is_launched
            else train(Accelerator("cpu", "fp32"))
        )
        (STORED / source).mkdir()
        shutil.copy(scratch / source / f"snapshot_iter_{programs.SNAPSHOT_AT}", STORED / source)
    write_json("reached.json", reached)


def write_reports(scratch):
    for name in ("broken-jax-replaced-libtpu", "broken-p100"):
        write_json(f"doctor-{name}.json", json.loads(Report(machine(name)).to_json()))
    cells = ["import torch\nx = torch.ones(2).cuda()\nprint(torch.cuda.get_device_properties(0).major)"]
    for name, code in (("gpu", cells), ("mine", ["print('kit', kit.__version__, 'from', kit.__file__)"])):
        folder = STORED if name == "gpu" else scratch
        nbformat.write(
            nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, code)]), folder / f"{name}.ipynb"
        )
    with contextlib.chdir(STORED), contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["port", "gpu.ipynb", "--json"])
    write_json("port.json", json.loads(printed.getvalue()))
    main(["bundle", str(scratch / "mine.ipynb"), "-o", str(STORED / "bundle.ipynb")])


if __name__ == "__main__":
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        write_training(Path(folder))
        write_reports(Path(folder))
    kit.data.cross_validate(
        lambda fold: (fold.validation / 2, np.full(3, float(fold.number))),
        np.arange(12) % 3,
        2,
        folder=STORED / "folds",
    )
