"""Check the accelerator and which process uses it, the memory, the disk, and whether files are kept."""

from __future__ import annotations

from collections.abc import Iterator

from kit.runtime.findings import Diagnosis, pip_fix, shell_fix
from kit.runtime.machine import Machine
from kit.runtime.packages import release

_MENUS = {
    "colab": "Runtime → Change runtime type → T4 GPU or v5e-1 TPU",
    "kaggle": "Settings → Accelerator → GPU T4 x2 or TPU v5e-8",
}
_GIB_PER_WORKER = 2  # This is what an interpreter needs with torch and torch_xla loaded, before any model.


def check(machine: Machine) -> Iterator[Diagnosis]:
    yield from _accelerator(machine)
    yield from _holders(machine)
    yield from _space(machine)
    yield from _python(machine)
    yield from _widgets(machine)
    if machine.platform.kept_folder is None:
        yield Diagnosis(
            "note",
            "nothing-kept",
            "Colab deletes /content when the session ends. Only files on Drive are kept.",
            'from google.colab import drive; drive.mount("/content/drive")',
        )


def _accelerator(machine: Machine) -> Iterator[Diagnosis]:
    if machine.tpu or machine.gpus or machine.env.get("COLAB_TPU_ADDR") or machine.apple_silicon:
        return
    if machine.gpu_query.status == "timeout":  # There may be a GPU whose driver is slow to answer.
        return
    platform = machine.platform
    cause = "No GPU or TPU is attached, so everything runs on the CPU."
    if platform.name == "local":
        yield Diagnosis(
            "note",
            "no-accelerator",
            f"{cause} You can still test TPU code here, because XLA, the TPU's compiler, also runs on a CPU.",
            shell_fix(machine, "kit run NOTEBOOK.ipynb --device xla --cores 8 --max-steps 5"),
        )
        return
    # A pinned CPU or GPU image overrides the TPU. See https://github.com/Kaggle/kaggle-cli/issues/1197
    if platform.name == "kaggle":
        cause += (
            " If you pushed this notebook with a TPU enabled, remove docker_image from kernel-metadata.json."
        )
    yield Diagnosis("warning", "no-accelerator", cause, _MENUS[platform.name])


def _holders(machine: Machine) -> Iterator[Diagnosis]:
    # See https://github.com/pytorch/xla/issues/1731
    if others := [holder for holder in machine.holders if holder.pid != machine.pid]:
        names = ", ".join(f"{holder.pid} ({holder.name})" for holder in others)
        yield Diagnosis(
            "warning",
            "tpu-held",
            f"Only one process at a time can use a TPU chip, and the TPU is held by process {names}. If "
            "that is a notebook's kernel, restart that kernel instead of killing it.",
            shell_fix(machine, "kill " + " ".join(str(holder.pid) for holder in others)),
        )


def _space(machine: Machine) -> Iterator[Diagnosis]:
    if machine.free_memory_gib is not None and machine.free_memory_gib < 1:
        yield Diagnosis(
            "warning",
            "low-memory",
            f"Only {machine.free_memory_gib:.1f} GiB of memory is free, and a process that needs more will "
            "be killed. Stop the processes that you no longer need.",
            shell_fix(machine, "ps -eo pid,rss,comm --sort=-rss | head"),
        )
    # See https://github.com/pytorch/xla/issues/1870
    if machine.tpu and machine.memory_gib and machine.memory_gib < _GIB_PER_WORKER * machine.tpu.devices:
        yield Diagnosis(
            "warning",
            "memory-per-worker",
            "With one process per TPU core, each process has only "
            f"{machine.memory_gib / machine.tpu.devices:.1f} GiB of memory for its own copy of torch, the "
            "model and the data. Use all cores from one process instead.",
            "from kit.pytorch import Accelerator; acc = Accelerator()",
        )
    if machine.free_disk_gib is not None and machine.free_disk_gib < 2:
        yield Diagnosis(
            "error" if machine.free_disk_gib < 0.1 else "warning",
            "low-disk",
            f"Only {machine.free_disk_gib:.1f} GiB of disk is free here, so installs and checkpoints may "
            "fail. Delete what you no longer need.",
            shell_fix(machine, "du -ah . | sort -rh | head"),
        )


def _python(machine: Machine) -> Iterator[Diagnosis]:
    for name, oldest in machine.oldest_pythons.items():
        if machine.python_minor < release(oldest):
            yield Diagnosis(
                "error",
                "python-too-old",
                f"{name} {machine.packages[name]} needs Python {oldest} or newer, not {machine.python}.",
                pip_fix(machine, name, remove=(name,)),
            )


def _widgets(machine: Machine) -> Iterator[Diagnosis]:
    version, colab = machine.minor("ipywidgets"), machine.platform.name == "colab"
    # See https://github.com/googlecolab/colabtools/issues/3020
    if colab and version >= (8,):
        cause = f"Colab does not render ipywidgets {machine.packages['ipywidgets']}; it ships 7.7.1."
    elif version < (7, 7) and (version or machine.notebook):
        cause = "Live dashboards and controls need ipywidgets 7.7 or newer."
    else:
        return
    yield Diagnosis(
        "warning", "ipywidgets", cause, pip_fix(machine, "ipywidgets==7.7.1" if colab else "ipywidgets>=7.7")
    )
