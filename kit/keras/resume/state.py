"""Describe, capture and restore the state of a call of `fit`."""

from __future__ import annotations

import random
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from kit.checkpoints.driver import Driver
from kit.checkpoints.frozen import Place
from kit.checkpoints.identity import Difference
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress
from kit.checkpoints.store import diverged
from kit.display.frontend import print_line
from kit.errors import KitError
from kit.keras import private
from kit.keras.hooks import optimizers, sync_variables, unscaled
from kit.keras.resume import archive, describing
from kit.keras.resume.callbacks import CallbackStates
from kit.keras.resume.sources import Position

_RATES, _METRICS = "learning_rates", "metrics"


class FitState(Driver):
    ending = archive.ENDING
    pattern = NamePattern("checkpoint-{.iteration}" + ending, SimpleNamespace(iteration=0))

    def __init__(self, model: Any, callbacks: list[Any], history: Any, precision: str) -> None:
        self._model, self._callbacks, self._history, self._precision = model, callbacks, history, precision
        self.callback_states, self.at = CallbackStates(callbacks), Position(seed=random.getrandbits(32))
        self.data: dict[str, Any] = {}
        self.saved: dict[str, Any] | None = None  # The checkpoint, until training has started from it.
        self.is_stopped = False
        self.bookmark: Any = None  # The place in a tf.data pipeline, on its way into a checkpoint.
        self._changes: list[Difference] = []
        self._began = time.monotonic()

    def say(self, text: str) -> None:
        print_line(text)

    def known(self) -> dict[int, str]:
        known = {id(self._model): "the model"}
        for name, optimizer in optimizers(self._model).items():
            known[id(optimizer)] = known[id(unscaled(optimizer))] = f"the {name}"
        return known

    def describe(self) -> dict[str, Any]:
        training = describing.describe(self._model, self._callbacks, self.known())
        return {**self.data, **training, **self.callback_states.settings(), "the precision": self._precision}

    def schedules(self) -> list[str]:
        return [describing.SCHEDULER, *(f"the {name}" for name in optimizers(self._model))]

    def finite_values(self) -> dict[str, Any]:
        """Return the values of all variables. Raise KitError if training has diverged."""
        sync_variables(self._model)
        values = _values(self._model)
        _require_finite(self._model, values, self.at.iteration)
        return values

    def capture(self) -> dict[str, Any]:
        values = self.finite_values()
        self._history.seconds = time.monotonic() - self._began
        return {
            "outline": _outline(self._model),
            "position": asdict(self.at),
            "stopped": self.is_stopped,
            "seconds": self._history.seconds,
            "variables": values,
            "callbacks": self.callback_states.capture(),
            "bookmark": self.bookmark,
        }

    def frozen(self, state: Mapping[str, Any]) -> Iterable[Place]:
        frozen = set(map(id, self._model.non_trainable_weights))
        variables = _lasting_variables(self._model)
        return [("variables", "model", at) for at, each in enumerate(variables) if id(each) in frozen]

    def write_file(self, content: Any, path: Path) -> None:
        archive.write(content, path)

    def read_file(self, path: Path) -> Any:
        return archive.read(path)

    def progress(self, state: Mapping[str, Any]) -> Progress:
        return Position(**state["position"]).progress

    def restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        """Take the position. `assign` follows once the callbacks have begun, because that resets them."""
        _require_same_model(state["outline"], self._model)
        self.saved, self._changes, self.at = state, changes, Position(**state["position"])
        self.is_stopped = (
            state["stopped"] and not changes and self.callback_states.could_stop_again(state["callbacks"])
        )
        has_metrics = _have_same_shapes(self._model.metrics_variables, state["variables"][_METRICS])
        if any(change.root in self.data for change in changes) or (self.at.step and not has_metrics):
            self.at.step = self.at.offset = 0
        self._history.seconds = state["seconds"]
        self._began -= state["seconds"]

    def assign(self, is_again: bool) -> None:
        assert self.saved
        changed = {(change.root, change.place) for change in self._changes}
        replaced = [name for name in optimizers(self._model) if (f"the {name}", "") in changed]
        without = [f"{name}/slots" for name in replaced]
        has_new_rate = replaced or any(place.startswith(".learning_rate") for _, place in changed)
        if has_new_rate or (is_again and any(root == describing.SCHEDULER for root, _ in changed)):
            without.append(_RATES)
        if not self.at.step:
            without.append(_METRICS)
        _assign(self._model, self.saved["variables"], without)
        self.callback_states.restore(self.saved["callbacks"])


