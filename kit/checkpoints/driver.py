"""What a way of training tells the life cycle: how to describe, capture and restore its state."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kit.checkpoints.frozen import Place
from kit.checkpoints.identity import Difference
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress, Record

T = TypeVar("T")


class OneProcess:
    """The part of `kit.pytorch`'s process group that the life cycle uses."""

    rank = 0

    def broadcast(self, value: T) -> T:
        return value

    def maximum(self, values: list[int]) -> list[int]:
        return values


class Driver:
    pattern: NamePattern  # Matches the names of the checkpoints.
    ending = ""  # The extension of the files that `write_file` writes.
    shares_folder = False  # Whether other writers may have unfinished files in the folder.
    group: Any = OneProcess()

    def say(self, text: str) -> None:
        print(text, flush=True)

    def describe(self) -> dict[str, Any]:
        """Return the things that define the experiment, by the names that messages use."""
        raise NotImplementedError

    def known(self) -> dict[int, str]:
        """Name the models, optimizers and weights by their id, for the things that refer to them."""
        return {}

    def schedules(self) -> Collection[str]:
        """Return the described things that are schedules. Their length is part of the experiment."""
        return ()

    def allows(self, change: Difference, saved: Record) -> bool:
        """Return whether the run is still the same experiment after this change."""
        return change.is_rounding or (change.root not in self.schedules() and saved.allows_length(change))

    def file_name(self, at: Progress) -> str:
        return f"checkpoint-{at.iteration}{self.ending}"

    def capture(self) -> dict[str, Any]:
        """Return a copy of the state on the host. Every process calls this."""
        raise NotImplementedError

    def frozen(self, state: Mapping[str, Any]) -> Iterable[Place]:
        return ()

    def omitted(self) -> Collection[str]:
        """Return the described things that have turned out not to belong to the run."""
        return ()

    def write_file(self, content: Any, path: Path) -> None:
        raise NotImplementedError

    def write(self, state: dict[str, Any], path: Path, then: Callable[[], None]) -> None:
        """Write a checkpoint, and call `then` once it is complete."""
        self.write_file(state, path)
        then()

    def read_file(self, path: Path) -> Any:
        raise NotImplementedError

    def verify(self, state: Any) -> None:
        """Raise KitError for an unknown format. Any other exception marks the checkpoint as damaged."""

    def progress(self, state: Mapping[str, Any]) -> Progress:
        raise NotImplementedError

    def old_settings(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the settings in a checkpoint from before there were records."""
        return dict(state.get("settings", {}))

    def restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        """Load the state, but keep the program's side of the accepted changes. Every process calls this."""
        raise NotImplementedError
