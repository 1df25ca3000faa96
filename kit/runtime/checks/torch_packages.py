"""Check that torch, torchvision, torch_xla, TorchTPU, libtpu and this Python are compatible."""

from __future__ import annotations

from collections.abc import Iterator

from kit.runtime import versions
from kit.runtime.findings import Diagnosis, fresh_runtime_fix, pip_fix, setup_fix
from kit.runtime.machine import Machine
from kit.runtime.packages import release


def check(machine: Machine) -> Iterator[Diagnosis]:
    packages = machine.packages
    if "torch" not in packages:
        if orphans := [name for name in ("torchvision", "torch_xla", "torch-tpu") if name in packages]:
            cause = f"{orphans[0]} is installed, but torch is not."
            yield Diagnosis("error", "torch-missing", cause, setup_fix(machine, "torch"))
        return
    backend = list(_backend(machine))
    yield from backend
    # If a fix above already replaces torch and torchvision, a second fix for torchvision would contradict it.
    if not any("torchvision" in finding.fix for finding in backend):
        yield from _torchvision(machine)


def _backend(machine: Machine) -> Iterator[Diagnosis]:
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


def torch_fix(machine: Machine, version: str, *others: str) -> str:
    """Return the command that installs this torch and, if torchvision is installed, the matching one."""
    vision = [f"torchvision=={versions.torchvision_for(release(version))}.*"]
    return pip_fix(
        machine, f"torch=={version}", *(vision if "torchvision" in machine.packages else ()), *others
    )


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
            "TorchTPU needs libtpu 0.0.50 or newer, but the installed libtpu is "
            f"{versions.libtpu_version(machine) or 'none'}."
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
    libtpu = versions.libtpu_version(machine)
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
