"""Port small programs that begin with what most programs have."""

import functools
import json

from kit.port import port_file, port_source

MARK = "# the case\n"
GPU = (
    "import torch\nfrom torch import nn\nimport torch.utils.data as data\n"
    'device = torch.device("cuda")\nnet = nn.Linear(1, 1)\nloader = data.DataLoader(rows)\n'
)
XLA = (
    "import os\nimport torch\nimport torch_xla\nimport torch_xla.runtime as xr\n"
    "import torch_xla.core.xla_model as xm\nimport torch_xla.distributed.xla_multiprocessing as xmp\n"
    "import torch_xla.distributed.parallel_loader as pl\nxm.master_print()\n"
)
KERAS = "import os\nimport tensorflow as tf\nmodel = tf.keras.Sequential()\n"


@functools.cache
def port(start, case):
    result = port_source(f"{start}{MARK}{case}\n")
    again = port_source(result.text)
    assert (again.text, again.changes, again.findings) == (result.text, (), result.findings)
    return result


def rewritten(start, case):
    return port(start, case).text.partition(MARK)[2].removesuffix("\n")


def found(start, case):
    """The findings on the case's own lines, as "level:code"."""
    result = port(start, case)
    first = result.text.splitlines().index(MARK.strip()) + 1
    return {f"{finding.level}:{finding.code}" for finding in result.findings if finding.line > first}


def code(text, **fields):
    cell = {"cell_type": "code", "execution_count": 1, "metadata": {}, "outputs": []}
    return {**cell, "source": text.splitlines(keepends=True), **fields}


def notebook(*cells, minor=4, **metadata):
    cells = [code(cell) if isinstance(cell, str) else cell for cell in cells]
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": minor}


def port_notebook(folder, document):
    path = folder / "in.ipynb"
    path.write_text(json.dumps(document, indent=1))
    result = port_file(path, output=folder / "out.ipynb")
    return result, json.loads((folder / "out.ipynb").read_text())


def sources(document):
    return ["".join(cell["source"]) for cell in document["cells"]]
