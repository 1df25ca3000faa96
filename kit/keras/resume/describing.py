"""Tell `kit.checkpoints.identity` which attributes define Keras's objects."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kit.checkpoints.identity import Options, attributes_of, describe_hook, objects
from kit.keras import private
from kit.keras.hooks import optimizers, unscaled

SCHEDULER = "the LearningRateScheduler"
# Keras numbers the names anew each time that a model is built, and the dtype follows the device.
_IGNORED = ("name", "dtype", "built")
_ONLY_FASTER = ("Prefetch", "Cache", "Options")
# TensorFlow derives a shuffle's seeds from the number of operations that were created before it.
_VARYING = ("seed", "num_parallel", "variant", "graph", "self_")


def _config(value: Any) -> dict[str, Any]:
    """Return the configuration that the library's own class gives. The user's classes are read as code."""
    return _cleaned(_library_class(value).get_config(value))


def _cleaned(config: Any) -> Any:
    if isinstance(config, dict):
        return Options(
            {key: _cleaned(each) for key, each in config.items() if key not in (*_IGNORED, "module")}
        )
    return list(map(_cleaned, config)) if isinstance(config, list | tuple) else config


def _own_attributes(layer: Any) -> dict[str, Any]:
    is_own = objects.is_users_class(type(layer))
    if isinstance(layer, keras.layers.Lambda):
        found = {"function": layer.function, "arguments": layer.arguments}
    elif isinstance(layer, keras.Model) or (is_own and _library_class(layer) is keras.Layer):
        found = {}
    else:
        found = _config(layer)
    # The configuration has only the names of the user's activations, regularizers and constraints.
    own = {
        k: v for k, v in objects.public_attributes(layer).items() if k in found and objects.is_users_code(v)
    }
    if isinstance(layer, keras.Function):
        found["connections"] = private.connections(layer)
    return {**found, **own, "trainable": layer.trainable}


def _library_class(value: Any) -> Any:
    return next(kind for kind in type(value).__mro__ if not objects.is_users_class(kind))


@attributes_of.register(keras.Layer)
def _describe_layer(layer: Any) -> dict[str, Any]:
    private.DESCRIBING.require()
    inner = private.layers_of(layer) if isinstance(layer, keras.Model) else []
    inner = [each for each in inner if not isinstance(each, keras.layers.InputLayer)]
    named = {f"layer {number} ({type(each).__name__})": each for number, each in enumerate(inner, 1)}
    if not named:
        return _own_attributes(layer)
    shapes = [str(tuple(weight.shape)) for weight in layer.weights]
    return {**named, **_own_attributes(layer), "layers": ", ".join(named), "weights": ", ".join(shapes)}


@attributes_of.register(keras.Variable)
def _describe_variable(variable: Any) -> dict[str, Any]:
    return {"shape": str(tuple(variable.shape))}


@attributes_of.register(keras.Optimizer)
def _describe_optimizer(optimizer: Any) -> dict[str, Any]:
    private.DESCRIBING.require()
    rate = private.rate_or_schedule(optimizer)
    if isinstance(rate, keras.Variable):
        # Convert through text, so that messages show a float32 as 0.001 and not as 0.0010000000474974513.
        rate = float(str(np.float32(keras.ops.convert_to_numpy(rate))))
    plain = {
        k: v
        for k, v in objects.public_attributes(optimizer).items()
        if isinstance(v, int | float | str | None)
    }
    return {**_cleaned(plain), "learning_rate": rate}


@attributes_of.register(keras.Loss)
def _describe_loss(loss: Any) -> dict[str, Any]:
    private.DESCRIBING.require()
    return {**_cleaned(objects.public_attributes(loss)), **private.loss_options(loss)}


@attributes_of.register(keras.Metric)
@attributes_of.register(keras.callbacks.Callback)
@attributes_of.register(keras.random.SeedGenerator)
def _describe_nothing(value: Any) -> dict[str, Any]:
    """Only the attributes that the user's own code uses count."""
    return {}


def _describe_tf_data(dataset: Any) -> dict[str, Any]:
    """Describe a pipeline by its steps, without running it."""
    steps: dict[str, Any] = {}
    waiting = [dataset]
    for each in waiting:
        step, kind = private.step_of(each), type(each).__name__.lstrip("_").replace("Parallel", "")
        if files := getattr(each, "file_paths", None):
            # Keras's `*_dataset_from_directory` shuffles its files anew each time that it is called.
            paths = sorted(map(Path, files))
            step = {"files": paths, "classes": [path.parent.name for path in paths], "inputs": []}
            kind = "files"
            step["shapes"] = str([part.shape for part in keras.tree.flatten(each.element_spec)])
        waiting += step.pop("inputs")
        if not kind.startswith(_ONLY_FASTER):
            kept = {name: _decoded(value) for name, value in step.items() if not name.startswith(_VARYING)}
            steps[f"step {len(steps) + 1} from the end ({kind})"] = Options(kept)
    return {**steps, "steps": str(len(steps))}


def _decoded(value: Any) -> Any:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return list(map(_decoded, value))
    return os.fsdecode(value) if isinstance(value, bytes) else value


def describe(model: Any, callbacks: list[Any], known: dict[int, str]) -> dict[str, Any]:
    if tensorflow := sys.modules.get("tensorflow"):
        attributes_of.register(tensorflow.data.Dataset, _describe_tf_data)
    seed = private.recorded_seed()
    things = {
        "the model": model,
        "the loss function": model.loss,
        "loss_weights": private.loss_weights(model),
        "the seed": None if seed is None else int(seed),
        **{f"the {name}": unscaled(optimizer) for name, optimizer in optimizers(model).items()},
    }
    schedulers = [each for each in callbacks if isinstance(each, keras.callbacks.LearningRateScheduler)]
    things[SCHEDULER] = [each.schedule for each in schedulers] or None
    acting = [
        type(each).__name__ for each in callbacks if isinstance(each, keras.callbacks.ReduceLROnPlateau)
    ]
    for callback in callbacks:
        for described in filter(None, (describe_hook(hook, known, [".model"]) for hook in _hooks(callback))):
            acting.append(name := type(callback).__name__)
            things[f"the callback {name} {acting.count(name)}".removesuffix(" 1")] = described
    return things | {"the list of callbacks that act on training": ", ".join(sorted(acting)) or "empty"}


def _hooks(callback: Any) -> list[Any]:
    if isinstance(callback, keras.callbacks.LambdaCallback):
        return [each for name, each in vars(callback).items() if name.startswith("on_")]
    return [callback]
