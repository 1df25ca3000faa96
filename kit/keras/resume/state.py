"""Describe, capture and restore the state of a call of `fit`."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kit.checkpoints.driver import Driver
from kit.checkpoints.frozen import Place
from kit.checkpoints.identity import Difference
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress
from kit.display.frontend import print_line
from kit.keras.engine import optimizers
from kit.keras.resume import archive, describing, variables
from kit.keras.resume.callbacks import Memories
from kit.keras.resume.feeds import Position


class FitState(Driver):
    ending = archive.ENDING
    pattern = NamePattern("checkpoint-{.iteration}" + ending, SimpleNamespace(iteration=0))
    synced: Any  # A callback. On JAX, reading its `model` brings the model's variables up to date.

    def __init__(self, model: Any, callbacks: list[Any], history: Any, precision: str) -> None:
        self._model, self._callbacks, self._history, self._precision = model, callbacks, history, precision
        self.memories, self.at = Memories(callbacks), Position(seed=random.getrandbits(32))
        self.data: dict[str, Any] = {}
        self.saved: dict[str, Any] | None = None  # The checkpoint, until training has started from it.
        self.is_stopped = False
        self._changes: list[Difference] = []
        self._began = time.monotonic()

    def say(self, text: str) -> None:
        print_line(text)

    def known(self) -> dict[int, str]:
        known = {id(self._model): "the model"}
        for name, optimizer in optimizers(self._model).items():
            known[id(optimizer)] = known[id(variables.unscaled(optimizer))] = f"the {name}"
        return known

    def describe(self) -> dict[str, Any]:
        training = describing.describe(self._model, self._callbacks, self.known())
        return {**self.data, **training, **self.memories.settings(), "the precision": self._precision}

    def schedules(self) -> list[str]:
        return [describing.SCHEDULER, *(f"the {name}" for name in optimizers(self._model))]

    def capture(self) -> dict[str, Any]:
        model = self.synced.model
        values = variables.fetch(model)
        variables.require_finite(model, values, self.at.iteration)
        self._history.seconds = time.monotonic() - self._began
        return {
            "outline": variables.outline(model),
            "position": asdict(self.at),
            "stopped": self.is_stopped,
            "seconds": self._history.seconds,
            "variables": values,
            "callbacks": self.memories.fetch(),
        }

    def frozen(self, state: Mapping[str, Any]) -> Iterable[Place]:
        frozen = set(map(id, self._model.non_trainable_weights))
        return [
            ("variables", "model", at) for at, each in enumerate(self._model.variables) if id(each) in frozen
        ]

    def write_file(self, content: Any, path: Path) -> None:
        archive.write(content, path)

    def read_file(self, path: Path) -> Any:
        return archive.read(path)

    def progress(self, state: Mapping[str, Any]) -> Progress:
        at = state["position"]
        return Progress(at["iteration"], at["epoch"] + (0.5 if at["step"] else 0))

    def restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        """Take the position. `assign` follows once the callbacks have begun, because that resets them."""
        variables.require_same_model(state["outline"], self._model)
        self.saved, self._changes, self.at = state, changes, Position(**state["position"])
        self.is_stopped = state["stopped"] and not changes and self.memories.has_all(state["callbacks"])
        has_metrics = variables.fits(self._model.metrics_variables, state["variables"][variables.METRICS])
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
            without.append(variables.RATES)
        if not self.at.step:
            without.append(variables.METRICS)
        variables.assign(self._model, self.saved["variables"], without)
        self.memories.restore(self.saved["callbacks"])
