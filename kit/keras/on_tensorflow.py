"""Keras on TensorFlow, with the default, the mirrored or the TPU strategy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from kit.errors import KitError
from kit.keras.choice import RESTART, remote_tpu
from kit.keras.engine import ModelFunction, shadowed, stand_in_cores
from kit.keras.probe import probe
from kit.runtime.packages import installed_version
from kit.runtime.tpu import find_tpu


class TensorFlowEngine:
    def __init__(self, device: str) -> None:
        self.capability = 0.0
        if device not in ("cpu", "gpu") and (device == "tpu" or remote_tpu() or find_tpu()):
            self.kind, self._strategy = "tpu", _tpu_strategy(remote_tpu())
        else:
            self.kind, names = _find_devices(device)
            # On a GPU machine the default strategy would not stay on the CPU.
            is_default = len(names) == 1 and (self.kind == "gpu" or not tf.config.list_logical_devices("GPU"))
            self._strategy = None if is_default else _mirrored_strategy(names)
        if self.kind == "gpu":
            details = tf.config.experimental.get_device_details(tf.config.list_physical_devices("GPU")[0])
            major, minor = details.get("compute_capability", (0, 0))
            self.capability = major + minor / 10
        self.count: int = self._strategy.num_replicas_in_sync if self._strategy else 1

    def scope(self) -> AbstractContextManager[Any]:
        return self._strategy.scope() if self._strategy else ExitStack()

    def owns(self, model: Any, training: bool) -> bool:
        return self._strategy is None or model._distribute_strategy is self._strategy

    @contextmanager
    def running(self, model: Any) -> Iterator[None]:
        build = partial(_build_from_one_replica, model)
        with _Function.wrapping(model), shadowed(model, "_maybe_symbolic_build", build):
            yield

    def build(self, model: Any, loader: Any) -> None:
        # With a strategy, fit has built the model. Tracing a step does so without running it.
        if model._distribute_strategy is None:
            spec = loader._get_iterator().element_spec
            if model.run_eagerly:  # Such a step may not be traceable.
                batch = keras.tree.map_structure(lambda part: keras.KerasTensor(part.shape, part.dtype), spec)
                model._symbolic_build(data_batch=batch)
            else:
                tf.function(model.train_step).get_concrete_function(spec)

    def batches_per_item(self, loader: Any) -> int:
        return 1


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
    return tf.distribute.MirroredStrategy(list(names))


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
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise KitError(
            f"TensorFlow could not start the TPU at {target}: {error}\n"
            'Restart the session, unset COLAB_TPU_ADDR if it is set, and call kit.keras.setup("jax").'
        ) from error


def _build_from_one_replica(model: Any, iterator: Any = None, data_batch: Any = None) -> None:
    """Keras builds from the mean of the replicas' first batches, which fails if their sizes differ."""
    strategy = model.distribute_strategy
    if iterator is not None and model._distribute_strategy is not None:
        *_, batches = next(iter(iterator))
        data_batch = strategy.experimental_local_results(next(batches))[0]
    type(model)._maybe_symbolic_build(model, data_batch=data_batch)


class _Function(ModelFunction):
    """Makes the replicas together compute what one device would on the whole batch."""

    def __call__(self, batches: Any) -> Any:
        model, loss = self.model, self.model._compile_loss
        if not self._is_split and (loss is None or (loss.built and not loss.metrics)):
            return self.compiled(batches)
        # Only during the step: a checkpoint that said `synchronized` would not open under JAX.
        with ExitStack() as changes:
            changes.enter_context(
                shadowed(model, "compute_loss", partial(_whole_loss, model, model.compute_loss))
            )
            for layer in self._batch_normalizations:
                changes.enter_context(shadowed(layer, "synchronized", True))
                changes.enter_context(shadowed(layer, "_moments", partial(_of_any_rows, layer._moments)))
            return self.compiled(batches)

    @cached_property
    def _is_split(self) -> bool:
        return bool(self.model.distribute_strategy.num_replicas_in_sync > 1)

    @cached_property
    def _batch_normalizations(self) -> list[Any]:
        layers = self.model._flatten_layers() if self._is_split else []
        return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]


@tf.autograph.experimental.do_not_convert
def _of_any_rows(moments: Any, inputs: Any, mask: Any) -> Any:
    """A replica whose rows are known when tracing would exchange fewer gradients than one whose are not."""
    return moments(tf.compat.v1.placeholder_with_default(inputs, [None, *inputs.shape[1:]]), mask)


@tf.autograph.experimental.do_not_convert
def _whole_loss(model: Any, compute_loss: Any, *arguments: Any, **options: Any) -> Any:
    """Weight this replica's gradient by its rows, and report the whole batch's loss.

    Keras gives each replica an equal share, which overweights the rows of the smaller ones.
    """
    batch = [leaf for leaf in keras.tree.flatten((arguments, options)) if isinstance(leaf, tf.Tensor)]
    replica = tf.distribute.get_replica_context()
    if not batch or replica is None:
        return compute_loss(*arguments, **options)
    rows = tf.cast(tf.shape(batch[0])[0], tf.float32)
    with ExitStack() as changes:
        # Keras weights each output's own loss by the static batch size, which a traced step lacks.
        for metric in getattr(model._compile_loss, "metrics", ()):
            changes.enter_context(shadowed(metric, "update_state", partial(_add, metric.update_state, rows)))
        loss = compute_loss(*arguments, **options)
    if (replicas := replica.num_replicas_in_sync) == 1:
        return loss
    if not any(getattr(each, "reduction", None) == "sum" for each in keras.tree.flatten(model.loss)):
        loss = loss * tf.cast(rows * replicas / replica.all_reduce("SUM", rows), loss.dtype)
    loss = _zero_without_rows(loss, rows)
    value = tf.stop_gradient(loss)
    return loss - value + replica.all_reduce("SUM", value) / replicas


def _add(update_state: Any, rows: Any, loss: Any, sample_weight: Any = None) -> None:
    update_state(_zero_without_rows(loss, rows), sample_weight=rows)


def _zero_without_rows(loss: Any, rows: Any) -> Any:
    return tf.where(rows > 0, loss, tf.zeros_like(loss))  # the mean of no rows is NaN
