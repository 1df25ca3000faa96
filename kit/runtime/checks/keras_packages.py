"""Check that Keras, JAX and TensorFlow are compatible with each other and with the accelerator."""

from __future__ import annotations

from collections.abc import Iterator

from kit.runtime import versions
from kit.runtime.findings import Diagnosis, pip_fix, setup_fix, variable_fix
from kit.runtime.machine import Machine
from kit.runtime.packages import release


def check(machine: Machine) -> Iterator[Diagnosis]:
    yield from check_jax(machine)
    yield from check_tensorflow(machine)
    yield from check_keras(machine)


def check_jax(machine: Machine) -> Iterator[Diagnosis]:
    jax, jaxlib = machine.packages.get("jax"), machine.packages.get("jaxlib")
    if jax is None:
        return
    if machine.minor("jaxlib") != machine.minor("jax") or release(jaxlib or "") > release(jax):
        cause = (
            f"jax {jax} needs a jaxlib of the same release, but the installed jaxlib is {jaxlib or 'none'}."
        )
        yield Diagnosis("error", "jaxlib-mismatch", cause, pip_fix(machine, f"jax=={jax}", f"jaxlib<={jax}"))
    if machine.tpu and not versions.libtpu_version(machine):
        cause = "jax cannot reach the TPU without libtpu, and would run on the CPU."
        yield Diagnosis("error", "jax-libtpu-missing", cause, setup_fix(machine, "keras"))


def check_tensorflow(machine: Machine) -> Iterator[Diagnosis]:
    packages = machine.packages
    builds = tuple(name for name in versions.TENSORFLOWS if name in packages)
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
        return versions.has_tensorflow(machine)
    return backend in machine.packages or backend not in ("jax", "torch")


def check_keras(machine: Machine) -> Iterator[Diagnosis]:
    keras, backend = machine.packages.get("keras"), keras_backend(machine)
    if keras is None:
        return
    tensorflow = next((name for name in versions.TENSORFLOWS if name in machine.packages), None)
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
