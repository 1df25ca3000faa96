"""The smallest change that gives a working runtime, as a pure function of the machine."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from kit.errors import KitError
from kit.runtime import versions
from kit.runtime.checks import cuda, keras_packages, torch_packages, variables
from kit.runtime.findings import Finding, fresh_runtime_fix, pip_fix
from kit.runtime.machine import Machine
from kit.runtime.packages import release

FRAMEWORKS = ("torch", "keras", "tensorflow")


@dataclass(frozen=True)
class Plan:
    """What `kit.setup` does on one machine. It is falsy when there is nothing to change."""

    framework: str
    install: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # pins that stop pip from replacing what is there
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None removes the variable
    verify: tuple[str, ...] = ()  # modules to import after installing
    optional: bool = False  # the framework works without the install
    restart: bool = False
    notes: tuple[Finding, ...] = ()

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


def requirement_name(requirement: str) -> str:
    return re.split(r"[\[=<>]", requirement)[0]


def make_plan(machine: Machine, framework: str) -> Plan:
    """Raise KitError where no install that leaves the platform's packages alone can work."""
    if framework not in FRAMEWORKS:
        raise ValueError(f"Unknown framework {framework!r}. Choose one of: {', '.join(FRAMEWORKS)}.")
    plan = _torch_plan(machine) if framework == "torch" else _keras_plan(machine, framework)
    # A torch_xla that does not match is the only thing ever replaced.
    replaced = {"torch_xla"} & {requirement_name(requirement) for requirement in plan.install}
    keep = tuple(f"{name}=={version}" for name, version in machine.packages.items() if name not in replaced)
    return replace(plan, keep=keep)


def after(machine: Machine, install: Iterable[str], changes: Mapping[str, str | None]) -> Machine:
    """The machine as it will be, as far as exact pins foretell it."""
    pinned = dict(
        requirement.split("==") for requirement in install if re.fullmatch(r"[\w-]+==.+", requirement)
    )
    env = {name: value for name, value in {**machine.env, **changes}.items() if value is not None}
    return replace(machine, packages={**machine.packages, **pinned}, env=env)


def _refuse(framework: str, cause: str, fix: str) -> KitError:
    return KitError(f"Cannot set {framework} up, and nothing was changed. {cause}\nFix: {fix}")


def _notes(framework: str, findings: Iterable[Finding], fatal: Iterable[str]) -> tuple[Finding, ...]:
    notes = tuple(findings)
    for finding in notes:
        if finding.level == "error" and finding.code in fatal:
            raise _refuse(framework, finding.cause, finding.fix)
    return notes


def _tpu_variables(machine: Machine) -> dict[str, str | None]:
    changes: dict[str, str | None] = {}
    # On Colab and Kaggle, asking the cloud metadata server can hang; a Cloud TPU VM has a real one.
    if machine.tpu and (machine.platform.name != "local" or machine.env.get("TPU_SKIP_MDS_QUERY")):
        needed = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": machine.tpu.accelerator_type}
        changes.update({name: value for name, value in needed.items() if not machine.env.get(name)})
    return changes


def _torch_plan(machine: Machine) -> Plan:
    needs_backend = machine.tpu is not None or machine.env.get("KIT_DEVICE", "").startswith("xla")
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
        if machine.platform.name == "kaggle":  # workers would inherit these in place of their own
            changes |= {
                name: None for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID") if name in machine.env
            }

    fatal = {"both-backends", "torch-tpu-mismatch", "torch-tpu-unsupported", "torch-tpu-libtpu"}
    if needs_backend:
        fatal |= {"xla-mismatch", "xla-python", "libtpu-mismatch"}
    pinned = all("==" in requirement for requirement in install)
    findings = [
        *(torch_packages.check(future) if pinned else ()),
        *cuda.check_torch(machine),
        *(finding for finding in variables.check_devices(future) if finding.code == "pjrt-device"),
    ]
    adds_xla = any(requirement.startswith("torch_xla") for requirement in install)
    return Plan(
        "torch",
        tuple(install),
        variables=changes,
        verify=("torch", "torch_xla") if adds_xla else ("torch",),
        optional=not needs_backend and "torch" in machine.packages,
        # torch loads TorchTPU, and torch_xla finds libtpu, only while being imported.
        restart=(bool(install) and "torch_xla" in machine.imported)
        or ("torch-tpu" in install and "torch" in machine.imported),
        notes=_notes("torch", findings, fatal),
    )


