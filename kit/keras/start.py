"""Import Keras with a suitable back end and set up its devices."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from kit._extras import require_extra
from kit.errors import KitError
from kit.keras.backend import BACKENDS, INSTALL, OLDEST, Backend, choose_backend
from kit.keras.runtime import Runtime
from kit.runtime.choice import asked_device, require_precision
from kit.runtime.gpu import find_gpus
from kit.runtime.packages import release

_NOTICE = re.compile(r"I\d{4} |WARNING: All log messages before absl|To enable the following instructions")


def setup(
    backend: str = "auto",
    *,
    device: str = "auto",
    precision: str = "auto",
    seed: int | Literal["auto"] | None = "auto",
) -> Runtime:
    """Import Keras and set it up for this machine's accelerator.

    Call this before anything imports Keras or TensorFlow or uses JAX, because Keras chooses its back end at
    import. Calling it again is safe. If the machine has a GPU that the back end cannot use, `setup` warns and
    selects the CPU.

    Args:
        backend: "jax", "tensorflow" or "auto". "auto" selects JAX on a TPU, and on a GPU if JAX has its CUDA
            plug-in. Otherwise it selects TensorFlow if that is installed. When both back ends can use the
            device, "auto" keeps the one that is already imported or named in `KERAS_BACKEND`.
        device: "cpu", "cuda", "tpu", "xla" or "auto". "xla" selects the TPU if there is one, and otherwise as
            many CPU devices as `CPU_NUM_DEVICES` says. "auto" follows `KIT_DEVICE` if it is set, and
            otherwise selects the best available device.
        precision: "fp32", "bf16", "fp16" or "auto". "bf16" and "fp16" are Keras's mixed precision policies.
            "auto" selects bf16 on a TPU and on Ampere or newer GPUs, fp16 on a T4 or V100, and fp32
            elsewhere. It keeps a global dtype policy that you have already set.
        seed: The seed for the random generators of Python, NumPy and Keras. "auto" uses the seed that you
            have just given to `keras.utils.set_random_seed`. Otherwise it repeats its last choice, which is 0
            at first. None leaves the generators unchanged.

    Returns:
        A `Runtime`, which trains, evaluates and predicts on the selected devices.

    Raises:
        ValueError: If `backend`, `device` or `precision` is not one of the values above.
        ModuleNotFoundError: If Keras, or JAX as the selected back end, is not installed.
        KitError: If the requested device is missing or cannot be started, Keras is already imported with
            another back end, TensorFlow is requested but not installed, the Keras version is not
            supported, or JAX has already started on a CPU where it computes wrong results.

    Example:
        >>> import kit
        >>> runtime = kit.keras.setup("jax", device="cpu")
        >>> runtime
        Keras on JAX, 1 CPU device (no accelerator), fp32
    """
    _check("backend", backend, ("auto", *BACKENDS))
    require_precision(precision)
    device = asked_device(device)
    _check("The device", device, ("auto", "cpu", "cuda", "tpu", "xla"))
    device = "gpu" if device == "cuda" else device

    backend = choose_backend(backend, device)
    require_extra("keras", "keras", backend)
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with _without_notices():
        import keras

        _check_version(keras.__version__)
        started = _start(backend, device)
        if seed is not None:
            from kit.keras import seeds

            seeds.apply(seed)
    if device == "auto" and started.kind == "cpu" and find_gpus():
        warnings.warn(
            f"This machine has a GPU, but {backend} cannot use it, so training will run on the CPU. Run "
            "kit.doctor() to find the cause.",
            stacklevel=2,
        )
    from kit.keras import augmentation, rehearsal  # noqa: F401  A saved model may hold that layer.
    from kit.keras.precision import set_policy, users_choice
    from kit.keras.resume import describing  # noqa: F401  `cross_validate` may meet a model.

    chosen = _fastest_precision(started) if precision == "auto" else precision
    if precision != "auto" or not users_choice():
        set_policy(chosen)
    rehearsal.begin_if_asked(started.kind)
    return Runtime(started, chosen, precision)


def _check_version(version: str) -> None:
    if release(version) < (3,):
        raise KitError(
            f"The kit needs Keras 3, not {version}. Run `pip install --upgrade keras`, then restart the "
            "session."
        )
    if release(version) < release(OLDEST):
        warnings.warn(
            f"The kit needs Keras {OLDEST} or later. Some features fail on Keras {version}. {INSTALL}",
            stacklevel=3,
        )


def _check(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(
            f"{name} is {value!r}, which kit.keras does not support. Choose one of: {', '.join(allowed)}."
        )


def _start(backend: str, device: str) -> Backend:
    if backend == "jax":
        from kit.keras.jax.backend import JaxBackend

        return JaxBackend(device)
    from kit.keras.tensorflow.backend import TensorFlowBackend

    return TensorFlowBackend(device)


def _fastest_precision(backend: Backend) -> str:
    if backend.kind == "tpu" or backend.capability >= 8:
        return "bf16"
    return "fp16" if backend.capability >= 7 else "fp32"


@contextmanager
def _without_notices() -> Iterator[None]:
    """Filter TensorFlow's start-up messages out of the process's standard error.

    Keras imports TensorFlow whenever it is installed. TensorFlow's C++ code then prints notices that look
    like errors, and no logging setting turns them off:
    https://github.com/tensorflow/tensorflow/issues/79029
    """
    with tempfile.TemporaryFile() as caught:
        original = os.dup(2)
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            caught.seek(0)
            lines = caught.read().decode(errors="replace").splitlines(keepends=True)
            if rest := "".join(line for line in lines if not _NOTICE.match(line)):
                sys.stderr.write(rest)
