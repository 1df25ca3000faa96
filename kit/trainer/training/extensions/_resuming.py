"""Describe, capture and restore a Trainer for the life cycle of its checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from kit.checkpoints import frozen
from kit.checkpoints.identity import Data, Difference, attributes_of, describe_hook, objects
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress
from kit.checkpoints.store import diverged
from kit.pytorch.launching.group import current_group
from kit.pytorch.resuming import loading
from kit.pytorch.resuming.describing import BATCH_SIZE, BATCHING, DATA, of_source
from kit.pytorch.resuming.loading import non_finite
from kit.pytorch.resuming.parts import TorchDriver
from kit.pytorch.resuming.plain import from_plain, state_of
from kit.trainer.iterators.loader import LoaderIterator
from kit.trainer.training._loop import SPLIT_VERSION, require_known_format
from kit.trainer.training.extensions.evaluator import Evaluator
from kit.trainer.training.extensions.schedulers import LRScheduler
from kit.trainer.training.extensions.shifts import _Shift
from kit.trainer.training.extensions.snapshot_writers import ThreadWriter
from kit.trainer.training.updater import StandardUpdater

if TYPE_CHECKING:
    from kit.trainer.training._entries import Entry
    from kit.trainer.training._loop import Loop

_ACCESSORS = (".get_optimizer", ".get_all_optimizers", ".get_all_models")


def progress_of(trainer: Loop) -> Progress:
    updater = trainer.updater
    # The batch that completes an epoch may reach into the next one.
    counter = "epoch" if getattr(updater, "is_new_epoch", False) else "epoch_detail"
    return Progress(updater.iteration, getattr(updater, counter, 0))


def non_finite_weight(state: Any, trainer: Loop) -> str | None:
    saved = (state.get("updater") or {}).get("models", {})
    for name, model in trainer.updater.get_all_models().items():
        if isinstance(model, nn.Module) and (found := non_finite(saved.get(name) or {}, model)):
            return f"{name}/{found}"
    return None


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


class TrainerState(TorchDriver):
    shares_folder = True

    def __init__(
        self, trainer: Loop, filename: str | Callable[[Loop], str], writer: Any, splits: bool
    ) -> None:
        self._trainer, self._filename, self._writer, self._splits = trainer, filename, writer, splits
        self.group, self.parts = current_group(), trainer._parts()
        self.pattern = NamePattern("" if callable(filename) else filename, trainer)
        self._iterators: dict[str, Any] = getattr(trainer.updater, "_iterators", {})

    def describe(self) -> dict[str, Any]:
        things = {**self.parts.describe(), **self.parts.prepared, "the updater": self._trainer.updater}
        for name, iterator in self._iterators.items():
            things |= _of_iterator(iterator, _suffix(name))
        acting = []
        for name, entry in self._trainer._entries.items():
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
        shifts = [
            name for name, entry in self._trainer._entries.items() if isinstance(entry.extension, _Shift)
        ]
        return [*super().schedules(), *shifts]

    def file_name(self, at: Progress) -> str:
        name = self._filename
        return name(self._trainer) if callable(name) else name.format(self._trainer)

    def capture(self) -> dict[str, Any]:
        state = self._trainer.state_dict()
        if spoilt := non_finite_weight(state, self._trainer):
            raise diverged(spoilt, self._trainer.updater.iteration)
        return state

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
        writers = [getattr(entry.extension, "writer", None) for entry in self._trainer._entries.values()]
        for writer in writers:
            # This state records the best model as saved, so wait until that file is complete.
            if isinstance(writer, ThreadWriter):
                writer.wait()
        folder = Path(self._trainer.out).expanduser()
        self._writer(
            str(path.relative_to(folder) if path.is_relative_to(folder) else path), str(folder), state
        )
        self._writer.then(then) if isinstance(self._writer, ThreadWriter) else then()

    def verify(self, state: Any) -> None:
        require_known_format(state)
        if spoilt := non_finite_weight(state, self._trainer):
            raise ValueError(f"{spoilt} holds NaN or infinity")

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
