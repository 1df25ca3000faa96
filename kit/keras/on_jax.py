"""Keras on JAX: one program over all devices, with `keras.distribution.DataParallel`."""

from __future__ import annotations

import inspect
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kit._signals import StepInterrupts
from kit.errors import KitError
from kit.keras import private, rows, sharding
from kit.keras.choice import RESTART
from kit.keras.engine import PHASES, ModelFunction, stand_in_cores
from kit.keras.labels import LabelCheck
from kit.keras.patches import reroute, shadowed
from kit.runtime import xnnpack
from kit.runtime.tpu import find_tpu

# The lists of variables that each of Keras's step functions takes and returns.
_STATE = {
    "train": ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables"),
    "test": ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    "predict": ("trainable_variables", "non_trainable_variables"),
}
_interrupts = StepInterrupts()


class DataParallel(keras.distribution.DataParallel):
    """Its class tells the kit's distribution from a user's."""


class JaxEngine:
    latest: JaxEngine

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
        self._distribution = self._sharded = None
        if self.count > 1:
            names = [f"{device.platform}:{device.id}" for device in self._devices]
            self._distribution = DataParallel(devices=names)
            self._sharded = sharding.Sharded(self._distribution.device_mesh)
            private.place_batches_with(_place)
        # Also outside scope(), so that a model loaded from a file lands on the devices.
        keras.distribution.set_distribution(_users_distribution() or self._distribution)
        _keep_tensorflow_on_the_cpu()
        JaxEngine.latest = self
        _take_single_batches()

    @contextmanager
    def scope(self, shard_weights: bool = False) -> Iterator[None]:
        before, users = keras.distribution.distribution(), _users_distribution()
        if users and (shard_weights or not self._fits(users)):
            theirs = f"Your own keras.distribution.{type(users).__name__}"
            clash = (
                "shard_weights=True" if shard_weights else f"the runtime's {self.count} {self.kind.upper()}s"
            )
            raise KitError(
                f"{theirs}, over {users.device_mesh.devices.size} devices, conflicts with {clash}. Keep one "
                "of the two. keras.distribution.set_distribution(None) removes yours."
            )
        is_sharded = shard_weights or (self._sharded and isinstance(before, sharding.Sharded))
        keras.distribution.set_distribution(users or (self._sharded if is_sharded else self._distribution))
        try:
            with jax.default_device(None if self._devices[0] == jax.devices()[0] else self._devices[0]):
                yield
        finally:
            keras.distribution.set_distribution(before)

    def _fits(self, distribution: Any) -> bool:
        return set(distribution.device_mesh.backend_mesh.devices.flat) == set(self._devices)

    def owns(self, model: Any, training: bool) -> bool:
        # On one device JAX moves a stray optimizer by itself.
        optimizer = getattr(model, "optimizer", None) if training and self._distribution else None
        variables = [*model.variables, *getattr(optimizer, "variables", ())]
        devices = set(self._devices)
        return all(variable.value.devices() == devices for variable in variables)

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        with self._stepping(model), private.on_new_loaders(rows.take_over):
            yield

    @contextmanager
    def _stepping(self, model: Any) -> Iterator[None]:
        is_sharded, labels = sharding.is_sharded(model), LabelCheck.of(model)
        if is_sharded:
            sharding.warn_of_whole_weights(model)
        with ExitStack() as changes:
            changes.enter_context(self.scope(is_sharded and not _users_distribution()))
            for change in (_Function.wrapping(model), _interrupts.between_steps(), labels.reading(model)):
                changes.enter_context(change)
            for phase in PHASES:
                step = getattr(model, f"{phase}_step")
                whole = partial(_step, step, None if phase == "predict" else labels, is_sharded)
                changes.enter_context(shadowed(model, f"{phase}_step", whole))
            try:
                yield
            finally:
                private.return_state(model)  # A failed loop would leave the variables empty.

    def on_batch(self, method: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
        """`Model.train_on_batch` and its like, for a model on these devices."""
        users = _users_distribution()
        if (users and not self._fits(users)) or not self.owns(model, method.__name__ == "train_on_batch"):
            return method(model, *arguments, **options)
        given = inspect.signature(method).bind(model, *arguments, **options).arguments
        with self._stepping(model):
            if given.get("y") is not None:
                weights = given.get("sample_weight")
                if weights is None and given.get("class_weight"):
                    weights = np.ones(len(given["y"]))
                LabelCheck.of(model).see((given["x"], given["y"], weights))
            return method(model, *arguments, **options)

    def build(self, model: Any, loader: Any) -> None:
        """On JAX, fit has built everything before its callbacks begin."""

    def batches_per_item(self, loader: Any) -> int:
        return int(loader.steps_per_execution) if private.stacks_batches() else 1


@cache
def _take_single_batches() -> None:
    for phase in PHASES:
        reroute(
            keras.Model,
            f"{phase}_on_batch",
            lambda *given, **named: JaxEngine.latest.on_batch(*given, **named),
        )


def _step(step: Any, labels: LabelCheck | None, is_sharded: bool, state: Any, batch: Any) -> Any:
    """Runs when a step is traced."""
    batch = jax.tree.map(_split, batch)
    with ExitStack() as changes:
        if labels:
            changes.enter_context(labels.learning_from(batch))
        if is_sharded:
            changes.enter_context(sharding.outputs_by_rows(len(jax.tree.leaves(batch)[0]), _split))
        return step(state, batch)


def _split(rows: Any) -> Any:
    """Inside a compiled step XLA can split rows unevenly: it pads and masks, which is exact."""
    distribution = keras.distribution.distribution()
    if not distribution or not isinstance(rows, jax.core.Tracer) or not rows.shape or rows.shape[0] < 2:
        return rows
    return jax.lax.with_sharding_constraint(rows, distribution.get_data_layout(rows.shape).backend_layout)


def _users_distribution() -> Any:
    distribution = keras.distribution.distribution()
    return None if isinstance(distribution, DataParallel | sharding.Sharded) else distribution


def _keep_tensorflow_on_the_cpu() -> None:
    """Its first operation, even in tf.data, would claim the chip or most of the GPU's memory."""
    try:
        import tensorflow as tf  # Keras imports it too.
    except ImportError:
        return
    cpus = tf.config.list_physical_devices("CPU")
    if tf.config.get_visible_devices() == cpus:
        return
    try:
        tf.config.set_visible_devices(cpus)
    except RuntimeError:
        warnings.warn(
            f"TensorFlow has already claimed the accelerator that JAX needs. {RESTART}", stacklevel=5
        )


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


def _place(part: Any, layout: Any) -> Any:
    """Split a part of a batch over the devices, or give each a copy where its rows do not divide evenly."""
    if part is None:
        return None
    placing = getattr(layout, "backend_layout", layout)
    try:
        placing.shard_shape(part.shape)
    except ValueError:
        placing = NamedSharding(placing.mesh, PartitionSpec())
    return jax.device_put(part, placing)


class _Function(ModelFunction):
    """Keeps the model's record of its variables true at every moment, where Keras updates it later."""

    def __init__(self, model: Any, phase: str) -> None:
        super().__init__(model, phase)
        self._trainable = tuple(map(id, model.trainable_variables))
        self._others: dict[tuple[int, ...], Any] = {}
        self._waits = _is_on_several_cpus()

    def refresh(self) -> None:
        """On several devices a function fits one set of trainable variables, and a GAN changes the set."""
        trainable = tuple(map(id, self.model.trainable_variables))
        if trainable != self._trainable:
            self._others[self._trainable], self._trainable = self.compiled, trainable
            self.compiled = self._others.get(trainable) or self._make()

    def __call__(self, state: Any, batches: Iterator[Any]) -> Any:
        # A step consumes the weights that it is given. An interrupt in between would lose old and new.
        with _interrupts.held():
            self._record(state)
            outputs, state = self.compiled(tuple(map(list, state)), batches)
            self._record(state)
        if self._waits:
            # Queued steps take the threads that the running one's collectives wait for, and XLA aborts.
            jax.block_until_ready((outputs, state))
        # Keras searches lists for layers each time it stores them, which it does at every step.
        return outputs, tuple(map(deque, state))

    def _record(self, state: Any) -> None:
        private.record_state(self.model, dict(zip(_STATE[self.phase], state, strict=True)))
