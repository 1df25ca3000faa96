"""Choose how many steps run in one call to the device (Keras's `steps_per_execution`).

Grouping steps does not change results. It saves host time between steps and costs one more compilation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from kit.keras import private
from kit.keras.hooks import PHASES, overridden
from kit.keras.live import DashboardCallback
from kit.keras.profile import is_observed

GROUP = 32
_FEWEST_STEPS = 500  # A shorter run saves less time than the extra compilation takes.
_MOST_WEIGHTS_TIMES_ROWS = 20_000_000  # Above this size, device time dominates and grouping saves little.
_MOST_BATCH_BYTES = 1 << 20
_BATCH_HOOKS = [f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")]


def workable_steps(model: Any, device: str) -> int:
    """Return the model's `steps_per_execution`, or 1 where grouped steps would fail or be much slower."""
    return 1 if _loops_badly(model, device) else int(model.steps_per_execution)


def _loops_badly(model: Any, device: str) -> bool:
    if keras.backend.backend() == "jax":
        # On a CPU, XLA's convolutions are about 25 times slower inside a compiled loop:
        # https://github.com/jax-ml/jax/issues/12868
        return device == "cpu" and _has_convolutions(model)
    # Keras's multi-step loop (`multi_step_on_iterator` in `_make_function`) fails under MirroredStrategy:
    # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/tensorflow/trainer.py
    return device != "tpu" and model.distribute_strategy.num_replicas_in_sync > 1


def _has_convolutions(model: Any) -> bool:
    return any(len(weight.shape) > 2 for weight in model.weights)


def steps_for_fit(model: Any, x: Any, options: dict[str, Any], callbacks: list[Any], device: str) -> int:
    chosen = workable_steps(model, device)
    if chosen > 1 or _loops_badly(model, device) or _has_convolutions(model):
        return chosen
    if not (model.built and model.compiled) or model.run_eagerly or is_observed():
        return chosen
    if private.stacks_batches() and private.STACKING.missing:
        return chosen
    # Grouping would round a step limit up to whole groups, and per-batch callbacks would miss batches.
    if options.get("steps_per_epoch") or options.get("validation_steps") or any(map(_watches, callbacks)):
        return chosen
    arrays = keras.tree.flatten(x)
    if not all(isinstance(array, np.ndarray) and array.ndim for array in arrays):
        return chosen
    batch_size = options.get("batch_size") or 32
    steps = math.ceil(len(arrays[0]) / batch_size)
    epochs = options.get("epochs", 1) - options.get("initial_epoch", 0)
    is_long = steps >= GROUP and steps * epochs >= _FEWEST_STEPS
    is_light = model.count_params() * batch_size <= _MOST_WEIGHTS_TIMES_ROWS
    is_small = sum(array[:batch_size].nbytes for array in arrays) <= _MOST_BATCH_BYTES
    return GROUP if is_long and is_light and is_small else chosen


def _watches(callback: Any) -> bool:
    if isinstance(callback, DashboardCallback):
        return False
    if type(callback) is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch":
        return False
    hooks = ((getattr(callback, name), getattr(keras.callbacks.Callback, name)) for name in _BATCH_HOOKS)
    return any(getattr(hook, "__func__", hook) is not default for hook, default in hooks)


@contextmanager
def grouped(model: Any, steps: int) -> Iterator[None]:
    """Set `steps_per_execution` to `steps` in this block, then restore the value and compiled functions."""
    if steps == model.steps_per_execution:
        yield
        return
    kept = private.compile_cache(model).setdefault("functions", {}).setdefault(steps, {})
    names = [f"{phase}_function" for phase in PHASES]
    with ExitStack() as changes:
        changes.enter_context(overridden(model, "steps_per_execution", steps))
        for name in names:
            changes.enter_context(overridden(model, name, kept.get(name)))
        yield
        kept.update((name, getattr(model, name)) for name in names)
