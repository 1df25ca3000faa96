"""Run Keras on JAX as one program across all devices, using `keras.distribution.DataParallel`."""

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
from kit.data.search import cache_folder
from kit.errors import KitError
from kit.keras import private
from kit.keras.backend import RESTART, simulated_cores
from kit.keras.hooks import PHASES, ModelFunction, overridden, sync_variables, wrap_method
from kit.keras.jax import sharding
from kit.keras.jax.labels import LabelCheck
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
    """A subclass that lets the kit tell its own distribution from one that the user has set."""


class JaxBackend:
    name = "jax"
    is_remote = False
    latest: JaxBackend

    def __init__(self, device: str) -> None:
        if is_faulty := xnnpack.is_faulty("jaxlib"):
            _switch_xnnpack_off()
        _keep_compiled_programs()
        self._devices = _find_devices(device)
        first = self._devices[0]
        if is_faulty and first.platform == "cpu" and _keeps_stale_weights(first):
            raise KitError(
                f"On this CPU, a bug in JAX {jax.__version__} would make every training step use the weights "
                "of the first step. The kit cannot prevent this, because JAX has already started. Restart "
                "the session, and call kit.keras.setup() before anything uses JAX."
            )
        self.kind: str = first.platform
        self.count = len(self._devices)
        self.capability = float(first.compute_capability) if _is_cuda(first) else 0.0
        self._distribution = self._sharded = None
        if self.count > 1:
            names = [f"{device.platform}:{device.id}" for device in self._devices]
            self._distribution = DataParallel(devices=names)
            self._sharded = sharding.Sharded(self._distribution.device_mesh)
            # The distribution below also applies to a plain `model.fit`, so this patch has to last. Its
            # public `get_data_layout` cannot do the job: Keras 3.13 asks it only about the first batch.
            if not private.JAX_DEVICES.missing:
                private.place_batches_with(_place)
        # Set it outside scope() too, so that a model loaded from a file is placed on the devices.
        keras.distribution.set_distribution(_users_distribution() or self._distribution)
        _keep_tensorflow_on_the_cpu()
        JaxBackend.latest = self
        _wrap_batch_methods()
        _track_recurrent_states()

    @contextmanager
    def scope(self, shard_weights: bool = False) -> Iterator[None]:
        before, users = keras.distribution.distribution(), _users_distribution()
        if users and (shard_weights or not self._fits(users)):
            theirs = f"Your own keras.distribution.{type(users).__name__}"
            clash = (
                "shard_weights=True" if shard_weights else f"the runtime's {self.count} {self.kind.upper()}s"
            )
            raise KitError(
                f"{theirs}, over {users.device_mesh.devices.size} devices, conflicts with {clash}. Use only "
                "one of them. To remove yours, call keras.distribution.set_distribution(None)."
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
        # With a single device, JAX moves the optimizer's variables there automatically.
        optimizer = getattr(model, "optimizer", None) if training and self._distribution else None
        variables = [*model.variables, *getattr(optimizer, "variables", ())]
        devices = set(self._devices)
        return all(variable.value.devices() == devices for variable in variables)

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        private.RUNNING.require()
        if self._distribution:
            private.JAX_DEVICES.require()
        is_sharded, labels = sharding.is_sharded(model), LabelCheck.of(model)
        if is_sharded:
            sharding.warn_of_whole_weights(model)
        with ExitStack() as changes:
            changes.enter_context(self.scope(is_sharded and not _users_distribution()))
            changes.enter_context(_Function.wrapping(model))
            changes.enter_context(_interrupts.between_steps())
            changes.enter_context(labels.reading(model))
            for phase in PHASES:
                step = getattr(model, f"{phase}_step")
                whole = partial(_step, step, None if phase == "predict" else labels, is_sharded)
                changes.enter_context(overridden(model, f"{phase}_step", whole))
            try:
                yield
            finally:
                # Keras empties the variables while it loops (`_purge_model_variables`), and does not refill
                # them if evaluate or predict fails:
                # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/jax/trainer.py
                sync_variables(model)

    def on_batch(self, method: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
        """Run `train_on_batch`, `test_on_batch` or `predict_on_batch` so that it accepts any batch size."""
        users = _users_distribution()
        if (users and not self._fits(users)) or not self.owns(model, method.__name__ == "train_on_batch"):
            return method(model, *arguments, **options)
        given = inspect.signature(method).bind(model, *arguments, **options).arguments
        with self.running(model):
            if given.get("y") is not None:
                weights = given.get("sample_weight")
                if weights is None and given.get("class_weight"):
                    weights = np.ones(len(given["y"]))
                LabelCheck.of(model).check((given["x"], given["y"], weights))
            if method.__name__ == "predict_on_batch" and (distribution := keras.distribution.distribution()):
                # Keras does not place this batch, and JAX 0.11 refuses the layout that XLA then chooses for
                # 14 rows on 8 devices. See `predict_on_batch` in the file that `_Function` links to.
                return method(model, jax.tree.map(partial(_placed_rows, distribution), given["x"]))
            return method(model, *arguments, **options)

    def build(self, model: Any, loader: Any) -> None:
        """Do nothing. On JAX, fit builds all variables before it calls the callbacks."""


@cache
def _track_recurrent_states() -> None:
    """Count the state of a stateful layer among its `variables`, which are all that a step keeps.

    `RNN._create_state_variables` hides it. It stays out of `weights`, so that saved models do not change:
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/layers/rnn/rnn.py
    """
    tracked = keras.layers.RNN.variables.fget

    def variables(layer: Any) -> list[Any]:
        found = [*tracked(layer), *keras.tree.flatten(layer.states)]
        return list({id(each): each for each in found if each is not None}.values())

    keras.layers.RNN.variables = property(variables)


@cache
def _wrap_batch_methods() -> None:
    # The user calls these methods on the model itself, which the runtime may never have seen, and Keras has
    # no hook for new models. So only the class can be patched.
    for phase in PHASES:
        wrap_method(
            keras.Model,
            f"{phase}_on_batch",
            lambda *given, **named: JaxBackend.latest.on_batch(*given, **named),
        )


def _step(step: Any, labels: LabelCheck | None, is_sharded: bool, state: Any, batch: Any) -> Any:
    """Wrap a model's step function. This code runs only while JAX traces the step."""
    batch = jax.tree.map(_split, batch)
    with ExitStack() as changes:
        if labels:
            changes.enter_context(labels.tracing(batch))
        if is_sharded:
            changes.enter_context(sharding.outputs_by_rows(len(jax.tree.leaves(batch)[0]), _split))
        return step(state, batch)


def _split(rows: Any) -> Any:
    """Split an array by examples inside a compiled step, where XLA handles uneven splits exactly."""
    distribution = keras.distribution.distribution()
    if not distribution or not isinstance(rows, jax.core.Tracer) or not rows.shape or rows.shape[0] < 2:
        return rows
    return jax.lax.with_sharding_constraint(rows, distribution.get_data_layout(rows.shape).backend_layout)


def _users_distribution() -> Any:
    distribution = keras.distribution.distribution()
    return None if isinstance(distribution, DataParallel | sharding.Sharded) else distribution


def _keep_tensorflow_on_the_cpu() -> None:
    """Hide the accelerator from TensorFlow.

    Otherwise TensorFlow's first operation, even in tf.data, would take the TPU or most of the GPU's memory:
    https://github.com/jax-ml/jax/blob/jax-v0.7.2/docs/gpu_memory_allocation.rst
    """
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
        warnings.warn(f"TensorFlow is already using the accelerator that JAX needs. {RESTART}", stacklevel=5)


def _keep_compiled_programs() -> None:
    """Turn on JAX's cache on the local disk, so that a restarted kernel does not compile again."""
    if jax.config.jax_compilation_cache_dir is None:
        with suppress(OSError):  # Without a writable folder, JAX would warn at every compilation.
            (folder := cache_folder() / "jax").mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))


