"""Import Keras with the right back end, on the right devices."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from kit._extras import require_extra
from kit.errors import KitError
from kit.keras.choice import BACKENDS, choose_backend
from kit.keras.engine import Engine
from kit.keras.runtime import POLICIES, Runtime
from kit.runtime.choice import asked_device
from kit.runtime.gpu import find_gpus
from kit.runtime.packages import release

OLDEST, NEWEST = "3.12", "3.16"  # The tests run on both.
_NOTICE = re.compile(r"I\d{4} |WARNING: All log messages before absl|To enable the following instructions")


def setup(
    backend: str = "auto", *, device: str = "auto", precision: str = "auto", seed: int | None = 0
) -> Runtime:
    """Set Keras up for this machine's accelerator. Call it before importing keras; repeating it is safe.

    backend: "jax" or "tensorflow". "auto" takes JAX on a TPU or GPU that it reaches, else TensorFlow.
    device: "cpu", "cuda", "tpu", or "xla" (the TPU, else CPU devices in its place). "auto" reads KIT_DEVICE.
    precision: "fp32", "bf16" or "fp16". "auto" mixes precisions on a TPU or GPU that gains by it.
    seed: for Python, NumPy and Keras. None leaves their generators alone.
    """
    _check("backend", backend, ("auto", *BACKENDS))
    _check("precision", precision, ("auto", *POLICIES))
    device = asked_device(device)
    _check("The device", device, ("auto", "cpu", "cuda", "tpu", "xla"))
    device = "gpu" if device == "cuda" else device

    backend = choose_backend(backend, device)
    require_extra("keras", "keras", backend)
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with _without_notices():
        import keras

        if release(keras.__version__) < (3,):
            raise KitError(f"The kit needs Keras 3, not {keras.__version__}. Upgrade it, then restart.")
        _require_hooks(keras.__version__)
        engine = _engine(backend, device)
        if seed is not None:
            keras.utils.set_random_seed(seed)
    if device == "auto" and engine.kind == "cpu" and find_gpus():
        warnings.warn(
            f"This machine has a GPU, but {backend} cannot use it, so training runs on the CPU. "
            "kit.doctor() looks for the cause.",
            stacklevel=2,
        )
    from kit.keras import augmentation, rehearsal  # noqa: F401  A saved model may hold that layer.
    from kit.keras.precision import choose, users_choice

    keeps_users = precision == "auto" and users_choice()
    precision = _fastest_precision(engine) if precision == "auto" else precision
    if not keeps_users:
        choose(precision)
    rehearsal.begin_if_asked(engine.kind)
    return Runtime(backend, engine, precision)


def _require_hooks(version: str) -> None:
    from kit.keras import private

    cure = f'Run `pip install "keras>={OLDEST},<={NEWEST}.99"`, and restart the session.'
    if lacking := private.missing():
        raise KitError(
            f"Keras {version} lacks parts that the kit relies on: {', '.join(lacking)}. The kit works with "
            f"Keras {OLDEST} to {NEWEST}. {cure}"
        )
    if release(version) < release(OLDEST):
        warnings.warn(
            f"The kit needs Keras {OLDEST} or later, and parts fail on {version}. {cure}", stacklevel=3
        )


def _check(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}. For Keras choose one of: {', '.join(allowed)}.")


def _engine(backend: str, device: str) -> Engine:
    if backend == "jax":
        from kit.keras.on_jax import JaxEngine

        return JaxEngine(device)
    from kit.keras.on_tensorflow import TensorFlowEngine

    return TensorFlowEngine(device)


def _fastest_precision(engine: Engine) -> str:
    if engine.kind == "tpu" or engine.capability >= 8:
        return "bf16"
    return "fp16" if engine.capability >= 7 else "fp32"


@contextmanager
def _without_notices() -> Iterator[None]:
    """Keras imports TensorFlow wherever it is installed, whose C++ greetings read like errors.

    No setting silences them, so they are sifted out of the process's standard error.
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
