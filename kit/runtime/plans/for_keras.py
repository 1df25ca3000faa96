"""What Keras or TensorFlow lacks on a machine."""

from __future__ import annotations

from kit.runtime import versions
from kit.runtime.checks import keras_packages, variables
from kit.runtime.machine import Machine
from kit.runtime.packages import release
from kit.runtime.plans.plan import Plan, after, notes_or_refusal, tpu_variables


def keras_plan(machine: Machine, framework: str) -> Plan:
    backend = "tensorflow" if framework == "tensorflow" else _keras_backend(machine)
    install = ["keras>=3.12"] if framework == "keras" and "keras" not in machine.packages else []
    if backend == "jax":
        install += _jax(machine)
    elif backend == "tensorflow" and not versions.has_tensorflow(machine):
        # The full distribution can seize a TPU, and only it has wheels for other processors.
        cpu_only = versions.has_xla_wheels(machine) and not machine.gpus
        install.append("tensorflow-cpu" if cpu_only else "tensorflow")

    changes = tpu_variables(machine)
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
        notes=notes_or_refusal(framework, findings, {"keras-2", "tensorflow-too-old", "jaxlib-mismatch"}),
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
