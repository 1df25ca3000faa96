"""The doctor's checks. Each is a pure function from a `Machine` to diagnoses, and `kit.setup` reuses some."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kit.runtime import versions
from kit.runtime.machine import Machine
from kit.runtime.packages import release
from kit.runtime.removed import BF16_VARIABLES, XRT_VARIABLES
from kit.runtime.tools import ToolOutput

_LEVELS = ("error", "warning", "note")
_MENUS = {
    "colab": "Runtime → Change runtime type → T4 GPU or v5e-1 TPU",
    "kaggle": "Settings → Accelerator → GPU T4 x2 or TPU v5e-8",
}
_GIB_PER_WORKER = 2  # This is what an interpreter needs with torch and torch_xla loaded, before any model.


@dataclass(frozen=True)
class Diagnosis:
    level: Literal["error", "warning", "note"]
    code: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.level}: {self.cause}\n  fix: " + self.fix.replace("\n", "\n       ")


def diagnose(machine: Machine) -> list[Diagnosis]:
    """Return every finding, the most serious first."""
    checks = (
        *(_accelerator, _holders, _space, _python, _widgets, _kept_folder),
        *(_cuda_tools, _toolkit, check_torch_cuda),
        *(check_torch, check_jax, check_tensorflow, check_keras),
        *(_tpu_node, check_pjrt_device, check_jax_platforms, _old_variables, _tpu_variables),
    )
    findings = [finding for check in checks for finding in check(machine)]
    return sorted(findings, key=lambda finding: _LEVELS.index(finding.level))


# Fixes, written for a notebook cell or for a terminal


def _in_cell(machine: Machine) -> bool:
    return machine.notebook or machine.platform.name != "local"


def shell_fix(machine: Machine, command: str) -> str:
    return f"!{command}" if _in_cell(machine) else command


def pip_fix(machine: Machine, *install: str, remove: tuple[str, ...] = ()) -> str:
    steps = [("uninstall", "-y", *remove)] if remove else []
    steps += [("install", *install)] if install else []
    if _in_cell(machine):
        return "\n".join(f"%pip {shlex.join(step)}" for step in steps) + "\n# then restart the session"
    return " && ".join(f"python -m pip {shlex.join(step)}" for step in steps)


def setup_fix(machine: Machine, framework: str) -> str:
    return f'kit.setup("{framework}")' if _in_cell(machine) else f"kit setup {framework}"


def variable_fix(machine: Machine, name: str, value: str | None = None) -> str:
    """Return the command that sets an environment variable, or removes it if no value is given."""
    if not _in_cell(machine):
        return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
    change = f'os.environ.pop("{name}", None)' if value is None else f'os.environ["{name}"] = "{value}"'
    return f"import os; {change}"


def fresh_runtime_fix(machine: Machine) -> str:
    return {
        "colab": "Runtime → Disconnect and delete runtime",
        "kaggle": "Run → Factory reset",
        "local": "python3.12 -m venv fresh && . fresh/bin/activate  # then install the kit there",
    }[machine.platform.name]


def torch_fix(machine: Machine, version: str, *others: str) -> str:
    """Return the command that installs this torch and, if torchvision is installed, the matching one."""
    vision = [f"torchvision=={versions.torchvision_for(release(version))}.*"]
    return pip_fix(
        machine, f"torch=={version}", *(vision if "torchvision" in machine.packages else ()), *others
    )


# The machine itself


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


def _kept_folder(machine: Machine) -> Iterator[Diagnosis]:
    if machine.platform.kept_folder is None:
        yield Diagnosis(
            "note",
            "nothing-kept",
            "Colab deletes /content when the session ends. Only files on Drive are kept.",
            'from google.colab import drive; drive.mount("/content/drive")',
        )


# The GPU, its driver, the CUDA toolkit and torch's CUDA build


def _what_went_wrong(output: ToolOutput) -> str:
    if output.status == "timeout":
        return "did not answer in time"
    printable = "".join(char if char.isprintable() else " " for char in output.text)
    said = " ".join(printable.split())[:160]
    return f'{"failed" if output.status == "failed" else "gave an answer that cannot be read"} ("{said}")'


def _cuda_tools(machine: Machine) -> Iterator[Diagnosis]:
    smi, nvcc = machine.gpu_query, machine.toolkit_query
    if smi.status != "missing" and not machine.gpus:
        yield Diagnosis(
            "warning",
            "nvidia-smi",
            f"nvidia-smi {_what_went_wrong(smi)}, so no GPU is listed. The driver's first answer can be "
            "slow, so try again. If it still fails, restart the machine.",
            shell_fix(machine, "nvidia-smi"),
        )
    elif smi.status == "missing" and machine.toolkit_cuda and not machine.tpu:
        yield Diagnosis(
            "note",
            "nvidia-smi",
            "nvcc is installed but nvidia-smi is missing. nvcc works without a GPU, so having it does not "
            "mean that a GPU is attached.",
            shell_fix(machine, "ls /dev/nvidia*"),
        )
    if nvcc.status != "missing" and not machine.toolkit_cuda:
        yield Diagnosis(
            "warning",
            "nvcc",
            f"nvcc {_what_went_wrong(nvcc)}. You need nvcc only to compile CUDA code.",
            shell_fix(machine, "nvcc --version"),
        )
    elif nvcc.status == "missing" and machine.gpus:
        yield Diagnosis(
            "note",
            "nvcc",
            "nvcc is not on the PATH. Training does not need it; compiling CUDA code does.",
            shell_fix(machine, "ls /usr/local/cuda*/bin/nvcc"),
        )


def _toolkit(machine: Machine) -> Iterator[Diagnosis]:
    toolkit, driver = machine.toolkit_cuda, machine.driver_cuda
    if not machine.gpus or not toolkit:
        return
    # See https://github.com/googlecolab/colabtools/issues/5081
    if driver and release(toolkit) > release(driver):
        architecture = (machine.gpus[0].capability or "").replace(".", "")
        flag = f"-arch=sm_{architecture}" if architecture else "-arch=native"
        yield Diagnosis(
            "warning",
            "toolkit-newer-than-driver",
            f"nvcc is CUDA {toolkit} but the driver runs {driver} at most, so the driver rejects the PTX "
            "code that nvcc and numba generate. Compile for this GPU's own architecture instead. Prebuilt "
            "torch is not affected.",
            variable_fix(machine, "NVCC_APPEND_FLAGS", flag),
        )
    # See `_check_cuda_version` in https://github.com/pytorch/pytorch/blob/v2.9.0/torch/utils/cpp_extension.py
    if machine.torch_cuda and release(toolkit)[0] != release(machine.torch_cuda)[0]:
        yield Diagnosis(
            "warning",
            "toolkit-differs-from-torch",
            f"nvcc is CUDA {toolkit} but torch was built with {machine.torch_cuda}, so torch refuses to "
            "compile CUDA extensions. Training is not affected. To compile extensions, set CUDA_HOME to a "
            "toolkit of the version that torch was built with.",
            variable_fix(machine, "CUDA_HOME", f"/usr/local/cuda-{machine.torch_cuda}"),
        )


def _torch_build_fix(machine: Machine, cuda: tuple[int, ...]) -> str:
    tag = "cu118" if cuda < (12,) else "cu126"
    names = tuple(name for name in ("torch", "torchvision") if name in machine.packages)
    return pip_fix(machine, *names, "--index-url", f"https://download.pytorch.org/whl/{tag}", remove=names)


def check_torch_cuda(machine: Machine) -> Iterator[Diagnosis]:
    """Yield the problems that stop torch from using an attached GPU."""
    if not machine.gpus:
        return
    if machine.env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield Diagnosis(
            "warning",
            "gpu-hidden",
            "CUDA_VISIBLE_DEVICES hides every GPU.",
            variable_fix(machine, "CUDA_VISIBLE_DEVICES"),
        )
    if "torch" not in machine.packages:
        return
    gpu, driver = machine.gpus[0], machine.driver_cuda
    fix = _torch_build_fix(machine, release(driver or "12"))
    if machine.torch_cuda is None:
        cause = f"torch {machine.packages['torch']} was built without CUDA and cannot use the {gpu.name}."
        yield Diagnosis("error", "torch-without-cuda", cause, fix)
    # Within one major release, a newer CUDA runs on an older driver.
    elif driver and release(machine.torch_cuda)[0] > release(driver)[0]:
        cause = f"torch was built with CUDA {machine.torch_cuda}, but the driver runs {driver} at most."
        yield Diagnosis("error", "driver-too-old", cause, fix)
    # This affects the P100. See https://github.com/Kaggle/kaggle-cli/issues/1151
    elif gpu.capability and release(gpu.capability) < (7,) and release(machine.torch_cuda) >= (12, 8):
        cause = (
            f"torch's CUDA {machine.torch_cuda} build has no kernels for the {gpu.name} (capability "
            f"{gpu.capability}): is_available() is true, and the first operation fails."
        )
        yield Diagnosis("error", "gpu-too-old", cause, fix)


# torch, torchvision, torch_xla, TorchTPU and libtpu


def check_torch(machine: Machine) -> Iterator[Diagnosis]:
    packages = machine.packages
    if "torch" not in packages:
        if orphans := [name for name in ("torchvision", "torch_xla", "torch-tpu") if name in packages]:
            cause = f"{orphans[0]} is installed, but torch is not."
            yield Diagnosis("error", "torch-missing", cause, setup_fix(machine, "torch"))
        return
    backend = list(_torch_backend(machine))
    yield from backend
    # If a fix above already replaces torch and torchvision, a second fix for torchvision would contradict it.
    if not any("torchvision" in finding.fix for finding in backend):
        yield from _torchvision(machine)


def _torch_backend(machine: Machine) -> Iterator[Diagnosis]:
    packages = machine.packages
    if "torch_xla" in packages and "torch-tpu" in packages:
        yield _both_backends(machine)
    elif "torch-tpu" in packages:
        yield from _torch_tpu(machine)
    elif "torch_xla" in packages:
        yield from _torch_xla(machine)
    elif machine.tpu:
        cause = "torch cannot reach the TPU: neither torch_xla nor TorchTPU is installed."
        yield Diagnosis("error", "no-torch-backend", cause, setup_fix(machine, "torch"))


def _torchvision(machine: Machine) -> Iterator[Diagnosis]:
    torch, wanted = machine.packages["torch"], versions.torchvision_for(machine.minor("torch"))
    if wanted and machine.minor("torchvision") not in ((), release(wanted)):
        yield Diagnosis(
            "error",
            "torchvision-mismatch",
            f"torchvision {machine.packages['torchvision']} does not work with torch {torch}, which needs "
            f"{wanted}.",
            pip_fix(machine, f"torchvision=={wanted}.*", f"torch=={torch.partition('+')[0]}"),
        )


def _both_backends(machine: Machine) -> Diagnosis:
    cause = (
        "torch_xla and TorchTPU cannot share an environment: they need different torch and libtpu releases."
    )
    if versions.torch_suits_torch_tpu(machine) and versions.libtpu_suits_torch_tpu(machine):
        return Diagnosis("error", "xla-left-over", cause, pip_fix(machine, remove=("torch_xla",)))
    if machine.platform.name == "local" and machine.minor("torch") == machine.minor("torch_xla"):
        fix = pip_fix(machine, remove=("torch-tpu",))
    else:
        fix = fresh_runtime_fix(machine)
    return Diagnosis("error", "both-backends", f"{cause} `import torch` is likely to fail.", fix)


def _torch_tpu(machine: Machine) -> Iterator[Diagnosis]:
    if obstacle := versions.torch_tpu_obstacle(machine):
        yield Diagnosis(
            "error", "torch-tpu-unsupported", f"{obstacle}.", pip_fix(machine, remove=("torch-tpu",))
        )
        return
    if not versions.torch_suits_torch_tpu(machine):
        # These bounds are those of TorchTPU 0.2. A later TorchTPU may support a later torch.
        later = machine.minor("torch-tpu") > (0, 2) and machine.minor("torch") >= (2, 15)
        if not later:
            cause = f"TorchTPU needs torch 2.11 to 2.15.0, not {machine.packages['torch']}."
            yield Diagnosis(
                "error", "torch-tpu-mismatch", cause, pip_fix(machine, versions.TORCH_FOR_TORCH_TPU)
            )
    if machine.tpu and not versions.libtpu_suits_torch_tpu(machine):
        cause = (
            f"TorchTPU needs libtpu 0.0.50 or newer, but the installed libtpu is {machine.libtpu or 'none'}."
        )
        yield Diagnosis("error", "torch-tpu-libtpu", cause, pip_fix(machine, "libtpu>=0.0.50"))


def _torch_xla(machine: Machine) -> Iterator[Diagnosis]:
    installed, xla = machine.packages["torch_xla"], versions.XLA_RELEASES.get(machine.minor("torch_xla"))
    # torch_xla declares no torch requirement, so pip allows a mismatch. See
    # https://github.com/pytorch/xla/issues/3211
    if machine.minor("torch_xla") != machine.minor("torch"):
        cause = (
            f"torch_xla {installed} fails to import with torch {machine.packages['torch']}, with an "
            "undefined symbol error. The two packages must have the same major and minor version."
        )
        if xla and (versions.xla_obstacle(machine) or versions.xla_for_libtpu(machine) == xla):
            fix = torch_fix(machine, xla.version)
        elif versions.xla_obstacle(machine):
            fix = pip_fix(machine, remove=("torch_xla",))
        else:
            fix = pip_fix(machine, f"torch_xla=={versions.XLA_RELEASES[machine.minor('torch')].version}")
        yield Diagnosis("error", "xla-mismatch", cause, fix)
    elif xla and not xla.runs_on(machine.python_minor):
        latest = versions.LATEST_XLA.version
        yield Diagnosis(
            "error",
            "xla-python",
            f"torch_xla {installed} is for Python {xla.pythons}, not {machine.python}.",
            torch_fix(machine, latest, f"torch_xla=={latest}"),
        )
    elif xla and machine.tpu:
        yield from _libtpu(machine, xla)


def _libtpu(machine: Machine, xla: versions.XlaRelease) -> Iterator[Diagnosis]:
    libtpu = machine.libtpu
    if libtpu is None:
        cause = "torch_xla cannot reach the TPU without libtpu, and would run on the CPU."
        yield Diagnosis("error", "libtpu-missing", cause, setup_fix(machine, "torch"))
    elif "dev" not in xla.libtpu and not xla.fits_libtpu(libtpu):
        # Kaggle's image pins libtpu for this reason. See
        # https://github.com/Kaggle/docker-python/commit/3e031ba
        known_to_break = release(xla.version)[:2] == (2, 8) and release(libtpu) >= (0, 0, 23)
        yield Diagnosis(
            "error" if known_to_break else "warning",
            "libtpu-mismatch",
            f"torch_xla {xla.version} was built for libtpu {xla.libtpu}, and {libtpu} "
            f"{'breaks' if known_to_break else 'may break'} it. Installing jax[tpu] replaces libtpu.",
            pip_fix(machine, xla.libtpu_requirement(machine.python_minor)),
        )


# Keras, JAX and TensorFlow


def check_jax(machine: Machine) -> Iterator[Diagnosis]:
    jax, jaxlib = machine.packages.get("jax"), machine.packages.get("jaxlib")
    if jax is None:
        return
    if machine.minor("jaxlib") != machine.minor("jax") or release(jaxlib or "") > release(jax):
        cause = (
            f"jax {jax} needs a jaxlib of the same release, but the installed jaxlib is {jaxlib or 'none'}."
        )
        yield Diagnosis("error", "jaxlib-mismatch", cause, pip_fix(machine, f"jax=={jax}", f"jaxlib<={jax}"))
    if machine.tpu and not machine.libtpu:
        cause = "jax cannot reach the TPU without libtpu, and would run on the CPU."
        yield Diagnosis("error", "jax-libtpu-missing", cause, setup_fix(machine, "keras"))


def check_tensorflow(machine: Machine) -> Iterator[Diagnosis]:
    packages, builds = machine.packages, machine.tensorflows
    rivals = [name for name in ("torch_xla", "torch-tpu", "jax") if name in packages]
    seizing = [name for name in builds if name != "tensorflow-cpu"]
    # See https://github.com/pytorch/xla/issues/6990 and https://github.com/Kaggle/docker-python/issues/1370
    if machine.tpu and seizing and rivals:
        yield Diagnosis(
            "warning",
            "tensorflow-seizes-tpu",
            f"Importing {seizing[0]} can take over the TPU before {rivals[0]} opens it, and Keras and "
            "transformers import it automatically. tensorflow-cpu never opens the TPU.",
            pip_fix(machine, "tensorflow-cpu", remove=builds),
        )
    elif len({machine.minor(name) for name in builds}) > 1:
        newest = max(builds, key=machine.minor)
        yield Diagnosis(
            "warning",
            "several-tensorflows",
            f"{' and '.join(builds)} are different releases that overwrite each other's files.",
            pip_fix(machine, f"{newest}=={packages[newest]}", remove=builds),
        )
    # TensorFlow sets an attribute on `np.issubdtype`, which is a built-in function from NumPy 2.6 on.
    if builds and machine.minor(builds[0]) <= (2, 22) and machine.minor("numpy") >= (2, 6):
        yield Diagnosis(
            "error",
            "tensorflow-numpy",
            f"{builds[0]} {packages[builds[0]]} cannot be imported with NumPy {packages['numpy']}. Nor can "
            "Keras, which imports it on every back end.",
            pip_fix(machine, "numpy<2.6"),
        )
    # See https://github.com/googlecolab/colabtools/issues/5203
    if machine.tpu and builds and "tensorflow-tpu" not in builds:
        yield Diagnosis(
            "note",
            "tensorflow-without-tpu",
            f"{builds[0]} has no TPU kernels, so TPUStrategy fails here. Keras reaches the TPU through JAX.",
            setup_fix(machine, "keras"),
        )


def keras_backend(machine: Machine) -> str:
    return machine.env.get("KERAS_BACKEND") or "tensorflow"


def keras_misses_tpu(machine: Machine) -> bool:
    backend = keras_backend(machine)
    reaches = backend == "jax" or (backend == "tensorflow" and "tensorflow-tpu" in machine.packages)
    return machine.tpu is not None and not reaches


def keras_crashes_on_torch(machine: Machine) -> bool:
    """Return whether importing Keras would crash while its torch back end asks torch_xla for a device.

    See `DEFAULT_DEVICE` in
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/torch/ops/core.py
    """
    return (
        keras_backend(machine) == "torch"
        and machine.minor("keras") == (3, 16)
        and "torch_xla" in machine.packages
        and not machine.gpus
        and not machine.env.get("KERAS_TORCH_DEVICE")
    )


def has_backend(machine: Machine, backend: str) -> bool:
    if backend == "tensorflow":
        return bool(machine.tensorflows)
    return backend in machine.packages or backend not in ("jax", "torch")


def check_keras(machine: Machine) -> Iterator[Diagnosis]:
    keras, backend = machine.packages.get("keras"), keras_backend(machine)
    if keras is None:
        return
    tensorflow = machine.tensorflows[0] if machine.tensorflows else None
    old_tensorflow = tensorflow is not None and machine.minor(tensorflow) < (2, 16)
    if machine.minor("keras") < (3,):
        fix = pip_fix(machine, "keras>=3.12", *([f"{tensorflow}>=2.16"] if old_tensorflow else []))
        if tensorflow and not old_tensorflow:
            cause = f"{tensorflow} {machine.packages[tensorflow]} needs Keras 3, not {keras}."
            yield Diagnosis("error", "keras-2", cause, fix)
        else:
            yield Diagnosis("warning", "keras-2", f"kit.keras needs Keras 3, not {keras}.", fix)
    elif tensorflow and old_tensorflow and backend == "tensorflow":
        cause = f"Keras {keras} needs TensorFlow 2.16 or newer, not {machine.packages[tensorflow]}."
        yield Diagnosis("error", "tensorflow-too-old", cause, pip_fix(machine, f"{tensorflow}>=2.16"))
    elif keras_misses_tpu(machine):
        cause = (
            f"Keras can use this TPU only through JAX, but its back end is {backend}. Choose JAX before you "
            "import Keras."
        )
        yield Diagnosis("note", "keras-backend", cause, setup_fix(machine, "keras"))
    elif not has_backend(machine, backend):
        cause = f"Keras is set to use {backend}, which is not installed."
        yield Diagnosis("warning", "keras-backend-missing", cause, setup_fix(machine, "keras"))
    if keras_crashes_on_torch(machine):
        cause = f"Importing Keras {keras} with its torch back end crashes when torch_xla is installed."
        yield Diagnosis("error", "keras-torch-xla", cause, variable_fix(machine, "KERAS_TORCH_DEVICE", "cpu"))


# Environment variables that come from old tutorials or conflict with the hardware


def _tpu_node(machine: Machine) -> Iterator[Diagnosis]:
    # See https://github.com/googlecolab/colabtools/issues/4481
    if machine.env.get("COLAB_TPU_ADDR"):
        then = (
            "This machine's TPU is local and needs no address."
            if machine.tpu
            else "Only TensorFlow can use such a node, and only if the node is still running."
        )
        yield Diagnosis(
            "warning",
            "colab-tpu-addr",
            f"COLAB_TPU_ADDR names a remote TPU Node, which Colab retired in 2024. {then} Connecting to an "
            "address that does not answer hangs, so remove the variable unless you run that node yourself.",
            variable_fix(machine, "COLAB_TPU_ADDR"),
        )


def check_pjrt_device(machine: Machine) -> Iterator[Diagnosis]:
    if "torch_xla" not in machine.packages:
        return
    device, fix = machine.env.get("PJRT_DEVICE", "").upper(), variable_fix(machine, "PJRT_DEVICE")
    if device in ("CUDA", "GPU"):
        cause = f"PJRT_DEVICE={device} is deprecated in torch_xla 2.8 and rejected by 2.9. Use device 'cuda'."
        rejected = machine.minor("torch_xla") >= (2, 9)
        yield Diagnosis("error" if rejected else "warning", "pjrt-device", cause, fix)
    elif device == "CPU" and machine.tpu:
        yield Diagnosis("warning", "pjrt-device", "PJRT_DEVICE=CPU keeps torch_xla off the TPU.", fix)
    elif device == "TPU" and not machine.tpu:
        yield Diagnosis("error", "pjrt-device", "PJRT_DEVICE=TPU asks for a TPU, and there is none.", fix)


def check_jax_platforms(machine: Machine) -> Iterator[Diagnosis]:
    platforms = machine.env.get("JAX_PLATFORMS", "").lower()
    if "jax" in machine.packages and platforms == "cpu" and (machine.tpu or machine.gpus):
        cause = "JAX_PLATFORMS=cpu keeps JAX off the accelerator."
        yield Diagnosis("warning", "jax-platforms", cause, variable_fix(machine, "JAX_PLATFORMS"))


def _old_variables(machine: Machine) -> Iterator[Diagnosis]:
    # See https://github.com/pytorch/xla/issues/4152
    for name in BF16_VARIABLES:
        if machine.env.get(name, "").lower() not in ("", "0", "false"):
            cause = (
                f"{name} makes XLA round tensors to bfloat16 while they still report float32, which can "
                "cause NaN losses. Use autocast instead."
            )
            yield Diagnosis("warning", "implicit-bf16", cause, variable_fix(machine, name))
    for name in XRT_VARIABLES:
        if name in machine.env:
            cause = f"{name} has been ignored since torch_xla 2.1."
            yield Diagnosis("note", "ignored-variable", cause, variable_fix(machine, name))


def _tpu_variables(machine: Machine) -> Iterator[Diagnosis]:
    if not machine.tpu or "torch_xla" not in machine.packages:
        return
    # See `build_tpu_env_from_vars` in https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/_internal/tpu.py
    if machine.env.get("TPU_SKIP_MDS_QUERY") and not machine.env.get("TPU_ACCELERATOR_TYPE"):
        cause = (
            "TPU_SKIP_MDS_QUERY is set, so importing torch_xla fails unless TPU_ACCELERATOR_TYPE is set too."
        )
        fix = variable_fix(machine, "TPU_ACCELERATOR_TYPE", machine.tpu.accelerator_type)
        yield Diagnosis("error", "accelerator-type", cause, fix)
    # See https://github.com/Lightning-AI/pytorch-lightning/issues/20244
    if machine.env.get("TPU_PROCESS_ADDRESSES") == "local":
        cause = "TPU_PROCESS_ADDRESSES=local makes torch_xla.launch fail with 'Expected N worker addresses'."
        yield Diagnosis("note", "process-addresses", cause, setup_fix(machine, "torch"))
