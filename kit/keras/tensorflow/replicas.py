"""Make TensorFlow's replicas together compute the same result as one device with the whole batch.

Keras runs a step on each replica's part of the batch and gives all replicas equal weight, even if their parts
differ in size (`_make_function` and `scale_loss_for_distribution`):
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/tensorflow/trainer.py
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/losses/loss.py
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from kit.keras import private
from kit.keras.hooks import optimizers, overridden, wrap_method

_ACROSS_ROWS = (keras.losses.dice, keras.losses.tversky, keras.losses.circle)
_thread = threading.local()  # TensorFlow traces each replica in its own thread.
do_not_convert = tf.autograph.experimental.do_not_convert


class _Exact(tf.distribute.Strategy):
    """A strategy that corrects Keras's steps. Keras passes each step to `run`, once for every trace."""

    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        model = getattr(fn, "__self__", None)
        is_step = isinstance(model, keras.Model) and fn in (model.train_step, model.test_step)
        is_prediction = getattr(fn, "__qualname__", "").endswith(".one_step_on_data")
        if self.num_replicas_in_sync == 1 or not (is_step or is_prediction):
            return super().run(fn, args, kwargs, options)
        return self._run_step(model if is_step else None, fn, *args)

    def _run_step(self, model: Any, step: Any, batch: Any) -> Any:
        """Run a step of `model`, or a prediction if `model` is None."""
        if model is None:
            return super().run(step, (batch,))
        shares = self.experimental_local_results(batch)
        rows = tf.add_n([_count_rows(share) for share in shares])
        with ExitStack() as changes:
            changes.enter_context(private.losses_unscaled())
            whole = partial(_whole_loss, model, model.compute_loss, rows)
            changes.enter_context(overridden(model, "compute_loss", whole))
            # Set `synchronized` only during the step. A model saved with it could not be loaded on JAX
            # (`BatchNormalization.__init__`):
            # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/layers/normalization/batch_normalization.py
            for layer in private.layers_of(model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    changes.enter_context(overridden(layer, "synchronized", True))
                    changes.enter_context(private.before_moments(layer, _of_any_rows))
            return super().run(step, (batch,))


class TPUStrategy(_Exact, tf.distribute.TPUStrategy):
    """On a TPU all replicas are one compiled program, so only loss weighting and BatchNorm are corrected."""


class MirroredStrategy(_Exact, tf.distribute.MirroredStrategy):
    def __init__(self, devices: list[str]) -> None:
        super().__init__(devices)
        # In this context, variables behave as on a single device, and each assignment updates all copies.
        with ThreadPoolExecutor(1) as outside_any_scope:
            self._as_one_device = outside_any_scope.submit(tf.distribute.get_replica_context).result()

    def _run_step(self, model: Any, step: Any, batch: Any) -> Any:
        # The *_on_batch methods give every replica the same batch.
        is_split = any(
            isinstance(part, tf.distribute.DistributedValues) for part in keras.tree.flatten(batch)
        )
        shares = self.experimental_local_results(batch) if is_split else (batch,)
        if not is_split or (model is not None and not self._can_split(model, step, shares[0])):
            with self._alone(model):
                return step(keras.tree.map_structure(_joined, *shares, none_is_leaf=False))
        with ExitStack() as changes:
            # A compiled loss hides the loss objects that it calls, so the class is patched during the trace.
            changes.enter_context(wrap_method(keras.Loss, "__call__", _loss_of_all_rows))
            for optimizer in _optimizers(model):
                if _needs_whole_gradients(optimizer):
                    apply = partial(self._apply_once, optimizer, optimizer.apply)
                    changes.enter_context(overridden(optimizer, "apply", apply))
            return super()._run_step(model, step, batch)

    def _can_split(self, model: Any, step: Any, share: Any) -> bool:
        with self._as_one_device:
            cause = _why_not_split(model, step, share)
        if cause and step == model.train_step:
            warnings.warn(
                f"Only one of the {self.num_replicas_in_sync} devices trains this model, because {cause}. "
                "On TensorFlow, splitting the batch across devices would change the result. To use all "
                'devices, restart the session and call kit.keras.setup("jax").',
                stacklevel=2,
            )
        return cause is None

    @contextmanager
    def _alone(self, model: Any) -> Iterator[None]:
        with self._as_one_device, ExitStack() as changes:
            for optimizer in _optimizers(model):
                apply = partial(self._apply_built, optimizer, optimizer.apply)
                changes.enter_context(overridden(optimizer, "apply", apply))
            if model is not None:
                changes.enter_context(outputs_weighted_by_rows(model))
            yield

    def _apply_built(self, optimizer: Any, apply: Any, grads: Any, trainable_variables: Any = None) -> None:
        if not optimizer.built and trainable_variables is not None:
            with tf.init_scope(), self.scope():
                optimizer.build(list(trainable_variables))
        apply(grads, trainable_variables)

    def _apply_once(self, optimizer: Any, apply: Any, grads: Any, trainable_variables: Any = None) -> None:
        @do_not_convert
        def merged(strategy: Any, gradients: list[Any]) -> None:
            parts = [self.experimental_local_results(gradient) for gradient in gradients]
            sums = [None if each[0] is None else tf.add_n(list(each)) for each in parts]
            with self._as_one_device:
                self._apply_built(optimizer, apply, sums, trainable_variables)

        # An embedding's gradient is an IndexedSlices, which Keras cannot accumulate
        # (`_backend_increment_gradient_accumulators`):
        # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/optimizers/base_optimizer.py
        dense = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in grads]
        tf.distribute.get_replica_context().merge_call(merged, (dense,))


