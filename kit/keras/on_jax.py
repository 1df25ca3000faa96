"""Keras on JAX: one program over all devices, with `keras.distribution.DataParallel`."""

from __future__ import annotations

import inspect
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import jax
import keras
from jax.sharding import NamedSharding, PartitionSpec
from keras.src.backend import distribution_lib

from kit._signals import StepInterrupts
from kit.errors import KitError
from kit.keras.choice import RESTART
from kit.keras.engine import PHASES, ModelFunction, shadowed, stand_in_cores
from kit.runtime import xnnpack
from kit.runtime.tpu import find_tpu

# The lists of variables that each of Keras's step functions takes and returns.
_STATE = {
    "train": ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables"),
    "test": ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    "predict": ("trainable_variables", "non_trainable_variables"),
}
_interrupts = StepInterrupts()


class JaxEngine:
    def __init__(self, device: str) -> None:
        if is_faulty := xnnpack.is_faulty("jaxlib"):
            _switch_xnnpack_off()
        self._devices = _find_devices(device)
        first = self._devices[0]
        if is_faulty and first.platform == "cpu" and _keeps_stale_weights(first):
            warnings.warn(
                f"WRONG RESULTS: on this CPU, JAX {jax.__version__} goes on using the first step's weights, "
                "and it was started too early for the kit to prevent that. Restart the session, and call "
                "kit.keras.setup() before anything uses JAX.",
                RuntimeWarning,
                stacklevel=4,
            )
        self.kind: str = first.platform
        self.count = len(self._devices)
        self.capability = float(first.compute_capability) if _is_cuda(first) else 0.0
        self._distribution = None
        if self.count > 1:
            names = [f"{device.platform}:{device.id}" for device in self._devices]
            self._distribution = keras.distribution.DataParallel(devices=names)
            # Keras has no public hook here: version 3.13 lays every batch out like the first.
            distribution_lib.distribute_data_input = _place
        # Also outside scope(), so that a model loaded from a file lands on the devices.
        keras.distribution.set_distribution(self._distribution)

    @contextmanager
    def scope(self) -> Iterator[None]:
        before = keras.distribution.distribution()
        keras.distribution.set_distribution(self._distribution)
        try:
            with jax.default_device(None if self._devices[0] == jax.devices()[0] else self._devices[0]):
                yield
        finally:
            keras.distribution.set_distribution(before)

    def owns(self, model: Any, training: bool) -> bool:
        # On one device JAX moves a stray optimizer by itself.
        optimizer = getattr(model, "optimizer", None) if training and self._distribution else None
        variables = [*model.variables, *getattr(optimizer, "variables", ())]
        return all(variable.value.devices() == set(self._devices) for variable in variables)

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        with self.scope(), _Function.wrapping(model), _interrupts.between_steps(), ExitStack() as changes:
            if self._distribution:
                for name in (f"{phase}_step" for phase in PHASES):
                    changes.enter_context(shadowed(model, name, self._split_step(getattr(model, name))))
            try:
                yield
            finally:
                # Keras empties the variables while it loops, and a failed loop would leave them empty.
                (getattr(model, "state_sync", None) or model.jax_state_sync)()

    def build(self, model: Any, loader: Any) -> None:
        """On JAX, fit has built everything before its callbacks begin."""

    def batches_per_item(self, loader: Any) -> int:
        # Keras 3.16 stacks the batches of a group of steps, and 3.13 does not.
        is_stacked = "super_batch" in inspect.signature(loader.data_adapter.get_jax_iterator).parameters
        return int(loader.steps_per_execution) if is_stacked else 1

    def _split_step(self, step: Any) -> Any:
        """Inside a compiled step XLA can split rows unevenly: it pads and masks, which is exact."""
        distribution: Any = self._distribution

        def split(batch: Any) -> Any:
            if not isinstance(batch, jax.core.Tracer) or not batch.shape or batch.shape[0] < 2:
                return batch
            layout = distribution.get_data_layout(batch.shape).backend_layout
            return jax.lax.with_sharding_constraint(batch, layout)

        return lambda state, batch: step(state, jax.tree.map(split, batch))


def _is_cuda(device: Any) -> bool:
    return "cuda" in device.client.platform_version.lower()


def _is_on_several_cpus() -> bool:
    distribution = keras.distribution.distribution()
    return distribution is not None and distribution.device_mesh.devices.flat[0].startswith("cpu")


def _switch_xnnpack_off() -> None:
    from jax.extend.backend import get_compile_options

    with xnnpack.switched_off():
        get_compile_options(1, 1)  # makes XLA read its flags, and starts no device


def _keeps_stale_weights(device: Any) -> bool:
    """Each of two steps should multiply the weights by 785."""
    step = jax.jit(lambda x, weights: weights + (x @ weights).mean(), donate_argnums=1)
    x, weights = (jax.numpy.ones(shape, "float32", device=device) for shape in ((128, 784), (784, 512)))
    return float(step(x, step(x, weights))[0, 0]) < 785**2 / 2


def _find_devices(device: str) -> list[Any]:
    if device in ("auto", "xla") and find_tpu():
        device = "tpu"
    if device == "auto":
        return list(jax.local_devices())
    if device == "cpu":
        return list(jax.local_devices(backend="cpu")[:1])
    if device == "xla":
        return _cpu_cores(stand_in_cores())
    if device == "tpu" and not find_tpu():
        raise KitError("A TPU was asked for, but this machine has none. Select a TPU runtime.")
    try:
        return list(jax.local_devices(backend=device))
    except RuntimeError as error:
        raise KitError(
            f"JAX cannot use the {device.upper()}: {error}\n"
            'kit.doctor() looks for the cause, and kit.keras.setup(device="cpu") goes on without it.'
        ) from error


def _cpu_cores(wanted: int | None) -> list[Any]:
    if wanted:
        if wanted > 1:
            # A collective blocks a thread for each device, and by default XLA has none to spare.
            os.environ.setdefault("PJRT_NPROC", str(max(2 * wanted, os.cpu_count() or 1)))
        with suppress(RuntimeError):  # JAX has started, perhaps with enough devices
            jax.config.update("jax_num_cpu_devices", wanted)
    devices = jax.local_devices(backend="cpu")
    if wanted and len(devices) < wanted:
        raise KitError(f"JAX has already started with {len(devices)} CPU devices, not {wanted}. {RESTART}")
    return list(devices[:wanted])


def _place(batch: Any, layout: Any, batch_dim_name: str | None = None) -> Any:
    """Split a batch over the devices, or give each a copy where its rows do not divide evenly."""
    sharding = getattr(layout, "backend_layout", layout)
    try:
        sharding.shard_shape(batch.shape)
    except ValueError:
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(batch, sharding)


class _Function(ModelFunction):
    """Keeps the model's record of its variables true at every moment, where Keras updates it later."""

    def __call__(self, state: Any, batches: Iterator[Any]) -> Any:
        # A step consumes the weights that it is given. An interrupt in between would lose old and new.
        with _interrupts.held():
            self._record(state)
            outputs, state = self.compiled(tuple(map(list, state)), batches)
            self._record(state)
        if _is_on_several_cpus():
            # Queued steps take the threads that the running one's collectives wait for, and XLA aborts.
            jax.block_until_ready((outputs, state))
        # Keras searches lists for layers each time it stores them, which it does at every step.
        return outputs, tuple(map(deque, state))

    def _record(self, state: Any) -> None:
        vars(self.model)["_jax_state"] = dict(zip(_STATE[self.phase], state, strict=True))
