"""Describe, capture and restore a Trainer for the life cycle of its checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.checkpoints import frozen
from kit.checkpoints.identity import Data, Difference, attributes_of, describe_hook, objects
from kit.checkpoints.record import Progress
from kit.pytorch.resuming import loading
from kit.pytorch.resuming.describing import BATCH_SIZE, BATCHING, DATA, of_source
from kit.pytorch.resuming.parts import TorchDriver
from kit.pytorch.resuming.plain import from_plain, state_of
from kit.trainer.iterators.adapters import LoaderIterator
from kit.trainer.training.extension import output_path
from kit.trainer.training.extensions.evaluator import Evaluator
from kit.trainer.training.extensions.schedulers import LRScheduler
from kit.trainer.training.extensions.shifts import _Shift
from kit.trainer.training.extensions.snapshot_writers import ThreadWriter, after_writing
from kit.trainer.training.manager import Entry
from kit.trainer.training.state import SPLIT_VERSION, finite_state, non_finite_weight, require_known_format
from kit.trainer.training.updater import StandardUpdater

if TYPE_CHECKING:
    from kit.trainer.training.extensions.snapshots import Snapshot
    from kit.trainer.training.trainer import Trainer

_ACCESSORS = (".get_optimizer", ".get_all_optimizers", ".get_all_models")


def progress_of(trainer: Trainer) -> Progress:
    updater = trainer.updater
    # The batch that completes an epoch may reach into the next one.
    counter = "epoch" if getattr(updater, "is_new_epoch", False) else "epoch_detail"
    return Progress(updater.iteration, getattr(updater, counter, 0))


@attributes_of.register
def _(updater: StandardUpdater) -> dict[str, Any]:
    options = {"accumulate": updater._batches_per_step, "clip_norm": updater._clip_norm}
    public = {
        k: v for k, v in objects.public_attributes(updater).items() if k not in ("iteration", "accelerator")
    }
    return {**options, "loss_weight": updater._loss_weight, **public}


@attributes_of.register
def _(shift: _Shift) -> dict[str, Any]:
    return {name.lstrip("_"): value for name, value in vars(shift).items() if name not in ("_t", "name")}


def _of_iterator(iterator: Any, suffix: str) -> dict[str, Any]:
    if isinstance(iterator, LoaderIterator):
        return of_source(iterator.source, suffix)
    things = {
        DATA: Data(getattr(iterator, "dataset", iterator)),
        BATCH_SIZE: getattr(iterator, "batch_size", None),
        BATCHING: {"order_sampler": getattr(iterator, "order_sampler", None)},
    }
    return {name + suffix: thing for name, thing in things.items()}


def _suffix(name: str) -> str:
    return "" if name == "main" else f" of {name}"


def _interval(entry: Entry) -> Any:
    trigger = getattr(getattr(entry.extension, "_means", None), "trigger", entry.trigger)
    return {name: getattr(trigger, name, None) for name in ("period", "points", "unit")}


class SnapshotDriver(TorchDriver):
    """With `splits`, large frozen weights are written once, to a second file."""

    shares_folder = True

    def __init__(self, trainer: Trainer, snapshot: Snapshot, splits: bool) -> None:
        self._trainer, self._snapshot, self._splits = trainer, snapshot, splits
        self.group, self.parts = trainer._strategy.group, trainer._state.parts(trainer)
        self.pattern = snapshot._pattern(trainer)
        self._iterators: dict[str, Any] = getattr(trainer.updater, "_iterators", {})

    def describe(self) -> dict[str, Any]:
        things = {**self.parts.describe(), **self.parts.prepared, "the updater": self._trainer.updater}
        for name, iterator in self._iterators.items():
            things |= _of_iterator(iterator, _suffix(name))
        acting = []
        for name, entry in self._trainer._manager.entries.items():
            extension = entry.extension
            if isinstance(extension, Evaluator):
                for key, iterator in extension._iterators.items():
                    things[f"{DATA}{_suffix(key)} of {name}"] = _of_iterator(iterator, "")[DATA]
                continue
            if isinstance(extension, _Shift):
                things[name] = extension
            elif not isinstance(extension, LRScheduler):
                if not (described := describe_hook(extension, self.known(), _ACCESSORS)):
                    continue
                things[f"the extension {name}"] = described
            acting.append(name)
            things[f"the trigger of {name}"] = _interval(entry)
        return things | {"the list of extensions that act on training": ", ".join(sorted(acting)) or "empty"}

    def schedules(self) -> list[str]:
        return [*super().schedules(), *self._trainer._manager.of_type(_Shift)]

    def file_name(self, at: Progress) -> str:
        return self._snapshot._name(self._trainer)

    def capture(self) -> dict[str, Any]:
        return finite_state(self._trainer)

    def frozen(self, state: Mapping[str, Any]) -> Iterable[frozen.Place]:
        models = (state["updater"] or {}).get("models", {}) if self._splits else {}
        return [
            ("updater", "models", name, key)
            for name, model in self._trainer.updater.get_all_models().items()
            for key in self.parts.frozen(model, models.get(name) or {})
        ]

    def write(self, state: dict[str, Any], path: Path, then: Callable[[], None]) -> None:
        if frozen.KEY in state:
            state["version"] = SPLIT_VERSION
        for entry in self._trainer._manager.entries.values():
            # This state records the best model as saved, so wait until that file is complete.
            if isinstance(other := getattr(entry.extension, "writer", None), ThreadWriter):
                other.wait()
        folder, writer = output_path(self._trainer), self._snapshot.writer
        writer(str(path.relative_to(folder) if path.is_relative_to(folder) else path), str(folder), state)
        after_writing(writer, then)

    def verify(self, state: Any) -> None:
        require_known_format(state)
        if weight := non_finite_weight(state, self._trainer):
            raise ValueError(f"{weight} holds NaN or infinity")

    def progress(self, state: Mapping[str, Any]) -> Progress:
        updater = state["updater"] or {}
        return Progress(
            updater.get("iteration", 0), (updater.get("iterators", {}).get("main") or {}).get("epoch", 0)
        )

    def restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        changed = {change.root for change in changes}
        for name, iterator in self._iterators.items():
            # A position that counts batches means nothing at another batch size. The epoch then starts again.
            counted = (DATA, BATCH_SIZE, BATCHING) if isinstance(iterator, LoaderIterator) else (DATA,)
            saved = state["updater"]["iterators"]
            if changed & {each + _suffix(name) for each in counted} and hasattr(iterator, "reset"):
                iterator.reset()
                saved[name] = {**state_of(iterator), "epoch": saved[name]["epoch"]}
        if details := from_plain(state.get("details")):
            self.parts.regroup(details, may_shrink=details["groups"].keys() - changed)
            edited = {change.root + change.place for change in changes}
            state["details"]["flags"] = {k: v for k, v in details["flags"].items() if k not in edited}
        with loading.keeping_new(self.parts.named, changed):
            self._trainer.load_state_dict(state)