def _optimizers(model: Any) -> list[Any]:
    return [] if model is None else list(optimizers(model).values())


def _needs_whole_gradients(optimizer: Any) -> bool:
    """Return whether the optimizer must be applied once, to the sum of the replicas' gradients.

    Keras clips each replica's gradient separately (`_backend_apply_gradients`) and checks it separately for
    overflow. Accumulation and EMA use a conditional, inside which replicas cannot synchronize
    (`_merge_call`):
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/optimizers/base_optimizer.py
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/optimizers/loss_scale_optimizer.py
    https://github.com/tensorflow/tensorflow/blob/v2.20.0/tensorflow/python/distribute/mirrored_run.py
    """
    options = ("clipnorm", "global_clipnorm", "clipvalue", "gradient_accumulation_steps", "use_ema")
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaled or any(getattr(optimizer, name) for name in options)


def _count_rows(nest: Any) -> Any:
    first = next(part for part in keras.tree.flatten(nest) if tf.is_tensor(part))
    return tf.cast(tf.shape(first)[0], tf.float32)


def _joined(*parts: Any) -> Any:
    if len(parts) == 1:
        return parts[0]
    return tf.sparse.concat(0, list(parts)) if isinstance(parts[0], tf.SparseTensor) else tf.concat(parts, 0)


def _of_any_rows(inputs: Any) -> Any:
    """Hide the static batch size, so that all replicas trace the same graph for BatchNorm.

    A replica with a static batch size would all-reduce fewer gradients than a replica without one. The
    all-reduce calls are in `_compute_moments_sync`:
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/tensorflow/nn.py
    """
    return tf.compat.v1.placeholder_with_default(inputs, [None, *inputs.shape[1:]])


def _whole_loss(model: Any, compute_loss: Any, all_rows: Any, *arguments: Any, **options: Any) -> Any:
    """Return a tensor whose value is the whole batch's loss, and whose gradient is this replica's part."""
    rows = _count_rows((arguments, options))
    _thread.share = share = rows / all_rows
    try:
        loss = _with_outputs_by_rows(model, compute_loss, *arguments, **options)
    finally:
        _thread.share = None
    loss = _zero_without_rows(loss * tf.cast(share, loss.dtype), rows)
    value = tf.stop_gradient(loss)
    return loss - value + tf.distribute.get_replica_context().all_reduce("SUM", value)


