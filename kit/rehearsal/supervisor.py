"""Supervise a rehearsal: give the program a folder for its notes, and restore the user's files afterwards."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kit.rehearsal import originals
from kit.rehearsal.steps import GAVE_UP, TRAINED, max_steps

CAVEAT = (
    "This was a rehearsal with shortened loops. If the error is about a length or a missing result, "
    "it may not occur in a full run."
)


@dataclass
class Notes:
    """What happened in a rehearsal. It is filled in when the program has ended."""

    trained: bool = False
    gave_up: bool = False


@contextmanager
def supervised(environment: dict[str, str], folder: Path, echo: Callable[[str], None]) -> Iterator[Notes]:
    """Add the rehearsal's folder to `environment`. Outside a rehearsal, do nothing."""
    notes = Notes()
    if not max_steps(environment):
        yield notes
        return
    store = Path(tempfile.mkdtemp(prefix="kit-rehearsal-")).resolve()
    environment["KIT_REHEARSAL"] = str(store)
    originals.begin(store)
    try:
        yield notes
    finally:
        notes.trained, notes.gave_up = (store / TRAINED).exists(), (store / GAVE_UP).exists()
        try:
            restored = originals.restore(store)
            _list("The rehearsal changed these files, and they have been restored", restored, echo)
        except OSError as error:
            raise OSError(
                f"A file that the rehearsal changed could not be restored ({error}). Copies are in {store}: "
                "each NAME.original belongs at the path that NAME.path holds."
            ) from error
        made = (path for path in originals.created(store) if path.is_relative_to(folder.resolve()))
        _list("The rehearsal created these files, which a full run should not start from", made, echo)
        shutil.rmtree(store, ignore_errors=True)


def _list(heading: str, paths: Iterable[Path], echo: Callable[[str], None]) -> None:
    if names := sorted(map(str, paths)):
        more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        echo(f"\n{heading}: {', '.join(names[:5])}{more}.\n")
