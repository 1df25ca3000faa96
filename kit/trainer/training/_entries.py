"""A trainer's extensions, each with its name, trigger and priority."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kit.pytorch.resuming.plain import restore, state_of
from kit.trainer.training.extension import EACH_ITERATION, PRIORITY_READER
from kit.trainer.training.trigger import (
    SharedTrigger,
    Trigger,
    TriggerFunction,
    TriggerLike,
    always,
    get_trigger,
    restore_trigger,
    trigger_state,
)


@dataclass(eq=False)
class Entry:
    name: str
    extension: Any
    trigger: TriggerFunction
    priority: float
    call_before_training: bool
    is_restored: bool = False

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


def _free_name(extension: Any, name: str | None, taken: Container[str]) -> str:
    own_names = (getattr(extension, attribute, None) for attribute in ("name", "default_name", "__name__"))
    wanted = name or next(filter(None, own_names), type(extension).__name__)
    if wanted == "training":
        raise ValueError('The name "training" is reserved. Give the extension another with name=.')
    free, number = wanted, 0
    while free in taken:
        number += 1
        free = f"{wanted}_{number}"
    return free


def make_entry(
    extension: Any,
    name: str | None,
    trigger: TriggerLike,
    priority: float | None,
    call_before_training: bool,
    taken: Container[str],
) -> Entry:
    if not callable(extension):
        raise TypeError(f"An extension is a callable on the trainer or a scheduler, not {extension!r}.")
    if isinstance(extension, type):
        raise TypeError(f"Extend the trainer with an instance: {extension.__name__}(), with the brackets.")
    name = _free_name(extension, name, taken)
    if trigger is None:
        trigger = getattr(extension, "trigger", EACH_ITERATION)
    if hasattr(extension, "take_trigger"):
        trigger = extension.take_trigger(trigger)
    if priority is None:
        priority = getattr(extension, "priority", PRIORITY_READER)
    # Most extensions run each iteration, and asking an IntervalTrigger about that would only cost time.
    ask = always if trigger == EACH_ITERATION else get_trigger(trigger)
    entry = Entry(name, extension, ask, priority, call_before_training)
    with suppress(AttributeError):  # A bound method takes no attributes, and needs none.
        extension.name = name
    return entry


def in_running_order(entries: Iterable[Entry]) -> list[Entry]:
    """By falling priority. A user's trigger that several extensions share is asked once for all of them."""
    ordered = sorted(entries, key=lambda entry: -entry.priority)
    uses = Counter(id(entry.trigger) for entry in ordered)
    shared: dict[int, SharedTrigger] = {}
    for entry in ordered:
        if (
            uses[id(entry.trigger)] > 1
            and entry.trigger is not always
            and not isinstance(entry.trigger, Trigger)
        ):
            entry.is_due = shared.setdefault(id(entry.trigger), SharedTrigger(entry.trigger))
    return ordered


@contextmanager
def keeping_settings(optimizers: Iterable[Any]) -> Iterator[list[Any]]:
    """Undo changes to learning rates and the like, unless the block empties the list that it is given."""
    settings = [(group, dict(group)) for each in optimizers for group in getattr(each, "param_groups", ())]
    yield settings
    for group, before in settings:
        group.update(before)
