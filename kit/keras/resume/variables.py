"""Save and restore a model's variables, in groups that do not depend on back end, devices or precision."""

from __future__ import annotations

from collections.abc import Collection
from itertools import zip_longest
from typing import Any

import keras
import numpy as np

from kit.checkpoints.store import diverged
from kit.errors import KitError
from kit.keras import private
from kit.keras.engine import optimizers

RATES, METRICS = "learning_rates", "metrics"


def unscaled(optimizer: Any) -> Any:
    return (
        optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer
    )


def groups(model: Any) -> dict[str, list[Any]]:
    found = {"model": list(model.variables), METRICS: list(model.metrics_variables), RATES: []}
    for name, optimizer in sorted(optimizers(model).items()):
        inner = unscaled(optimizer).variables
        # The step count is a separate group, so that it is restored even if the optimizer has changed.
        found[f"{name}/steps"] = inner[:1]
        found[f"{name}/slots"] = [each for each in inner[1:] if each.name != "learning_rate"]
        found[f"{name}/loss_scale"] = optimizer.variables[: -len(inner)]
        found[RATES] += [each for each in inner if each.name == "learning_rate"]
    generator = private.session_value("global_seed_generator")
    return {**found, "global_seed": [generator.state] if generator else []}


def fetch(model: Any) -> dict[str, Any]:
    values = {name: list(map(keras.ops.convert_to_numpy, group)) for name, group in groups(model).items()}
    return {**values, "metric_replicas": [part.numpy() for part in _metric_replicas(model)]}


def _metric_replicas(model: Any) -> list[Any]:
    """Return each replica's copy of the metric variables.

    Under tf.distribute each replica keeps its own total. Saving only their sum would cause rounding errors
    when the sum is divided among the replicas again.
    """
    return [part for variable in model.metrics_variables for part in getattr(variable.value, "values", ())]


def fits(variables: list[Any], values: list[Any]) -> bool:
    return [tuple(each.shape) for each in variables] == [np.shape(each) for each in values]


def assign(model: Any, values: dict[str, Any], without: Collection[str]) -> None:
    """Restore all groups of variables except those named in `without`.

    A group whose shapes have changed keeps its initial values. One example is the loss scale, which exists
    only with fp16.
    """
    for name, variables in groups(model).items():
        if name not in without and fits(variables, values.get(name, [])):
            for variable, value in zip(variables, values.get(name, []), strict=True):
                variable.assign(np.asarray(value).astype(variable.dtype))
    if METRICS not in without and fits(replicas := _metric_replicas(model), values["metric_replicas"]):
        for part, value in zip(replicas, values["metric_replicas"], strict=True):
            part.assign(value)


def outline(model: Any) -> list[str]:
    layers = [type(layer).__name__ for layer in private.layers_of(model)]
    shapes = [f"a variable of shape {tuple(variable.shape)}" for variable in model.variables]
    return [*(f"a layer of class {name}" for name in layers if name != "InputLayer"), *shapes]


def require_same_model(saved: list[str], model: Any) -> None:
    for theirs, mine in zip_longest(saved, outline(model), fillvalue="nothing"):
        if theirs != mine:
            raise KitError(
                f"The checkpoint is from another model, which has {theirs} where this model has {mine}. Use "
                "a separate checkpoint folder for each model."
            )


def require_finite(model: Any, values: dict[str, Any], iteration: int) -> None:
    for name, variables in groups(model).items():
        for variable, value in zip(variables, values[name], strict=True):
            if name == METRICS or "float" not in variable.dtype:
                continue
            # A constant, such as a mask, may hold infinity on purpose.
            if (~np.isfinite(value) if variable.trainable else np.isnan(value)).any():
                raise diverged(variable.path, iteration)
