"""`kit.Checkpoints`: the user's options for saving and resuming a run."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.checkpoints import places
from kit.checkpoints.budget import Budget, Schedule
from kit.checkpoints.store import Folder, as_folders
from kit.runtime.platforms import require_mounted


class Checkpoints:
    """Says where a run saves its checkpoints, how often, and for how long it may train.

    Pass it to `Accelerator.resume`, to a Keras runtime's `fit`, to a `Trainer` or to
    `kit.data.cross_validate`. When you run the same code again, training resumes from the newest checkpoint
    in the folder. If the model, the data or a setting has changed, resuming raises `KitError`. To have the
    kit choose a lasting folder for each experiment instead, use `Checkpoints.named`.

    Args:
        folder: The folder for this run's checkpoints. Give each run its own. To outlast the session, the
            folder must be on Drive on Colab, and under `/kaggle/working` on Kaggle.
        every: How often to save, as a number and a unit. The units are "second", "minute", "hour",
            "iteration" and "epoch". If saving is slow, an interval of time is lengthened so that saving takes
            under 2% of the run.
        keep: How many of the newest checkpoints to keep. Older ones are deleted.
        hours: A time budget, counted from now. Shortly before it ends, the run saves a checkpoint and stops.
            The default is the session limit of Colab or Kaggle, counted from the start of the session, and no
            limit on other machines.
        resume_from: One or more other folders to look for checkpoints in. They are only read, and their names
            may contain wildcards. If there is nothing to resume, the run raises `KitError`. Attached
            outputs of Kaggle notebooks are found without this argument.
        settings: Further values that must stay the same when the run resumes, as a dict, a Namespace, a
            dataclass or a class. They may be numbers, data, functions or other objects. The kit compares the
            model, the optimizer, the data, the seed and the precision without this argument.
        accept_changes: If True, a run whose settings, code or data have changed continues with the new ones.

    Attributes:
        folder: The run's folder. With `named`, it is the folder of all the experiments until a run opens one.

    Raises:
        ValueError: `folder` is not a path, `every` is not a valid interval, `keep` is below 1, or `hours` is
            not above 0.
        KitError: `folder` is on Google Drive, and Drive is not mounted.

    Example:
        >>> import kit, torch
        >>> from kit.pytorch import Accelerator
        >>> acc = Accelerator(device="cpu")
        >>> model = acc.prepare(torch.nn.Linear(4, 2))
        >>> checkpoints = kit.Checkpoints("runs/linear", every=(1, "epoch"))
        >>> list(acc.resume(checkpoints, model=model).epochs(2))
        [0, 1]
        >>> list(acc.resume(checkpoints, model=model).epochs(3))
        Resum...
        [2]
    """

    def __init__(
        self,
        folder: Folder,
        every: tuple[float, str] = (10, "minute"),
        *,
        keep: int = 2,
        hours: float | None = None,
        resume_from: Folder | Iterable[Folder] | None = None,
        settings: Any = None,
        accept_changes: bool = False,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder).strip():
            raise ValueError(f'Name a folder for the checkpoints, such as "runs/cnn", not {folder!r}.')
        schedule = Schedule(every)
        if not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be a whole number of at least 1, not {keep!r}.")
        self.folder = Path(folder).expanduser()
        require_mounted(self.folder)
        self.every = (schedule.period, schedule.unit)
        self.keep, self.accept_changes = keep, accept_changes
        self._resume_from, self._budget = as_folders(resume_from), Budget(hours)
        self._settings = _as_dict(settings)
        self._experiments: Path | None = None  # With `named`, the folder that has one for each experiment.
        self._is_child = False

    @classmethod
    def named(cls, name: str, every: tuple[float, str] = (10, "minute"), **options: Any) -> Checkpoints:
        """Keep checkpoints in a place that outlasts the session, with a folder for each experiment.

        The place is `runs/NAME`: on Google Drive on Colab, in `/kaggle/working` on Kaggle, and in the working
        folder elsewhere. On Colab this asks to mount Drive. If you decline, training uses the session's disk.

        If you edit the model, the data or a setting, the new experiment gets its own folder, and the run says
        what changed. If you undo the edit, the earlier experiment continues.

        Args:
            name: A name for the experiments, such as "cnn".
            every: How often to save, as for `Checkpoints`.
            **options: The other arguments of `Checkpoints`. With `accept_changes=True`, the latest
                experiment continues if none fits, and no new one starts.

        Returns:
            A `Checkpoints`.

        Raises:
            ValueError: `name` cannot be the name of a folder, or an option is invalid.

        Example:
            >>> import kit, torch
            >>> from kit.pytorch import Accelerator
            >>> def train(width):
            ...     model = torch.nn.Linear(4, width)
            ...     run = Accelerator("cpu").resume(kit.Checkpoints.named("demo"), model=model)
            ...     return list(run.epochs(2))
            >>> train(2)
            [0, 1]
            >>> train(3)
            Starting a new experiment in runs/demo/run-2, because model's out_features was 2 and is now 3...
            [0, 1]
            >>> train(2)
            The run in runs/demo/run-1 has already finished...
            []
        """
        if not isinstance(name, str) or not re.fullmatch(r'[^\s./\\:*?"<>|][^/\\:*?"<>|\n]{0,99}', name):
            raise ValueError(
                f'The name must be that of one folder, such as "cnn", not {name!r}. For a path, use '
                "kit.Checkpoints(path)."
            )
        checkpoints = cls(places.LOCAL / name, every, **options)
        checkpoints.folder = checkpoints._experiments = places.lasting_folder() / name
        return checkpoints

    def _child(self, name: str, settings: Mapping[str, Any], earlier: Iterable[Path]) -> Checkpoints:
        """Return a copy for a part of this run, such as a fold, with a subfolder and the same time budget."""
        child = copy.copy(self)
        child.folder, child._settings = self.folder / name, {**self._settings, **settings}
        child._resume_from = [folder / name for folder in earlier if (folder / name).is_dir()]
        child._experiments, child._is_child = None, True
        return child

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.folder)!r}, every=({self.every[0]:g}, {self.every[1]!r}))"


def _as_dict(settings: Any) -> dict[str, Any]:
    if settings is None or isinstance(settings, Mapping):
        return {str(name): value for name, value in (settings or {}).items()}
    if not hasattr(settings, "__dict__"):
        raise ValueError(
            f'settings must be a dict, such as {{"fold": 2}}, or a config object, not {settings!r}.'
        )
    return {"settings": settings}
