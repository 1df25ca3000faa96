"""Keep a trainer's extensions, each with its name, trigger and priority, and call their hooks."""

from __future__ import annotations

import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from kit.errors import KitError
from kit.pytorch.launching.group import Group
from kit.pytorch.resuming.plain import restore, state_of
from kit.trainer.training.extension import PRIORITY_READER, PRIORITY_WRITER
from kit.trainer.training.trigger import (
    EACH_ITERATION,
    CountingTrigger,
    SharedTrigger,
    Trigger,
    TriggerFunction,
    TriggerLike,
    always,
    get_trigger,
    restore_trigger,
    trigger_state,
)

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

T = TypeVar("T")


@dataclass(eq=False)
class Entry:
    name: str
    extension: Any
    trigger: TriggerFunction
    priority: float
    call_before_training: bool
    is_restored: bool = False
    has_run: bool = False

    def __post_init__(self) -> None:
        self.is_due = self.trigger

    def call_hook(self, hook: str, *args: Any) -> Any:
        method = getattr(self.extension, hook, None)
        return method(*args) if method else None

    def state_dict(self) -> dict[str, Any]:
        return {"state": state_of(self.extension), "trigger": trigger_state(self.trigger)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(self.extension, state["state"])
        restore_trigger(self.trigger, state["trigger"])
        self.is_restored = True


class ExtensionManager:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        # The extensions that have not yet run in this iteration, or None before the first run. A snapshot is
        # itself an extension, so a resumed run starts by calling those that come after it.
        self.waiting: list[str] | None = None
        self._unclaimed: dict[str, Any] = {}  # The saved states of extensions that may still be added.
        self._loads = 0

    def add(
        self,
        extension: Any,
        name: str | None,
        trigger: TriggerLike,
        priority: float | None,
        call_before_training: bool,
    ) -> Entry:
        if not callable(extension):
            raise TypeError(
                "An extension must be a callable that takes the trainer, or a PyTorch scheduler, not "
                f"{extension!r}."
            )
        if isinstance(extension, type):
            raise TypeError(
                f"`extend` needs an instance, but got a class. Add the brackets: {extension.__name__}()."
            )
        name = self._free_name(extension, name)
        if trigger is None:
            trigger = getattr(extension, "trigger", EACH_ITERATION)
        if hasattr(extension, "_take_trigger"):
            trigger = extension._take_trigger(trigger)
        if priority is None:
            priority = getattr(extension, "priority", PRIORITY_READER)
        # Most extensions run at every iteration. Skipping the IntervalTrigger for them saves time.
        is_due = always if trigger == EACH_ITERATION else get_trigger(trigger)
        entry = self.entries[name] = Entry(name, extension, is_due, priority, call_before_training)
        with suppress(AttributeError):  # A bound method cannot have attributes, and does not need a name.
            extension.name = name
        restore(entry, self._unclaimed.pop(name, None))
        return entry

    def _free_name(self, extension: Any, name: str | None) -> str:
        own_names = (getattr(extension, each, None) for each in ("name", "default_name", "__name__"))
        wanted = name or next(filter(None, own_names), type(extension).__name__)
        if wanted == "training":
            raise ValueError('The extension name "training" is reserved. Pass a different name= to `extend`.')
        free, number = wanted, 0
        while free in self.entries:
            number += 1
            free = f"{wanted}_{number}"
        return free

    def of_type(self, kind: type[T]) -> dict[str, T]:
        return {name: e.extension for name, e in self.entries.items() if isinstance(e.extension, kind)}

    def idle_writer(self) -> str | None:
        """Return the name of an extension that adds to the observation and has not been called yet."""
        writers = (entry for entry in self.entries.values() if entry.priority >= PRIORITY_WRITER)
        return next((entry.name for entry in writers if not entry.has_run), None)

    def in_running_order(self) -> list[Entry]:
        """Sort the entries by descending priority.

        A custom trigger that several extensions share is wrapped, so that it is called once per iteration.
        """
        ordered = sorted(self.entries.values(), key=lambda entry: -entry.priority)
        uses = Counter(id(entry.trigger) for entry in ordered)
        shared: dict[int, SharedTrigger] = {}
        for entry in ordered:
            trigger = entry.trigger
            if uses[id(trigger)] > 1 and trigger is not always and not isinstance(trigger, Trigger):
                entry.is_due = shared.setdefault(id(trigger), SharedTrigger(trigger))
        return ordered

    def initialize(self, entries: list[Entry], trainer: Trainer) -> None:
        """Call the `initialize` hooks, one of which may load a snapshot.

        An uninterrupted run would not call them at this point. To get the same results, a resumed run undoes
        what they do to the random generators, and what restored extensions do to the optimizers' settings.
        """
        accelerator = trainer.accelerator
        randomness = None if self.waiting is None else accelerator.state_dict()
        # The others may need `out`, which a named run chooses only now.
        first = [entry for entry in entries if getattr(entry.extension, "_chooses_folder", False) is True]
        for entry in dict.fromkeys([*first, *entries]):
            if getattr(entry.trigger, "finished", False):
                continue
            loads, optimizers = self._loads, trainer.updater.get_all_optimizers().values()
            groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
            settings = [(group, dict(group)) for group in groups if entry.is_restored]
            entry.call_hook("initialize", trainer)
            if self._loads > loads:
                randomness = accelerator.state_dict()
            else:
                for group, before in settings:
                    group.update(before)
        if randomness is not None:
            accelerator.load_state_dict(randomness)

    def call_before_loop(self, entries: list[Entry], trainer: Trainer) -> None:
        """Call the extensions that run before training, or those that a snapshot left waiting."""
        if self.waiting is None:
            first = [entry for entry in entries if entry.call_before_training and trainer.is_before_training]
        else:
            first = [entry for entry in entries if entry.name in self.waiting]
            for entry in entries:
                if isinstance(entry.trigger, CountingTrigger) and entry not in first:
                    entry.trigger.join(trainer)
        self.call_due(first, trainer, forced=trainer.is_before_training)

    def call_due(self, entries: list[Entry], trainer: Trainer, *, forced: bool = False) -> None:
        names = [entry.name for entry in entries]
        for done, entry in enumerate(entries, 1):
            self.waiting = names[done:]
            if forced or entry.is_due(trainer):
                entry.extension(trainer)
                entry.has_run = True
        self.waiting = []

    def state_dict(self) -> dict[str, Any]:
        states = {name: entry.state_dict() for name, entry in self.entries.items()}
        return {"extensions": states, "waiting": self.waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loads += 1
        self._unclaimed = state["extensions"]
        for name, entry in self.entries.items():
            restore(entry, self._unclaimed.pop(name, None))
        self.waiting = state["waiting"]


def require_same_in_all_processes(entries: list[Entry], trainer: Trainer, group: Group) -> None:
    mine = [entry.name for entry in entries if entry.call_hook("_needs_all_processes", trainer)]
    if any(theirs != mine for theirs in group.gather_objects(mine)):
        raise KitError(
            "Evaluators and snapshot extensions must be added in every process, because all processes take "
            "part in them. Remove the `if acc.is_main` around them. Only the main process writes files."
        )


def call_on_error(entries: list[Entry], trainer: Trainer, error: Exception) -> None:
    for entry in entries:
        try:
            entry.call_hook("on_error", trainer, error, error.__traceback__)
        except Exception as second:
            warnings.warn(
                f"While handling the error, `on_error` of {entry.name} also failed: {second!r}", stacklevel=3
            )
