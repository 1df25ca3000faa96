"""Keras on TensorFlow, with the default, the mirrored or the TPU strategy."""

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
from kit.keras import private, replicas, rows
from kit.keras.choice import RESTART, remote_tpu
from kit.keras.engine import ModelFunction, optimizers, stand_in_cores
from kit.keras.probe import probe
from kit.runtime.packages import installed_version
from kit.runtime.tpu import find_tpu


class TensorFlowEngine:
    def __init__(self, device: str) -> None:
        self.capability = 0.0
        self._is_remote = False
        if device not in ("cpu", "gpu") and (device == "tpu" or remote_tpu() or find_tpu()):
            self.kind, self._strategy = "tpu", _tpu_strategy(remote_tpu())
            self._is_remote = remote_tpu() is not None
        else:
            self.kind, names = _find_devices(device)
            # On a GPU machine the default strategy would not stay on the CPU.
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
                'kit.keras.setup("jax"), or leave out shard_weights to keep a copy on each device.'
            )
        current = tf.distribute.get_strategy()
        if self._strategy and tf.distribute.has_strategy() and current is not self._strategy:
            raise KitError(
                f"The scope of your own {type(current).__name__} is open, and TensorFlow allows one strategy "
                f"at a time. Remove yours: the runtime has one for {self.count} {self.kind.upper()} devices."
            )
        return self._strategy.scope() if self._strategy else ExitStack()

    def owns(self, model: Any, training: bool) -> bool:
        return self._strategy is None or private.strategy_of(model) is self._strategy

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        with _Function.wrapping(model), ExitStack() as changes:
            changes.enter_context(private.building_from(model, partial(_first_share, self._strategy)))
            if not self._is_remote:  # A remote host cannot call back for the order of the rows.
                changes.enter_context(private.on_new_loaders(rows.take_over))
            yield

    def build(self, model: Any, loader: Any) -> None:
        # With a strategy, fit has built the model and its main optimizer. Tracing builds without running.
        strategy, spec = private.strategy_of(model), private.batches_of(loader).element_spec
        if strategy is None and model.run_eagerly:  # Such a step may not be traceable.
            batch = keras.tree.map_structure(lambda part: keras.KerasTensor(part.shape, part.dtype), spec)
            private.build_symbolically(model, batch)
        elif strategy is None:
            tf.function(model.train_step).get_concrete_function(spec)
        elif not model.run_eagerly and not all(each.built for each in optimizers(model).values()):
            step = replicas.unconverted(lambda batch: strategy.run(model.train_step, (batch,)))
            tf.function(step).get_concrete_function(spec)

    def batches_per_item(self, loader: Any) -> int:
        return 1


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """TensorFlow counts the traces of Keras's steps over all models, so a few new models look like a loop.

    These functions relax their shapes after a second trace, and none of the warning's advice applies.
    """
    return not re.search(r"\.<locals>\.(one|multi)_step_on_\w+ at .* retracing", record.getMessage())


def _find_devices(device: str) -> tuple[str, tuple[str, ...]]:
    cores = stand_in_cores() if device == "xla" else None
    if cores:
        with suppress(RuntimeError):  # TensorFlow has started, perhaps with enough devices
            parts = [tf.config.LogicalDeviceConfiguration()] * cores
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    cpus, gpus = (tuple(found.name for found in tf.config.list_logical_devices(k)) for k in ("CPU", "GPU"))
    if cores and len(cpus) < cores:
        raise KitError(f"TensorFlow has already started with {len(cpus)} CPU devices, not {cores}. {RESTART}")
    if device == "gpu" and not gpus:
        raise KitError("A GPU was asked for, but TensorFlow finds none. kit.doctor() looks for the cause.")
    if gpus and device in ("auto", "gpu"):
        return "gpu", gpus
    return "cpu", cpus[: 1 if device == "cpu" else cores]


# Strategies are kept, so that models stay usable when the set-up cell is run again.
@cache
def _mirrored_strategy(names: tuple[str, ...]) -> Any:
    return replicas.MirroredStrategy(list(names))


@cache
def _tpu_strategy(address: str | None) -> Any:
    if address:
        probe(address)
    elif not find_tpu():
        raise KitError("A TPU was asked for, but this machine has none. Select a TPU runtime.")
    elif not installed_version("tensorflow-tpu"):
        raise KitError(
            "This TensorFlow has no TPU support, so it would train on the CPU. Restart the session and "
            'call kit.keras.setup("jax"), which reaches the TPU.'
        )
    target = f"grpc://{address}" if address else "local"
    try:
        # Each call is given the resolver: left to itself it would make one that asks the cloud for a name.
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
    """Keras builds from the mean of the replicas' first batches, which fails if their sizes differ."""
    *_, batches = next(iter(loader))
    return strategy.experimental_local_results(next(batches))[0]


class _Function(ModelFunction):
    def __call__(self, batches: Any) -> Any:
        loss = private.compiled_loss(self.model)
        if loss is None or (loss.built and not loss.metrics):
            return self.compiled(batches)
        with replicas.outputs_weighted_by_rows(self.model):
            return self.compiled(batches)