def _is_cuda(device: Any) -> bool:
    return "cuda" in device.client.platform_version.lower()


def _is_on_several_cpus() -> bool:
    distribution = keras.distribution.distribution()
    return distribution is not None and distribution.device_mesh.devices.flat[0].startswith("cpu")


def _switch_xnnpack_off() -> None:
    """Avoid the XLA bug that `kit.runtime.xnnpack` describes."""
    from jax.extend.backend import get_compile_options

    with xnnpack.switched_off():
        get_compile_options(1, 1)  # This makes XLA read its flags without starting a device.


def _keeps_stale_weights(device: Any) -> bool:
    """Test for the XNNPACK bug. Without the bug, each of these two steps multiplies the weights by 785."""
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
        return _cpu_cores(simulated_cores())
    if device == "tpu" and not find_tpu():
        raise KitError("A TPU was requested, but this machine has none. Select a TPU runtime.")
    try:
        return list(jax.local_devices(backend=device))
    except RuntimeError as error:
        raise KitError(
            f"JAX cannot use the {device.upper()}: {error}\n"
            'Run kit.doctor() to find the cause, or call kit.keras.setup(device="cpu") to train on the CPU.'
        ) from error


def _cpu_cores(wanted: int | None) -> list[Any]:
    if wanted:
        if wanted > 1:
            # A collective blocks one thread for each device until all of them arrive, so XLA needs a larger
            # thread pool than its default. See `InProcessCommunicator::AllReduce`:
            # https://github.com/openxla/xla/blob/057c29b47c9d132e620384a73a12eabe2552b1fc/xla/backends/cpu/collectives/in_process_communicator.cc
            os.environ.setdefault("PJRT_NPROC", str(max(2 * wanted, os.cpu_count() or 1)))
        with suppress(RuntimeError):  # JAX has already started, possibly with enough devices.
            jax.config.update("jax_num_cpu_devices", wanted)
    devices = jax.local_devices(backend="cpu")
    if wanted and len(devices) < wanted:
        raise KitError(f"JAX has already started with {len(devices)} CPU devices, not {wanted}. {RESTART}")
    return list(devices[:wanted])


