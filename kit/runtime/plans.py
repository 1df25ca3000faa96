"""Plan the smallest change that makes a framework work. A plan depends only on the `Machine` record."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from kit._extras import EXTRAS
from kit.errors import KitError
from kit.runtime import checks, versions
from kit.runtime.checks import Diagnosis, fresh_runtime_fix, pip_fix
from kit.runtime.choice import default_device
from kit.runtime.machine import Machine
from kit.runtime.packages import release

FRAMEWORKS = ("torch", "keras", "tensorflow", "pretrained")


@dataclass(frozen=True)
class Plan:
    """The changes that `kit.setup` makes on this machine, or would make without `dry_run=True`.

    A plan is false when it installs nothing and changes no variable. `print(plan)` shows it as text.

    Attributes:
        framework: The name that was passed to `kit.setup`, such as "torch".
        install: The pip requirements to install, such as "torch_xla==2.8.0".
        keep: The installed packages with their versions. pip is not allowed to change them.
        variables: The environment variables to set. A value of None removes the variable.
        verify: The modules that are imported in a new process to check the install.
        optional: Whether the framework also works without the install. If an optional install fails,
            `kit.setup` prints a message instead of raising.
        restart: Whether you must restart the session, because it has already imported an affected package.
        notes: The problems found on this machine. Each has a `level`, a `code`, a `cause` and a `fix`.

    Example:
        >>> import kit
        >>> plan = kit.setup("keras", dry_run=True)
        keras: nothing to install...
        >>> plan.framework, plan.install, plan.restart
        ('keras', (), False)
    """

    framework: str
    install: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    variables: Mapping[str, str | None] = field(default_factory=dict)
    verify: tuple[str, ...] = ()
    optional: bool = False
    restart: bool = False
    notes: tuple[Diagnosis, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.install or self.variables)

    def __str__(self) -> str:
        action = f"install {' '.join(self.install)}" if self.install else "nothing to install"
        lines = [f"{self.framework}: {action}"]
        if self.install and self.keep:
            lines.append(f"  keep {' '.join(self.keep)}")
        for name, value in self.variables.items():
            lines.append(f"  unset {name}" if value is None else f"  export {name}={value}")
        return "\n".join([*lines, *map(str, self.notes)])

    def _ipython_display_(self) -> None:
        """Show nothing at the end of a cell: `kit.setup` has printed the plan already."""


def make_plan(machine: Machine, framework: str) -> Plan:
    """Return the plan, or raise KitError if the framework cannot work without replacing a package."""
    if framework == "torch":
        plan = _torch_plan(machine)
    elif framework in ("keras", "tensorflow"):
        plan = _keras_plan(machine, framework)
    elif framework == "pretrained":
        plan = _pretrained_plan(machine)
    else:
        raise ValueError(f"Unknown framework {framework!r}. Choose one of: {', '.join(FRAMEWORKS)}.")
    # A plan may replace only a torch_xla that does not match torch, and a peft that rejects torchao.
    replaced = {"torch_xla", "peft"} & {requirement_name(requirement) for requirement in plan.install}
    keep = tuple(f"{name}=={version}" for name, version in machine.packages.items() if name not in replaced)
    return replace(plan, keep=keep)


def requirement_name(requirement: str) -> str:
    return re.split(r"[\[=<>]", requirement)[0]


def after(machine: Machine, install: Iterable[str], changes: Mapping[str, str | None]) -> Machine:
    """Return the machine after these changes. Requirements without an exact version are left out."""
    pinned = dict(
        requirement.split("==") for requirement in install if re.fullmatch(r"[\w-]+==.+", requirement)
    )
    env = {name: value for name, value in {**machine.env, **changes}.items() if value is not None}
    return replace(machine, packages={**machine.packages, **pinned}, env=env)


def _refusal(framework: str, cause: str, fix: str) -> KitError:
    return KitError(f"Cannot set {framework} up, so nothing was changed. {cause}\nFix: {fix}")


def _notes_or_refusal(
    framework: str, findings: Iterable[Diagnosis], fatal: Iterable[str]
) -> tuple[Diagnosis, ...]:
    notes = tuple(findings)
    for finding in notes:
        if finding.level == "error" and finding.code in fatal:
            raise _refusal(framework, finding.cause, finding.fix)
    return notes


def _tpu_variables(machine: Machine) -> dict[str, str | None]:
    changes: dict[str, str | None] = {}
    # torch_xla queries the cloud metadata server without a timeout, which can hang on Colab and Kaggle.
    # A Cloud TPU VM has a working server, so its variables are left alone. See `_get_metadata` in
    # https://github.com/pytorch/xla/blob/cbbac429c22fe1eb623f6638eed43714906ea050/torch_xla/_internal/tpu.py
    if machine.tpu and (machine.platform.name != "local" or machine.env.get("TPU_SKIP_MDS_QUERY")):
        needed = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": machine.tpu.accelerator_type}
        changes.update({name: value for name, value in needed.items() if not machine.env.get(name)})
    return changes


# PyTorch


def _torch_plan(machine: Machine) -> Plan:
    needs_backend = machine.tpu is not None or default_device(machine.env) == "xla"
    install = [] if "torch" in machine.packages else [_missing_torch(machine, needs_backend)]
    future = after(machine, install, {})
    if "torch" in future.packages and (needs_backend or _suits_rehearsal(future)):
        install += _torch_backend(future)
    future = after(machine, install, {})
    names = {*machine.packages, *map(requirement_name, install)}

    changes = _tpu_variables(machine)
    if machine.tpu and "torch_xla" in names and "torch-tpu" not in names:
        if not machine.env.get("PJRT_DEVICE"):
            changes["PJRT_DEVICE"] = "TPU"
        if machine.platform.name == "kaggle":
            # Kaggle sets these for one process, and workers would inherit them instead of getting their own:
            # https://github.com/pytorch/xla/blob/079a78c3dbcffae31c35eb5de3a068bb49c5adeb/contrib/kaggle/distributed-pytorch-xla-basics-with-pjrt.ipynb
            changes |= {
                name: None for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID") if name in machine.env
            }

    fatal = {"both-backends", "torch-tpu-mismatch", "torch-tpu-unsupported", "torch-tpu-libtpu"}
    if needs_backend:
        fatal |= {"xla-mismatch", "xla-python", "libtpu-mismatch"}
    pinned = all("==" in requirement for requirement in install)
    findings = [
        *(checks.check_torch(future) if pinned else ()),
        *checks.check_torch_cuda(machine),
        *checks.check_pjrt_device(future),
    ]
    adds_xla = any(requirement.startswith("torch_xla") for requirement in install)
    return Plan(
        "torch",
        tuple(install),
        variables=changes,
        verify=("torch", "torch_xla") if adds_xla else ("torch",),
        optional=not needs_backend and "torch" in machine.packages,
        # torch looks for TorchTPU, and torch_xla looks for libtpu, only during their import.
        restart=(bool(install) and "torch_xla" in machine.imported)
        or ("torch-tpu" in install and "torch" in machine.imported),
        notes=_notes_or_refusal("torch", findings, fatal),
    )


def _suits_rehearsal(machine: Machine) -> bool:
    """Whether to install torch_xla on a computer without a GPU, so that it can simulate a TPU."""
    return (
        machine.platform.name == "local"
        and machine.gpu_query.status == "missing"
        and default_device(machine.env) in ("", "auto")
        and machine.shared_libpython
        and versions.xla_obstacle(machine) is None
    )


def _missing_torch(machine: Machine, needs_backend: bool) -> str:
    if "torch-tpu" in machine.packages:
        return versions.TORCH_FOR_TORCH_TPU
    if machine.tpu and versions.libtpu_suits_torch_tpu(machine):
        return "torch==2.11.0"
    xla = versions.XLA_RELEASES.get(machine.minor("torch_xla")) or versions.xla_for_libtpu(machine)
    if xla or needs_backend:
        return f"torch=={(xla or versions.LATEST_XLA).version}"
    return "torch"


def _torch_backend(machine: Machine) -> list[str]:
    if "torch-tpu" in machine.packages:
        if not machine.tpu and default_device(machine.env) == "xla":
            cause = "KIT_DEVICE asks for torch_xla, which cannot share an environment with TorchTPU."
            raise _refusal("torch", cause, fresh_runtime_fix(machine))
        libtpu = versions.libtpu_for_torch_backend(machine)
        return [libtpu] if libtpu and machine.tpu and not machine.libtpu else []
    has_xla = "torch_xla" in machine.packages
    matches = has_xla and machine.minor("torch_xla") == machine.minor("torch")
    if not matches and (obstacle := versions.xla_obstacle(machine)):
        return [] if has_xla else _instead_of_xla(machine, obstacle)
    xla = versions.XLA_RELEASES.get(machine.minor("torch"))
    if xla is None:
        return []
    # If torch_xla and libtpu match each other but not torch, the only fix is to reinstall the old torch.
    built_for = versions.xla_for_libtpu(machine)
    if (
        not matches
        and machine.tpu
        and built_for
        and release(built_for.version)[:2] == machine.minor("torch_xla")
    ):
        return []
    install = [] if matches else [f"torch_xla=={xla.version}"]
    if machine.tpu and not machine.libtpu:
        install.append(xla.libtpu_requirement(machine.python_minor))
    return install


def _instead_of_xla(machine: Machine, obstacle: str) -> list[str]:
    libtpu = machine.libtpu
    if machine.tpu and versions.torch_suits_torch_tpu(machine):
        other = versions.torch_tpu_obstacle(machine)
        if not other and libtpu and not versions.libtpu_suits_torch_tpu(machine):
            other = f"TorchTPU would replace libtpu {libtpu}"
        if other is None:
            return ["torch-tpu"]
        obstacle += f", and {other}"
    xla = versions.xla_for_libtpu(machine) or versions.LATEST_XLA
    if machine.tpu and versions.libtpu_suits_torch_tpu(machine):
        fix = pip_fix(machine, versions.TORCH_FOR_TORCH_TPU, "torch-tpu")
    elif not versions.has_xla_wheels(machine):
        fix = "unset KIT_DEVICE  # or run XLA in a Linux container"
    elif xla.runs_on(machine.python_minor):
        fix = checks.torch_fix(machine, xla.version, f"torch_xla=={xla.version}")
    else:
        fix = fresh_runtime_fix(machine)
    raise _refusal("torch", f"{obstacle}.", fix)


# Keras and TensorFlow


def _keras_plan(machine: Machine, framework: str) -> Plan:
    backend = "tensorflow" if framework == "tensorflow" else _keras_backend(machine)
    install = ["keras>=3.12"] if framework == "keras" and "keras" not in machine.packages else []
    if backend == "jax":
        install += _jax(machine)
    elif backend == "tensorflow" and not machine.tensorflows:
        # Importing the `tensorflow` package can take the TPU away from JAX, so `tensorflow-cpu` is preferred.
        # That one has no GPU support, and on Linux it has wheels only for x86-64.
        cpu_only = versions.has_xla_wheels(machine) and not machine.gpus
        install.append("tensorflow-cpu" if cpu_only else "tensorflow")

    changes = _tpu_variables(machine)
    if backend != checks.keras_backend(machine) and framework == "keras":
        changes["KERAS_BACKEND"] = backend
    if checks.keras_crashes_on_torch(after(machine, (), changes)):
        changes["KERAS_TORCH_DEVICE"] = "cpu"

    future = after(machine, (), changes)
    if framework == "tensorflow":
        present = future if not install else after(future, [f"{install[0]}==2"], {})
        findings = list(checks.check_tensorflow(present))
    else:
        findings = [f for f in checks.check_keras(future) if f.code != "keras-backend-missing"]
        findings += [f for f in checks.check_tensorflow(future) if f.level == "error"]
        if backend == "jax" and not install:
            findings += checks.check_jax(future)
            findings += checks.check_jax_platforms(future)
    too_late = ("KERAS_BACKEND" in changes and "keras" in machine.imported) or (
        bool(install) and "jax" in machine.imported
    )
    fatal = {"keras-2", "tensorflow-too-old", "tensorflow-numpy", "jaxlib-mismatch"}
    return Plan(
        framework,
        tuple(install),
        variables=changes,
        verify=tuple(dict.fromkeys((backend, framework))),
        restart=machine.tpu is not None and too_late,
        notes=_notes_or_refusal(framework, findings, fatal),
    )


def _keras_backend(machine: Machine) -> str:
    current = checks.keras_backend(machine)
    if checks.keras_misses_tpu(machine):
        return "jax"
    asked_for_tensorflow = machine.env.get("KERAS_BACKEND") == "tensorflow"
    return current if checks.has_backend(machine, current) or asked_for_tensorflow else "jax"


def _jax(machine: Machine) -> list[str]:
    jax, libtpu = machine.packages.get("jax"), machine.libtpu
    if not machine.tpu:
        return [] if jax else [_jax_without_tpu(machine)]
    install = []
    if not libtpu:
        # The libtpu that `jax[tpu]` pins can break torch_xla and is too old for TorchTPU. Both platforms
        # run JAX on the libtpu of PyTorch's backend instead.
        requirement = versions.libtpu_for_torch_backend(machine)
        if requirement is None:
            return [f"jax[tpu]=={jax}" if jax else "jax[tpu]"]
        libtpu, install = requirement.partition("==")[2], [requirement]
    if not jax:
        paired = versions.JAX_FOR_LIBTPU.get(release(libtpu)[:3])
        # The plan pins the installed libtpu, so pip looks for a `jax[tpu]` that accepts it.
        install.append(f"jax=={paired}" if paired else "jax[tpu]")
    return install


def _jax_without_tpu(machine: Machine) -> str:
    if not machine.gpus or machine.system != "linux":
        return "jax"
    # The cuDNN packages for CUDA 12 and 13 install the same files, so JAX has to use the same CUDA as torch.
    return "jax[cuda13]" if release(machine.torch_cuda or "")[:1] == (13,) else "jax[cuda12]"


# transformers, timm and peft


def _pretrained_plan(machine: Machine) -> Plan:
    missing = tuple(name for name in EXTRAS["pretrained"] if name not in machine.packages)
    if not _peft_rejects_torchao(machine):
        return Plan("pretrained", install=missing, verify=missing)
    cause = (
        f"peft {machine.packages['peft']} cannot add LoRA adapters while torchao "
        f"{machine.packages['torchao']} is installed. Upgrading peft to 0.22 fixes that. Without the "
        "internet, remove torchao instead."
    )
    return Plan(
        "pretrained",
        install=(*missing, "peft>=0.22"),
        verify=(*missing, "peft"),
        optional=not missing,  # Everything except LoRA works without the upgrade.
        notes=(Diagnosis("warning", "peft-torchao", cause, pip_fix(machine, remove=("torchao",))),),
    )


def _peft_rejects_torchao(machine: Machine) -> bool:
    # Colab's and Kaggle's GPU images have such a pair. `is_torchao_available` in peft/import_utils.py then
    # raises for every model, quantized or not: https://github.com/unslothai/notebooks/pull/258
    return (0, 19) <= machine.minor("peft") < (0, 22) and () < machine.minor("torchao") < (0, 16)
