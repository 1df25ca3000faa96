"""Choose the environment variables that a notebook or script runs with."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from kit.notebook import bundle, catalog
from kit.notebook.files import Document, code_cells
from kit.notebook.metadata import section
from kit.rehearsal import max_steps
from kit.runtime.choice import default_device
from kit.runtime.gpu import find_gpus
from kit.runtime.tpu import find_tpu

_XLA_LIBRARIES = {"torch": "torch_xla", "keras": "jax"}


@dataclass(frozen=True)
class RunOptions:
    device: str | None = None
    cores: int | None = None
    full: bool = False
    max_steps: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)


def frameworks(notebook: Document) -> list[str]:
    """Which of "torch" and "keras" the notebook uses through the kit."""
    code = "\n".join(cell["source"] for cell in code_cells(notebook))
    marks = {"torch": r"kit\.(pytorch|trainer|setup\(.torch)", "keras": r"kit\.(keras|setup\(.keras)"}
    return [framework for framework, mark in marks.items() if re.search(mark, code)]


def require_fields(notebook: Document, names: Iterable[str], path: Path) -> None:
    """Refuse a misspelt `--set` name, which would train with the default. The forms check the values."""
    forms = "\n".join(cell["source"] for cell in code_cells(notebook) if "settings_form(" in cell["source"])
    for name in names:
        if not (re.search(rf"[(,]\s*(#.*\s*)*{name}\s*=", forms) or "settings_form()" in forms):
            raise ValueError(f"--set {name}: no settings_form in {path.name} has a field of that name.")


def has_accelerator() -> bool:
    return find_tpu() is not None or bool(find_gpus())


def simulated_device(notebook: Document) -> dict[str, str] | None:
    """Return the variables for the simulated device that the metadata names, or None without its library."""
    wanted = section(notebook["metadata"], "kit")
    if "device" not in wanted:
        return {}
    libraries = [_XLA_LIBRARIES[framework] for framework in frameworks(notebook)]
    if wanted["device"] == "xla" and not all(map(find_spec, libraries)):
        return None
    variables = {"KIT_DEVICE": str(wanted["device"])}
    if "cores" in wanted:
        variables["CPU_NUM_DEVICES"] = str(wanted["cores"])
    return variables


def run_environment(
    notebook: Document, options: RunOptions, inherited: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Options win over inherited variables, and those win over the notebook's simulated device."""
    variables = dict(inherited, KIT_PLAIN="1", PYTHONUNBUFFERED="1")
    device = options.device or default_device(variables)
    variables.pop("KIT_DEVICE", None)
    on_tpu = find_tpu() is not None and variables.get("PJRT_DEVICE") != "CPU"
    if options.cores:
        if device not in ("", "auto", "xla"):
            raise ValueError(f"--cores counts XLA cores, but the device is {device}. Use --device xla.")
        if on_tpu:
            raise ValueError("--cores imitates TPU cores on a CPU, and this machine has a TPU. Leave it out.")
        device, variables["CPU_NUM_DEVICES"] = "xla", str(options.cores)
    if device:
        variables["KIT_DEVICE"] = device
    elif (wanted := simulated_device(notebook)) and not has_accelerator():
        variables = wanted | variables
    if default_device(variables) == "xla" and not on_tpu:
        variables.setdefault("PJRT_DEVICE", "CPU")
    if options.settings:
        variables["KIT_SETTINGS"] = json.dumps(dict(options.settings), ensure_ascii=False)
    if options.full:
        variables["KIT_FULL"] = "1"
    if options.max_steps:
        variables["KIT_MAX_STEPS"] = str(options.max_steps)
    # `!python` and `!kit` in a cell must mean this environment, whether or not it was activated.
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables.get('PATH', os.defpath)}"
    # The kernel may start in another folder.
    if variables.get("KIT_DATA"):
        variables["KIT_DATA"] = str(Path(variables["KIT_DATA"]).expanduser().absolute())
    if catalog.IN_CHECKOUT:
        folders = [variables.get("PYTHONPATH"), str(catalog.PACKAGE.parent)]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    _check_bundle(notebook, variables)
    return variables


def _check_bundle(notebook: Document, variables: Mapping[str, str]) -> None:
    """A bundle runs on the kit inside it, so refuse the options that this kit would not follow."""
    is_rehearsal, has_settings = max_steps(variables), variables.get("KIT_SETTINGS")
    if not (is_rehearsal or has_settings) or (files := bundle.bundled_files(notebook)) is None:
        return
    if has_settings and not any(b"KIT_SETTINGS" in content for content in files.values()):
        raise ValueError(f"The kit inside this bundle is too old for --set. {bundle.MAKE_AGAIN}")
    # One part of a rehearsal runs in this kit and one in the bundled kit, and they share no stable interface.
    if is_rehearsal and _rehearsal_code(files) != _rehearsal_code(bundle.package_files()):
        raise ValueError(
            "This bundle holds another version of the kit, so --max-steps and `kit port --check` cannot "
            f"rehearse it. {bundle.MAKE_AGAIN}"
        )


def _rehearsal_code(files: Mapping[str, bytes]) -> dict[str, list[bytes]]:
    return {name: code.splitlines() for name, code in files.items() if name.startswith("kit/rehearsal/")}