def _suits_rehearsal(machine: Machine) -> bool:
    """A laptop without a GPU gets torch_xla as its stand-in for a TPU, if a wheel matches."""
    return (
        machine.platform.name == "local"
        and machine.gpu_query.status == "missing"
        and machine.env.get("KIT_DEVICE", "auto") in ("", "auto")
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
        if not machine.tpu and machine.env.get("KIT_DEVICE", "").startswith("xla"):
            cause = "KIT_DEVICE asks for torch_xla, which cannot share an environment with TorchTPU."
            raise _refuse("torch", cause, fresh_runtime_fix(machine))
        return ["libtpu==0.0.50"] if machine.tpu and not versions.libtpu_version(machine) else []
    has_xla = "torch_xla" in machine.packages
    matches = has_xla and machine.minor("torch_xla") == machine.minor("torch")
    if not matches and (obstacle := versions.xla_obstacle(machine)):
        return [] if has_xla else _instead_of_xla(machine, obstacle)
    xla = versions.XLA_RELEASES.get(machine.minor("torch"))
    if xla is None:
        return []
    # torch was replaced under a matched torch_xla and libtpu: only putting it back mends that.
    built_for = versions.xla_for_libtpu(machine)
    if (
        not matches
        and machine.tpu
        and built_for
        and release(built_for.version)[:2] == machine.minor("torch_xla")
    ):
        return []
    install = [] if matches else [f"torch_xla=={xla.version}"]
    if machine.tpu and not versions.libtpu_version(machine):
        install.append(xla.libtpu_requirement(machine.python_minor))
    return install


def _instead_of_xla(machine: Machine, obstacle: str) -> list[str]:
    libtpu = versions.libtpu_version(machine)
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
        fix = "unset KIT_DEVICE  # or rehearse in a Linux container"
    elif xla.runs_on(machine.python_minor):
        fix = torch_packages.torch_fix(machine, xla.version, f"torch_xla=={xla.version}")
    else:
        fix = fresh_runtime_fix(machine)
    raise _refuse("torch", f"{obstacle}.", fix)


def _keras_plan(machine: Machine, framework: str) -> Plan:
    backend = "tensorflow" if framework == "tensorflow" else _keras_backend(machine)
    install = ["keras>=3.8"] if framework == "keras" and "keras" not in machine.packages else []
    if backend == "jax":
        install += _jax(machine)
    elif backend == "tensorflow" and not versions.has_tensorflow(machine):
        # The full distribution can seize a TPU, and only it has wheels for other processors.
        cpu_only = versions.has_xla_wheels(machine) and not machine.gpus
        install.append("tensorflow-cpu" if cpu_only else "tensorflow")

    changes = _tpu_variables(machine)
    if backend != keras_packages.keras_backend(machine) and framework == "keras":
        changes["KERAS_BACKEND"] = backend
    if keras_packages.keras_crashes_on_torch(after(machine, (), changes)):
        changes["KERAS_TORCH_DEVICE"] = "cpu"

    future = after(machine, (), changes)
    if framework == "tensorflow":
        present = future if not install else after(future, [f"{install[0]}==2"], {})
        findings = list(keras_packages.check_tensorflow(present))
    else:
        findings = [f for f in keras_packages.check_keras(future) if f.code != "keras-backend-missing"]
        if backend == "jax" and not install:
            findings += keras_packages.check_jax(future)
            findings += [f for f in variables.check_devices(future) if f.code == "jax-platforms"]
    return Plan(
        framework,
        tuple(install),
        variables=changes,
        verify=tuple(dict.fromkeys((backend, framework))),
        restart=machine.tpu is not None
        and (
            ("KERAS_BACKEND" in changes and "keras" in machine.imported)
            or bool(install and "jax" in machine.imported)
        ),
        notes=_notes(framework, findings, {"keras-2", "tensorflow-too-old", "jaxlib-mismatch"}),
    )


def _keras_backend(machine: Machine) -> str:
    current = keras_packages.keras_backend(machine)
    if keras_packages.keras_misses_tpu(machine):
        return "jax"
    asked_for_tensorflow = machine.env.get("KERAS_BACKEND") == "tensorflow"
    return current if keras_packages.has_backend(machine, current) or asked_for_tensorflow else "jax"


def _jax(machine: Machine) -> list[str]:
    jax, libtpu = machine.packages.get("jax"), versions.libtpu_version(machine)
    if not machine.tpu:
        return [] if jax else ["jax[cuda12]" if machine.gpus and machine.system == "linux" else "jax"]
    install = []
    if not libtpu:
        xla = versions.XLA_RELEASES.get(machine.minor("torch_xla"))
        if xla is None:
            return [f"jax[tpu]=={jax}" if jax else "jax[tpu]"]
        # JAX tolerates torch_xla's libtpu, but not the other way round.
        libtpu, install = xla.libtpu, [xla.libtpu_requirement(machine.python_minor)]
    if not jax:
        paired = versions.JAX_FOR_LIBTPU.get(release(libtpu)[:3])
        install.append(f"jax=={paired}" if paired else "jax[tpu]")  # libtpu is kept, so pip finds its jax
    return install