def _loss_of_all_rows(method: Any, loss: Any, /, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """Call a loss on the examples of all replicas, unless the loss is known to be a mean over examples."""
    share, mask = getattr(_thread, "share", None), private.mask_of(y_pred)
    if share is None or (mask is None and _is_mean_over_rows(loss)):
        return method(loss, y_true, y_pred, sample_weight)

    @tf.custom_gradient
    def undo_share(own: Any) -> Any:
        """Cancel the factor that `_whole_loss` applies to the gradient, which is right only for a mean."""
        return tf.identity(own), lambda gradient: tf.math.divide_no_nan(gradient, tf.cast(share, own.dtype))

    def gathered(own: Any) -> Any:
        parts = tf.distribute.get_replica_context().merge_call(_all_parts, (own,))
        return _joined(*(own if part is own else tf.stop_gradient(part) for part in parts))

    scores = keras.tree.map_structure(lambda part: undo_share(tf.cast(part, loss.dtype)), y_pred)
    whole = keras.tree.map_structure(gathered, (y_true, scores, sample_weight, mask), none_is_leaf=False)
    _thread.share = None  # This loss may call other losses, which must not gather again.
    try:
        return method(loss, whole[0], private.with_mask(whole[1], whole[3]), whole[2])
    finally:
        _thread.share = share


@do_not_convert
def _all_parts(strategy: Any, part: Any) -> Any:
    return strategy.experimental_local_results(part)


def _is_mean_over_rows(loss: Any) -> bool:
    function = getattr(loss, "fn", loss)
    return (
        getattr(function, "__module__", "").startswith("keras.")
        and type(loss).__module__.startswith("keras.")
        and function not in _ACROSS_ROWS
        and loss.reduction in ("sum_over_batch_size", "mean")
        and private.loss_options(loss).get("ignore_class") is None
    )


def outputs_weighted_by_rows(model: Any) -> Any:
    """In this block, the reported loss of each output is averaged over examples instead of over batches.

    Keras weights that loss by the static batch size, which is None in a traced step (`CompileLoss.call`):
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/trainers/compile_utils.py
    """
    return overridden(model, "compute_loss", partial(_with_outputs_by_rows, model, model.compute_loss))


@do_not_convert
def _with_outputs_by_rows(model: Any, compute_loss: Any, *arguments: Any, **options: Any) -> Any:
    with ExitStack() as changes:
        for metric in getattr(private.compiled_loss(model), "metrics", ()):
            add = partial(_add, type(metric).update_state, metric, _count_rows((arguments, options)))
            changes.enter_context(overridden(metric, "update_state", add))
        return compute_loss(*arguments, **options)


def _add(update_state: Any, metric: Any, rows: Any, loss: Any, sample_weight: Any = None) -> None:
    update_state(metric, _zero_without_rows(loss, rows), sample_weight=rows)


def _zero_without_rows(loss: Any, rows: Any) -> Any:
    return tf.where(rows > 0, loss, tf.zeros_like(loss))  # The mean of an empty batch is NaN.


class _CannotSplit(BaseException):
    """Ends a trial trace with the reason why the batch cannot be split.

    It is not an Exception, because Keras would rewrite the message of one
    (`inject_argument_info_in_traceback`):
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/utils/traceback_utils.py
    """


def _why_not_split(model: Any, step: Any, batch: Any) -> str | None:
    """Return the reason why the batch cannot be split, or None if it can.

    The kit can correct only a loss that comes from Keras's own `compute_loss`.
    """
    if _overrides(model, "compute_loss"):
        return "it has its own compute_loss"
    is_training = step == model.train_step
    if not is_training and _overrides(model, "test_step"):
        return "it has its own test_step"
    layers = [model, *private.layers_of(model)]
    if all(type(each).__module__.startswith("keras.") and not each.activity_regularizer for each in layers):
        return None
    if model.run_eagerly:
        return "it has custom layers or steps and runs eagerly"
    trial = do_not_convert(lambda data: _trace_step(model, step, data))
    # An unknown batch size distinguishes the batch axis from the other axes. If a layer needs a fixed batch
    # size, the trace is repeated with the real one.
    spec = keras.tree.map_structure(_with_any_rows, batch, none_is_leaf=False)
    try:
        try:
            tf.function(trial).get_concrete_function(spec)
        except (TypeError, ValueError):
            tf.function(trial).get_concrete_function(batch)
    except _CannotSplit as found:
        return str(found)
    return None


def _overrides(model: Any, name: str) -> bool:
    return getattr(type(model), name) is not getattr(keras.Model, name)


def _with_any_rows(part: Any) -> Any:
    spec = tf.type_spec_from_value(part)
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _trace_step(model: Any, step: Any, batch: Any) -> None:
    """Trace the step to find where its loss comes from. The traced graph never runs."""
    known: list[Any] = []
    added: list[Any] = []
    compute_loss = model.compute_loss

    def add_loss(method: Any, loss: Any) -> None:
        added.extend(keras.tree.flatten(loss))
        method(loss)

    def compute(*arguments: Any, **options: Any) -> Any:
        if not all(map(_is_mean, added)):
            raise _CannotSplit(
                "a loss from add_loss or an activity_regularizer is not a plain mean over the examples"
            )
        known.append(compute_loss(*arguments, **options))
        return known[-1]

    def gradient(
        method: Any, tape: Any, /, target: Any, sources: Any, *arguments: Any, **options: Any
    ) -> Any:
        if not any(target is loss for loss in known):
            raise _CannotSplit("its train_step takes the gradient of a loss that is not from compute_loss")
        return keras.tree.map_structure(tf.zeros_like, sources)

    with ExitStack() as changes:
        changes.enter_context(overridden(model, "compute_loss", compute))
        for layer in (model, *private.layers_of(model)):
            changes.enter_context(overridden(layer, "add_loss", partial(add_loss, layer.add_loss)))
        changes.enter_context(wrap_method(tf.GradientTape, "gradient", gradient))
        for optimizer in optimizers(model).values():
            changes.enter_context(overridden(optimizer, "scale_loss", lambda loss: loss))
            changes.enter_context(overridden(optimizer, "apply", lambda *_, **__: None))
        step(batch)


def _is_mean(loss: Any) -> bool:
    """Return whether a loss is a mean over examples, a constant, or a sum or multiple of those."""
    if tf.get_static_value(loss) is not None:
        return True
    kind, inputs = loss.op.type, list(loss.op.inputs)
    if loss.shape.rank != 0:
        return False
    if kind == "Mean":
        return inputs[0].shape.rank is not None and inputs[0].shape.as_list().count(None) == 1
    are_constant = [tf.get_static_value(each) is not None for each in inputs]
    is_scaled = (kind == "Mul" and any(are_constant)) or (kind == "RealDiv" and are_constant[1])
    return (is_scaled or kind in ("AddV2", "Sub", "Neg", "Cast", "Identity")) and all(map(_is_mean, inputs))
