"""The variables that a notebook or script runs under."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kit.notebook import catalog
from kit.notebook.metadata import section
from kit.runtime.gpu import find_gpus
from kit.runtime.tpu import find_tpu

if TYPE_CHECKING:
    from nbformat import NotebookNode

# The library that gives each part of the kit its XLA devices.
_XLA_LIBRARIES = {"kit.pytorch": "torch_xla", "kit.keras": "jax"}


def has_accelerator() -> bool:
    return find_tpu() is not None or bool(find_gpus())


def stand_in(notebook: NotebookNode) -> dict[str, str] | None:
    """The variables for the CPU stand-in that the metadata names; None if its library is missing."""
    wanted = section(notebook.metadata, "kit")
    if "device" not in wanted:
        return {}
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    libraries = [library for part, library in _XLA_LIBRARIES.items() if part in code]
    if wanted["device"] == "xla" and not all(map(find_spec, libraries)):
        return None
    variables = {"KIT_DEVICE": str(wanted["device"])}
    if "cores" in wanted:
        variables["CPU_NUM_DEVICES"] = str(wanted["cores"])
    return variables


def run_environment(
    notebook: NotebookNode | None = None,
    *,
    device: str | None = None,
    cores: int | None = None,
    full: bool = False,
    max_steps: int | None = None,
    inherited: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """Options come first, then inherited variables, then the notebook's stand-in."""
    variables = dict(inherited, KIT_PLAIN="1", PYTHONUNBUFFERED="1")
    device = device or variables.get("KIT_DEVICE") or ("xla" if cores else None)
    if device:
        variables["KIT_DEVICE"] = device
    elif notebook is not None and not has_accelerator():
        variables.pop("KIT_DEVICE", None)
        variables = (stand_in(notebook) or {}) | variables
    on_tpu = find_tpu() is not None and variables.get("PJRT_DEVICE") != "CPU"
    if cores:
        if device not in ("xla", "auto"):
            raise ValueError(f"--cores counts XLA cores, but the device is {device}. Use --device xla.")
        if on_tpu:
            raise ValueError("--cores imitates TPU cores on a CPU, and this machine has a TPU. Leave it out.")
        variables.update(KIT_DEVICE="xla", CPU_NUM_DEVICES=str(cores))
    if variables.get("KIT_DEVICE") == "xla" and not on_tpu:
        variables.setdefault("PJRT_DEVICE", "CPU")
    if full:
        variables["KIT_FULL"] = "1"
    if max_steps:
        variables["KIT_MAX_STEPS"] = str(max_steps)
    # The kernel may start in another folder.
    if variables.get("KIT_DATA"):
        variables["KIT_DATA"] = str(Path(variables["KIT_DATA"]).expanduser().absolute())
    if catalog.IN_CHECKOUT:
        folders = [variables.get("PYTHONPATH"), str(catalog.PACKAGE.parent)]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return variables
