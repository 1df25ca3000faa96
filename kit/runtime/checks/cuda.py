"""Check that the GPU, its driver, the CUDA toolkit and torch's CUDA build are compatible."""

from __future__ import annotations

from collections.abc import Iterator

from kit.runtime.findings import Diagnosis, pip_fix, shell_fix, variable_fix
from kit.runtime.gpu import parse_driver_cuda, parse_toolkit
from kit.runtime.machine import Machine
from kit.runtime.packages import release
from kit.runtime.tools import ToolOutput


def check(machine: Machine) -> Iterator[Diagnosis]:
    yield from _tools(machine)
    if machine.gpus:
        yield from _toolkit(machine)
        yield from check_torch(machine)


def _what_went_wrong(output: ToolOutput) -> str:
    if output.status == "timeout":
        return "did not answer in time"
    printable = "".join(char if char.isprintable() else " " for char in output.text)
    said = " ".join(printable.split())[:160]
    return f'{"failed" if output.status == "failed" else "gave an answer that cannot be read"} ("{said}")'


def _tools(machine: Machine) -> Iterator[Diagnosis]:
    smi, nvcc = machine.gpu_query, machine.toolkit_query
    if smi.status != "missing" and not machine.gpus:
        yield Diagnosis(
            "warning",
            "nvidia-smi",
            f"nvidia-smi {_what_went_wrong(smi)}, so no GPU is listed. The driver's first answer can be "
            "slow, so try again. If it still fails, restart the machine.",
            shell_fix(machine, "nvidia-smi"),
        )
    elif smi.status == "missing" and parse_toolkit(nvcc) and not machine.tpu:
        yield Diagnosis(
            "note",
            "nvidia-smi",
            "nvcc is installed but nvidia-smi is missing. nvcc works without a GPU, so having it does not "
            "mean that a GPU is attached.",
            shell_fix(machine, "ls /dev/nvidia*"),
        )
    if nvcc.status != "missing" and not parse_toolkit(nvcc):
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
    toolkit, driver = parse_toolkit(machine.toolkit_query), parse_driver_cuda(machine.driver_query)
    if not toolkit:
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


def check_torch(machine: Machine) -> Iterator[Diagnosis]:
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
    gpu, driver = machine.gpus[0], parse_driver_cuda(machine.driver_query)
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
