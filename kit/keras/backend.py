"""What a Keras back end provides, and which one to use.

Keras selects its back end once, at import, so this module must not import Keras:
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/__init__.py
"""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any, Protocol

from kit.errors import KitError
from kit.runtime.gpu import find_gpus
from kit.runtime.packages import installed_version
from kit.runtime.tpu import find_tpu

BACKENDS = ("jax", "tensorflow")
OLDEST, NEWEST = "3.12", "3.16"  # The tests run on both of these Keras versions.
INSTALL = f'Run `pip install "keras>={OLDEST},<={NEWEST}.99"`, and restart the session.'
RESTART = "Restart the session, and call kit.keras.setup() before anything imports keras or tensorflow."


class Backend(Protocol):
    name: str  # One of BACKENDS.
    kind: str  # "cpu", "gpu" or "tpu"
    count: int
    capability: float  # The compute capability of a GPU, or 0 for other devices.
    is_remote: bool  # Whether the devices belong to another host.

    def scope(self, shard_weights: bool = False) -> AbstractContextManager[Any]:
        """Variables created in this block are placed on the devices."""

    def owns(self, model: Any, training: bool) -> bool:
        """Return whether the model's variables are on these devices. `training` adds the optimizer's."""

    def running(self, model: Any) -> AbstractContextManager[Any]:
        """In this block, the model's fit, evaluate and predict give exact results for any batch size."""

    def build(self, model: Any, loader: Any) -> None:
        """Create the variables that fit would create in its first step. `loader` is fit's EpochIterator."""


def choose_backend(backend: str, device: str) -> str:
    """Resolve "auto" to a back end. Raise KitError if this process cannot use the chosen one."""
    loaded = _loaded_backend()
    if backend == "auto":
        backend = _needed_by(device) or (loaded if loaded in BACKENDS else None) or _preferred(device)
    if loaded not in (None, backend):
        raise KitError(
            f"Keras is already imported with the {loaded} back end and cannot switch to {backend}. {RESTART}"
        )
    if backend == "tensorflow" and find_spec(backend) is None:
        raise KitError('tensorflow is not installed. kit.setup("tensorflow") installs it.')
    return backend


def remote_tpu() -> str | None:
    return os.environ.get("COLAB_TPU_ADDR", "").strip().removeprefix("grpc://") or None


def simulated_cores() -> int | None:
    """Return `CPU_NUM_DEVICES`, the number of CPU devices that simulate TPU cores, or None if it is unset."""
    value = os.environ.get("CPU_NUM_DEVICES")
    if value and not (value.isdecimal() and int(value) > 0):
        raise KitError(f"CPU_NUM_DEVICES is {value!r}. Set it to a number of devices, such as 8.")
    return int(value) if value else None


def _loaded_backend() -> str | None:
    keras = sys.modules.get("keras")
    return None if keras is None else str(keras.backend.backend())


def _needed_by(device: str) -> str | None:
    """Return the only back end that can use the device, or None if both can."""
    if device in ("cpu", "gpu"):
        return None
    if find_tpu():
        return None if installed_version("tensorflow-tpu") else "jax"
    if device == "xla":
        return "jax"
    return "tensorflow" if remote_tpu() else None


def _preferred(device: str) -> str:
    if (asked := os.environ.get("KERAS_BACKEND")) in BACKENDS:
        return str(asked)
    if find_spec("tensorflow") is None:
        return "jax"
    if find_spec("jax") is None:
        return "tensorflow"
    if device != "cpu":
        jax_has_cuda = any(installed_version(f"jax-cuda{major}-plugin") for major in (12, 13))
        if os.environ.get("JAX_NUM_CPU_DEVICES") or find_tpu() or (jax_has_cuda and find_gpus()):
            return "jax"
    return "tensorflow"  # On a CPU, its convolutions are about three times as fast as JAX's.