def _placed_rows(distribution: Any, rows: Any) -> Any:
    is_array = isinstance(rows, np.ndarray) and rows.ndim
    return _place(rows, distribution.get_data_layout(rows.shape)) if is_array else rows


def _place(part: Any, layout: Any) -> Any:
    """Split one array of a batch across the devices, or copy it to each device if it does not divide evenly.

    Keras's `distribute_data_input` always splits, and JAX rejects an uneven split (`_common_shard_shape`):
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/jax/distribution_lib.py
    https://github.com/jax-ml/jax/blob/jax-v0.7.2/jax/_src/sharding.py
    """
    if part is None:
        return None
    placing = getattr(layout, "backend_layout", layout)
    try:
        placing.shard_shape(part.shape)
    except ValueError:
        placing = NamedSharding(placing.mesh, PartitionSpec())
    return jax.device_put(part, placing)


class _Function(ModelFunction):
    """A step function that keeps the model's `_jax_state` valid at all times, even after an interrupt.

    Keras's step functions donate the arrays that they are given, and Keras records the new arrays only later,
    in the loop of `fit`:
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/jax/trainer.py
    """

    def __init__(self, model: Any, phase: str) -> None:
        super().__init__(model, phase)
        self._trainable = tuple(map(id, model.trainable_variables))
        self._others: dict[tuple[int, ...], Any] = {}
        self._waits = _is_on_several_cpus()
        self._is_stateful = bool(private.recurrent_states(model))

    def refresh(self) -> None:
        """Switch to another compiled function if the trainable variables have changed, as they do in a GAN.

        On several devices, Keras compiles the function for one fixed list of variables (`out_shardings` in
        `make_train_function`).
        """
        trainable = tuple(map(id, self.model.trainable_variables))
        if trainable != self._trainable:
            self._others[self._trainable], self._trainable = self.compiled, trainable
            self.compiled = self._others.get(trainable) or self._make()

    def __call__(self, state: Any, batches: Iterator[Any]) -> Any:
        # The step deletes the old weights. An interrupt before the new ones are recorded would lose both.
        with _interrupts.held():
            self._record(state)
            outputs, state = self.compiled(tuple(map(list, state)), batches)
            self._record(state)
        if self._is_stateful:
            # A callback may reset a layer's state after any batch. Keras now reads the variables again.
            sync_variables(self.model)
        if self._waits:
            # Queued steps would occupy the threads that the running step's collectives need, and XLA would
            # abort. See the link in `_cpu_cores`.
            jax.block_until_ready((outputs, state))
        # Keras stores the state in an attribute at every step, and scans any list in it for layers. It does
        # not scan a deque, which saves that time (`Tracker.track`):
        # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/utils/tracking.py
        return outputs, tuple(map(deque, state))

    def _record(self, state: Any) -> None:
        private.record_state(self.model, dict(zip(_STATE[self.phase], state, strict=True)))
