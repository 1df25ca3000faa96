"""The identity of a run: a description of everything that makes it this experiment and not another."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kit.checkpoints.identity.comparing import Difference, Tree, without_arrays, without_drift
from kit.checkpoints.identity.describing import Describer
from kit.checkpoints.identity.objects import Options, attributes_of, is_users_code

__all__ = [
    "Data",
    "Described",
    "Describer",
    "Difference",
    "Identity",
    "Options",
    "Tree",
    "attributes_of",
    "describe_hook",
]

# For each object that a run has used, by id: its description before that run, and after it. A cell that runs
# again passes the same optimizer, whose learning rate the schedule has lowered in the meantime.
_drift: dict[int, tuple[Tree, Tree]] = {}


class Data(NamedTuple):
    """Marks a value as data, in which a path stands for the contents of its files."""

    value: Any


class Described(NamedTuple):
    """A description that the caller has made itself."""

    tree: Tree


class Identity:
    """Describes the things of one run. `known` names its models, optimizers and weights by their id."""

    def __init__(self, known: Mapping[int, str], folder: Path) -> None:
        self.known, self._folder = dict(known), folder
        self._things: dict[str, tuple[Any, Tree]] = {}
        self._arrays: dict[int, tuple[Any, Tree]] = {}

    def describe(self, things: Mapping[str, Any]) -> dict[str, Tree]:
        self._arrays.clear()
        trees = {}
        for name, thing in things.items():
            trees[name] = self._describe(name, thing)
            if id(_bare(thing)) in _drift:
                trees[name] = without_drift(trees[name], *_drift[id(_bare(thing))])
            self._things.setdefault(name, (thing, trees[name]))
        return trees

    def _describe(self, name: str, thing: Any) -> Tree:
        if isinstance(thing, Described):
            return thing.tree
        return self.describer(name).describe(_bare(thing), isinstance(thing, Data))

    def describer(self, name: str) -> Describer:
        others = {key: each for key, each in self.known.items() if not each.startswith(f"{name}.")}
        return Describer(others, [self._folder], self._arrays)

    def note_drift(self) -> None:
        """Remember how the things look now that a checkpoint or training has changed them."""
        for name, (thing, before) in self._things.items():
            value = _bare(thing)
            # Plain values cannot be referred to weakly, and the kit changes none of them.
            with suppress(TypeError):
                if id(value) not in _drift:
                    weakref.finalize(value, _drift.pop, id(value), None)
                _drift[id(value)] = before, self._describe(name, thing)


def describe_hook(hook: Any, known: Mapping[int, str], accessors: Collection[str]) -> Described | None:
    """Describe a user's callback or extension, or return None if it only watches training.

    It can act on training if it refers to a `known` part, or uses one of the attributes that lead to them.
    """
    describer = Describer(known)
    tree = describer.describe(hook) if is_users_code(hook) else None
    # Its arrays are often noise or examples to plot, which another device would draw differently.
    return Described(without_arrays(tree)) if describer.reached & {*known.values(), *accessors} else None


def _bare(thing: Any) -> Any:
    return thing.value if isinstance(thing, Data) else thing
