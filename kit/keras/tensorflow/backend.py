"""Run Keras on TensorFlow with the default strategy, MirroredStrategy or TPUStrategy."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import keras
import tensorflow as tf

from kit.errors import KitError
from kit.keras import private
from kit.keras.backend import RESTART, remote_tpu, simulated_cores
from kit.keras.hooks import ModelFunction, optimizers
from kit.keras.tensorflow import replicas
from kit.keras.tensorflow.probe import probe
from kit.runtime.packages import installed_version
from kit.runtime.tpu import find_tpu


class TensorFlowBackend:
    name = "tensorflow"

    def __init__(self, device: str) -> None:
        self.capability = 0.0
        self.is_remote = False
        if device not in ("cpu", "gpu") and (device == "tpu" or remote_tpu() or find_tpu()):
            self.kind, self._strategy = "tpu", _tpu_strategy(remote_tpu())
            self.is_remote = remote_tpu() is not None
        else:
            self.kind, names = _find_devices(device)
            # On a machine with a GPU, the default strategy would use the GPU even if the CPU was requested.
            is_default = len(names) == 1 and (self.kind == "gpu" or not tf.config.list_logical_devices("GPU"))
            self._strategy = None if is_default else _mirrored_strategy(names)
        if self.kind == "gpu":
            details = tf.config.experimental.get_device_details(tf.config.list_physical_devices("GPU")[0])
            major, minor = details.get("compute_capability", (0, 0))
            self.capability = major + minor / 10
        tf.get_logger().addFilter(_is_no_false_alarm)
        self.count: int = self._strategy.num_replicas_in_sync if self._strategy else 1

    def scope(self, shard_weights: bool = False) -> AbstractContextManager[Any]:
        if shard_weights and self.count > 1:
            raise KitError(
                "Keras cannot shard weights on TensorFlow. Restart the session and call "
                'kit.keras.setup("jax"), or remove shard_weights to keep a full copy of the weights on '
                "each device."
            )
        current = tf.distribute.get_strategy()
        if self._strategy and tf.distribute.has_strategy() and current is not self._strategy:
            raise KitError(
                f"The scope of your own {type(current).__name__} is open, and TensorFlow allows only one "
                "strategy at a time. Remove your strategy. The runtime already has one for its "
                f"{self.count} {self.kind.upper()} devices."
            )
        return self._strategy.scope() if self._strategy else ExitStack()

    def owns(self, model: Any, training: bool) -> bool:
        return self._strategy is None or private.strategy_of(model) is self._strategy

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        if self.count > 1 and any(getattr(layer, "stateful", False) for layer in private.layers_of(model)):
            raise KitError(
                "On TensorFlow, the state of a stateful layer cannot be split across devices. Restart the "
                'session and call kit.keras.setup("jax").'
            )
        with _Function.wrapping(model), private.building_from(model, partial(_first_share, self._strategy)):
            yield

    def build(self, model: Any, loader: Any) -> None:
        # Under a strategy, fit has already built the model and its main optimizer. Tracing a step builds the
        # remaining variables without running the step.
        strategy, spec = private.strategy_of(model), private.batches_of(loader).element_spec
        if strategy is None and model.run_eagerly:  # An eager step may not be traceable.
            batch = keras.tree.map_structure(lambda part: keras.KerasTensor(part.shape, part.dtype), spec)
            private.build_symbolically(model, batch)
        elif strategy is None:
            tf.function(model.train_step).get_concrete_function(spec)
        elif not model.run_eagerly and not all(each.built for each in optimizers(model).values()):
            step = replicas.do_not_convert(lambda batch: strategy.run(model.train_step, (batch,)))
            tf.function(step).get_concrete_function(spec)


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """A logging filter that drops TensorFlow's retracing warning for Keras's own step functions.

    TensorFlow counts traces by code object (`_get_key_for_call_stats`), which all models share, so creating a
    few models triggers the warning. Its advice does not apply: these functions relax their input shapes after
    the second trace.
    https://github.com/tensorflow/tensorflow/blob/v2.20.0/tensorflow/python/eager/polymorphic_function/polymorphic_function.py
    """
    return not re.search(r"\.<locals>\.(one|multi)_step_on_\w+ at .* retracing", record.getMessage())


def _find_devices(device: str) -> tuple[str, tuple[str, ...]]:
    cores = simulated_cores() if device == "xla" else None
    if cores:
        with suppress(RuntimeError):  # TensorFlow has already started, possibly with enough devices.
            parts = [tf.config.LogicalDeviceConfiguration()] * cores
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    cpus, gpus = (tuple(found.name for found in tf.config.list_logical_devices(k)) for k in ("CPU", "GPU"))
    if cores and len(cpus) < cores:
        raise KitError(f"TensorFlow has already started with {len(cpus)} CPU devices, not {cores}. {RESTART}")
    if device == "gpu" and not gpus:
        raise KitError(
            "A GPU was requested, but TensorFlow cannot find one. Run kit.doctor() to find the cause."
        )
    if gpus and device in ("auto", "gpu"):
        return "gpu", gpus
    return "cpu", cpus[: 1 if device == "cpu" else cores]


# Strategies are cached, so that existing models stay usable when the set-up cell runs again.
@cache
def _mirrored_strategy(names: tuple[str, ...]) -> Any:
    return replicas.MirroredStrategy(list(names))


@cache
def _tpu_strategy(address: str | None) -> Any:
    if address:
        probe(address)
    elif not find_tpu():
        raise KitError("A TPU was requested, but this machine has none. Select a TPU runtime.")
    elif not installed_version("tensorflow-tpu"):
        raise KitError(
            "The installed TensorFlow has no TPU support, so it would train on the CPU. Restart the "
            'session and call kit.keras.setup("jax") to use the TPU through JAX.'
        )
    target = f"grpc://{address}" if address else "local"
    try:
        # Pass the resolver to every call. Without it, TensorFlow creates a default resolver, which looks the
        # TPU up in Google Cloud (`initialize_tpu_system_impl`):
        # https://github.com/tensorflow/tensorflow/blob/v2.20.0/tensorflow/python/tpu/tpu_strategy_util.py
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(target)
        if address:
            tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return replicas.TPUStrategy(resolver)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise KitError(
            f"TensorFlow could not start the TPU at {target}: {error}\n"
            'Restart the session, unset COLAB_TPU_ADDR if it is set, and call kit.keras.setup("jax").'
        ) from error


def _first_share(strategy: Any, loader: Any) -> Any:
    """Return the first replica's part of the first batch, from which the model is built.

    Keras's `_maybe_symbolic_build` averages the parts of all replicas, which fails if their sizes differ:
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/tensorflow/trainer.py
    """
    *_, batches = next(iter(loader))
    return strategy.experimental_local_results(next(batches))[0]


class _Function(ModelFunction):
    def __call__(self, batches: Any) -> Any:
        loss = private.compiled_loss(self.model)
        if loss is None or (loss.built and not loss.metrics):
            return self.compiled(batches)
        with replicas.outputs_weighted_by_rows(self.model):
            return self.compiled(batches)
