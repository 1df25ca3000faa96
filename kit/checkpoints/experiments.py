"""Choose the folder of a named run among those of its experiments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kit.checkpoints import lock, places, record, status
from kit.checkpoints.identity import Difference
from kit.checkpoints.record import Record
from kit.errors import KitError


class Choice(NamedTuple):
    folder: Path
    earlier: list[Path]  # The same experiment's folders in earlier outputs.
    message: str = ""


class _Experiment(NamedTuple):
    folder: Path
    record: Record
    changes: list[Difference]
    is_attached: bool


def listed(items: Sequence[object], most: int = 4) -> str:
    more = f"; and {len(items) - most} more" if len(items) > most else ""
    return "; ".join(map(str, items[:most])) + more


def unfinished_error(folder: Path, changes: Sequence[Difference]) -> KitError:
    anew = "give `kit kaggle run` another folder with -o" if status.session() else "detach that input"
    return KitError(
        f"The attached run in {folder} is unfinished, and differs from this program: {listed(changes)}. To "
        f"continue it, undo the change or pass accept_changes=True. To start afresh, {anew}."
    )


def choose(
    root: Path, others: Sequence[Path], changes_from: Callable[[Record], list[Difference]], accept: bool
) -> Choice:
    """`others` are further places with experiments, or the folders of single experiments."""
    attached = places.earlier_outputs(root)
    found = [
        _Experiment(folder, saved, changes_from(saved), place in attached)
        for place in (root, *others, *attached)
        for folder in (place, *sorted(place.glob("*/")))
        if (saved := record.read(folder)) and record.has_work(folder)
    ]
    # First the experiments that fit, by their progress, and then the others from the latest one.
    found.sort(key=lambda each: -(each.folder / record.FILE).stat().st_mtime)
    found.sort(key=lambda each: (1, 0) if each.changes else (-each.record.epoch, -each.record.iteration))
    taken = {each.folder.name for each in found}
    if found and (accept or not found[0].changes):
        same = [each.folder for each in found if each.changes == found[0].changes]
        if own := next((folder for folder in same if folder.parent == root), None):
            return Choice(
                own, [folder for folder in same if folder.parent != root and folder.name == own.name]
            )
        return Choice(_free_folder(root, taken, same[0].name), same[:1])
    for each in found:
        # A folder of the same name here has taken over from the attached one.
        is_pending = each.is_attached and each.record.iteration and not each.record.finished
        if is_pending and not record.has_work(root / each.folder.name):
            raise unfinished_error(each.folder, each.changes)
    folder = _free_folder(root, taken)
    if found:
        old, reason = found[0].folder, f"because {listed(found[0].changes)}"
    elif older := [each for each in root.glob("*/") if record.has_work(each) and each.name != "rehearsal"]:
        old, reason = older[0], f"because it is not known which experiment {older[0]} holds"
    else:
        return Choice(folder, [])
    advice = f'kit.Checkpoints("{old}", accept_changes=True)'
    if old.parent != root:
        advice = "accept_changes=True"
    return Choice(
        folder,
        [],
        f"Starting a new experiment in {folder}, {reason}. To continue {old} instead, use {advice}.",
    )


def _free_folder(root: Path, taken: set[str], *preferred: str) -> Path:
    numbered = (name for number in itertools.count(1) if (name := f"run-{number}") not in taken)
    folders = (root / name for name in itertools.chain(preferred, numbered))
    return next(folder for folder in folders if not record.has_work(folder) and not lock.is_taken(folder))