def _lasting_variables(model: Any) -> list[Any]:
    """Return the model's variables without the states of recurrent layers, which only JAX lists there."""
    states = set(map(id, private.recurrent_states(model)))
    return [variable for variable in model.variables if id(variable) not in states]


def _groups(model: Any) -> dict[str, list[Any]]:
    """Return the variables in groups that do not depend on back end, devices or precision."""
    found = {"model": _lasting_variables(model), _METRICS: list(model.metrics_variables), _RATES: []}
    found["recurrent_states"] = private.recurrent_states(model)
    for name, optimizer in sorted(optimizers(model).items()):
        inner = unscaled(optimizer).variables
        # The step count is a separate group, so that it is restored even if the optimizer has changed.
        found[f"{name}/steps"] = inner[:1]
        found[f"{name}/slots"] = [each for each in inner[1:] if each.name != "learning_rate"]
        found[f"{name}/loss_scale"] = optimizer.variables[: -len(inner)]
        found[_RATES] += [each for each in inner if each.name == "learning_rate"]
    generator = private.session_value("global_seed_generator")
    return {**found, "global_seed": [generator.state] if generator else []}


def _values(model: Any) -> dict[str, Any]:
    values = {name: list(map(keras.ops.convert_to_numpy, group)) for name, group in _groups(model).items()}
    return {**values, "metric_replicas": [part.numpy() for part in _metric_replicas(model)]}


def _metric_replicas(model: Any) -> list[Any]:
    """Return each replica's copy of the metric variables.

    Under tf.distribute each replica keeps its own total. Saving only their sum would cause rounding errors
    when the sum is divided among the replicas again.
    """
    return [part for variable in model.metrics_variables for part in getattr(variable.value, "values", ())]


def _have_same_shapes(variables: list[Any], values: list[Any]) -> bool:
    return [tuple(each.shape) for each in variables] == [np.shape(each) for each in values]


def _assign(model: Any, values: dict[str, Any], without: Collection[str]) -> None:
    """Restore all groups of variables except those named in `without`.

    A group whose shapes have changed keeps its initial values. One example is the loss scale, which exists
    only with fp16.
    """
    for name, variables in _groups(model).items():
        if name not in without and _have_same_shapes(variables, values.get(name, [])):
            for variable, value in zip(variables, values.get(name, []), strict=True):
                variable.assign(np.asarray(value).astype(variable.dtype))
    if _METRICS not in without and _have_same_shapes(
        replicas := _metric_replicas(model), values["metric_replicas"]
    ):
        for part, value in zip(replicas, values["metric_replicas"], strict=True):
            part.assign(value)


def _outline(model: Any) -> list[str]:
    layers = [type(layer).__name__ for layer in private.layers_of(model)]
    shapes = [f"a variable of shape {tuple(variable.shape)}" for variable in _lasting_variables(model)]
    return [*(f"a layer of class {name}" for name in layers if name != "InputLayer"), *shapes]


def _require_same_model(saved: list[str], model: Any) -> None:
    for theirs, mine in zip_longest(saved, _outline(model), fillvalue="nothing"):
        if theirs != mine:
            raise KitError(
                f"The checkpoint is from another model, which has {theirs} where this model has {mine}. Use "
                "a separate checkpoint folder for each model."
            )


def _require_finite(model: Any, values: dict[str, Any], iteration: int) -> None:
    for name, variables in _groups(model).items():
        for variable, value in zip(variables, values[name], strict=True):
            if name == _METRICS or "float" not in variable.dtype:
                continue
            # A constant, such as a mask, may hold infinity on purpose.
            if (~np.isfinite(value) if variable.trainable else np.isnan(value)).any():
                raise diverged(variable.path, iteration)
