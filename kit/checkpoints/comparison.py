"""Compare the running program with a saved run, and decide whether it may continue that run."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kit.checkpoints import version_1
from kit.checkpoints.driver import Driver
from kit.checkpoints.experiments import listed
from kit.checkpoints.identity import Difference, Identity, Tree
from kit.checkpoints.identity.comparing import differences
from kit.checkpoints.identity.hashing import digest
from kit.checkpoints.identity.variables import is_about_the_machine
from kit.checkpoints.policy import Checkpoints
from kit.checkpoints.record import Record
from kit.errors import KitError

# For each model or optimizer that a run has trained, by id: that run's place, and a digest of its record.
_trained_by: dict[int, tuple[Path, str]] = {}


def trained_by(part: Any) -> tuple[Path, str] | None:
    return _trained_by.get(id(part))


def note_trained(part: Any, run: tuple[Path, str] | None) -> None:
    if run and hasattr(part, "__weakref__"):
        if id(part) not in _trained_by:
            weakref.finalize(part, _trained_by.pop, id(part), None)
        _trained_by[id(part)] = run


class Comparison:
    def __init__(self, checkpoints: Checkpoints, driver: Driver) -> None:
        self._checkpoints, self._driver, self._known = checkpoints, driver, driver.known()
        self._place = (checkpoints._experiments or checkpoints.folder).resolve()
        self.identity = Identity(self._known, self._place)
        self.mine: dict[str, Tree] = {}
        self.length: float | None = None
        self.unit = "epoch"
        self._things: dict[str, Any] = {}
        self._accepted: list[Difference] = []

    def describe_program(self) -> None:
        settings = {k: v for k, v in self._checkpoints._settings.items() if not is_about_the_machine(k, v)}
        self.add(self._driver.describe() | {f"the setting {name}": value for name, value in settings.items()})
        self.mine["the list of settings"] = ", ".join(sorted(settings)) or "empty"
        # Weights are not compared, so a second stage must notice in this way that the first one was edited.
        for name, part in self._parts().items():
            place, earlier = _trained_by.get(id(part), (self._place, ""))
            if place != self._place:
                self.mine[f"the earlier training of {name}"] = earlier

    def add(self, things: Mapping[str, Any]) -> None:
        self._things |= things
        self.mine |= self.identity.describe(things)

    def _parts(self) -> dict[str, Any]:
        return {name: thing for name, thing in self._things.items() if self._known.get(id(thing)) == name}

    def note_training(self, record: str) -> None:
        """Remember that the program's objects now hold the run with this record."""
        self.identity.note_drift()
        for part in self._parts().values():
            note_trained(part, (self._place, digest(record)) if record else None)

    def require_untrained(self) -> None:
        """Raise if a new experiment would start from the weights of another one of the same name."""
        for name, part in self._parts().items():
            if id(part) in _trained_by and _trained_by[id(part)][0] == self._place:
                raise KitError(
                    f"This would be a new experiment, but {name} has been trained by another one in "
                    f"{self._place}. Run the cells that create it again. To continue that experiment with "
                    "the new settings instead, pass accept_changes=True."
                )

    def differences_from(self, saved: Record) -> list[Difference]:
        return differences(saved.identity, self.mine)

    def changes_from(self, saved: Record, old_settings: Mapping[str, Any] | None = None) -> list[Difference]:
        """Return what makes this program another experiment than the saved one."""
        found = self.differences_from(saved) + version_1.changes(old_settings or {}, self._things, self.mine)
        found = [change for change in found if not self._driver.allows(change, saved)]
        found += saved.overshoot(self.length, self.unit)
        return [change for change in found if change not in self._accepted]

    def accept(self, changes: list[Difference], record: Record, path: Path) -> list[str]:
        """Raise unless the changes are accepted. Then make them part of the record, and say so."""
        if changes and not self._checkpoints.accept_changes:
            anew = "give it another name" if self._checkpoints._experiments else "choose another folder"
            raise KitError(
                f"Cannot resume from {path}, because that run differs from this program: {listed(changes)}. "
                "To resume it, undo the change, or pass accept_changes=True to continue with the new "
                f"settings. To start afresh, {anew}."
            )
        self._accepted += changes
        differing = self.differences_from(record)
        # The saved description stays where it still holds, so that files added to a folder never join it.
        record.identity = (
            self.mine | record.identity | {each.root: self.mine[each.root] for each in differing}
        )
        news = [f"Continuing with the new settings: {listed(changes)}."] if changes else []
        if rounded := [change for change in differing if change.is_rounding]:
            news.append(f"The run continues, although {listed(rounded)}.")
        return news
