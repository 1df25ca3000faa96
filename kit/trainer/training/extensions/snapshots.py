"""Save the trainer or a single object during training, and resume from the newest file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kit import rehearsal
from kit.checkpoints import Checkpoints, places
from kit.checkpoints.lifecycle import LifeCycle
from kit.checkpoints.names import NamePattern
from kit.checkpoints.store import Folder, Store, as_folders, expand, nothing_to_resume
from kit.display.frontend import print_line
from kit.pytorch.resuming.loading import require_same_model
from kit.pytorch.resuming.plain import from_plain, read_plain, to_plain
from kit.trainer._checks import require_count
from kit.trainer.training.extension import Extension, output_path
from kit.trainer.training.extensions.snapshot_driver import SnapshotDriver, progress_of
from kit.trainer.training.extensions.snapshot_writers import SimpleWriter, ThreadWriter, after_writing
from kit.trainer.training.state import finite_state, non_finite_weight
from kit.trainer.training.trigger import EACH_EPOCH, EACH_ITERATION, training_length
from kit.trainer.training.triggers import BestValueTrigger

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer


class Snapshot(Extension):
    """An extension that saves a checkpoint of the whole trainer, by default after each epoch.

    It runs after the other extensions, and writes into `trainer.out`. The file contains only CPU tensors and
    plain values, so `torch.load` opens it on any machine. `autoload` resumes only the same experiment,
    by the same rules as `kit.Checkpoints`.

    Args:
        savefun: A function `(state, path)` that writes the file. None uses `torch.save`.
        filename: A format string that is formatted with the trainer, or a function that takes the trainer and
            returns the name.
        target: An object with a `state_dict` method to save instead of the trainer.
        condition: A function without arguments. The snapshot is skipped when it returns False.
        writer: A writer from `snapshot_writers`, such as `ThreadWriter()`. None uses a `SimpleWriter`.
        snapshot_on_error: Whether to also save when training raises an exception. Resuming from such a
            snapshot is not exact. With several processes, the trainer is not saved on an error.
        n_retains: The number of newest files to keep. With -1 or 0, all files are kept.
        autoload: Whether to resume from the newest readable snapshot when training starts.
        resume_from: One or more other folders to search for snapshots, which may contain wildcards. They are
            never written to. This turns `autoload` on, and raises KitError if there is nothing to resume.
        accept_changes: Whether `autoload` continues a run whose settings, code or data have changed.

    Attributes:
        loaded_from: The path of the snapshot that was loaded, or None.

    Raises:
        TypeError: If `savefun` is not callable, both `savefun` and `writer` are given, or `target` has no
            `state_dict` method.
        ValueError: If `n_retains` is below -1, or `filename` is a function and `autoload` or `n_retains` is
            used.
        KitError: During training, if the snapshots to resume from are all unreadable or belong to another
            experiment, another run is writing to the folder, or the weights contain NaN or infinity.
        OSError: During training, if the disk is full.

    Example:
        >>> import torch
        >>> from kit.trainer import iterators, training
        >>> model = torch.nn.Linear(1, 1)  # Its single output stands in for a loss.
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        >>> iterator = iterators.SerialIterator(torch.ones(4, 1), batch_size=1)
        >>> updater = training.StandardUpdater(iterator, optimizer, model)
        >>> first = training.Trainer(updater, (1, "epoch"))
        >>> first.extend(training.extensions.snapshot())
        >>> first.run()
        >>> second = training.Trainer(training.StandardUpdater(iterator, optimizer, model), (3, "epoch"))
        >>> second.extend(training.extensions.snapshot(autoload=True))
        >>> second.run()
        Resumed from result/snapshot_iter_4: after epoch 1, at iteration 4.
        >>> second.updater.iteration
        12
    """

    trigger = EACH_EPOCH
    priority = -100
    default_name = "snapshot"

    def __init__(
        self,
        savefun: Callable[..., Any] | None = None,
        filename: str | Callable[[Trainer], str] = "snapshot_iter_{.updater.iteration}",
        *,
        target: Any = None,
        condition: Callable[[], bool] | None = None,
        writer: Any = None,
        snapshot_on_error: bool = False,
        n_retains: int = -1,
        autoload: bool = False,
        resume_from: Folder | Iterable[Folder] | None = None,
        accept_changes: bool = False,
    ) -> None:
        if savefun is not None and not callable(savefun):
            raise TypeError(
                "The first argument of snapshot is savefun, a function. To set the file name, pass "
                f"filename={savefun!r}."
            )
        if savefun is not None and writer is not None:
            raise TypeError(
                "Pass either savefun or writer, not both. To combine them, pass savefun to the writer."
            )
        if target is not None and not hasattr(target, "state_dict"):
            raise TypeError(
                f"A {type(target).__name__} has no state_dict() method, so it cannot be saved. Pass a "
                "model, an optimizer or another object that has one."
            )
        self.n_retains = require_count("n_retains", n_retains, least=-1)
        self.autoload = autoload or resume_from is not None
        if callable(filename) and (self.autoload or n_retains > 0):
            raise ValueError(
                "autoload and n_retains find files by their names, so filename must be a format string and "
                "not a function."
            )
        self.filename = filename if callable(filename) else os.fspath(filename)
        self.condition = condition
        self.writer = SimpleWriter(savefun or torch.save) if writer is None else writer
        self.loaded_from: Path | None = None
        self._target, self._snapshot_on_error = target, snapshot_on_error
        self._resume_from, self._accept_changes = as_folders(resume_from), accept_changes
        self._cycle: LifeCycle | None = None
        self._trainer: Trainer | None = None

    def saves(self, trainer: Trainer) -> bool:
        """Return whether this extension saves the whole trainer.

        :meta private:
        """
        return self._target is None or self._target is trainer

    def _needs_all_processes(self, trainer: Trainer) -> bool:
        return self.saves(trainer)

    def initialize(self, trainer: Trainer) -> None:
        self.loaded_from, self._trainer = None, trainer
        if self.saves(trainer):
            self._open(trainer)
        elif not callable(self.filename):
            store = self._store(trainer)
            if trainer.accelerator.is_main:
                store.clear_partial_files(output_path(trainer, self.filename).parent)
            if self.autoload and not self._is_off(trainer):
                self._load_target(store, trainer)

    def _is_off(self, trainer: Trainer) -> bool:
        # A rehearsal neither resumes, nor leaves a file that a later, real run would resume from.
        return (self.autoload or self.saves(trainer)) and rehearsal.is_active()

    def _name(self, trainer: Trainer) -> str:
        return self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)

    def _pattern(self, trainer: Trainer) -> NamePattern:
        return NamePattern("" if callable(self.filename) else self.filename, trainer)

    def _store(self, trainer: Trainer) -> Store:
        return Store(output_path(trainer), self._pattern(trainer))

    def _life_cycle(self, trainer: Trainer) -> LifeCycle:
        checkpoints = Checkpoints(
            output_path(trainer),
            keep=max(1, self.n_retains),
            resume_from=self._resume_from,
            accept_changes=self._accept_changes,
        )
        return LifeCycle(checkpoints, SnapshotDriver(trainer, self, splits=False))

    def _open(self, trainer: Trainer) -> None:
        cycle = self._life_cycle(trainer)
        length, unit = training_length(trainer.stop_trigger) or (None, "epoch")
        cycle.open(length, unit, resume=self.autoload)
        self._cycle, self.loaded_from, at = cycle, cycle.resumed_from, progress_of(trainer)
        if cycle.is_named:
            trainer.out = cycle.folder
        cycle.begin(at, is_finished=length is not None and getattr(at, unit) >= length)

    def _load_target(self, store: Store, trainer: Trainer) -> None:
        others = [*expand(self._resume_from), *places.earlier_outputs(store.folder)]
        for _, path, state in store.readable(read_plain, others):
            if isinstance(self._target, nn.Module):
                require_same_model(state, self._target)
            self._target.load_state_dict(from_plain(state))
            self.loaded_from = path
            if trainer.accelerator.is_main:
                print_line(f"Resumed from {path}")
            return
        if self._resume_from:
            raise nothing_to_resume(self._resume_from)

    def __call__(self, trainer: Trainer) -> None:
        if self._is_off(trainer):
            return
        wanted = self.condition is None or bool(self.condition())
        if self.saves(trainer):
            wanted = trainer.accelerator.broadcast(wanted)
        if wanted:
            self.save(trainer)

    def on_error(self, trainer: Trainer, exc: Exception, tb: TracebackType | None) -> None:
        # Saving the whole trainer needs all processes, and those that have not failed would never take part.
        if not self._snapshot_on_error or (self.saves(trainer) and trainer.accelerator.process_count > 1):
            return
        if self.saves(trainer) and non_finite_weight(state := trainer.state_dict(), trainer):
            # NaN weights may be what the user wants to look at, but they never replace a good snapshot.
            if not output_path(trainer, name := self._name(trainer)).exists():
                self.writer(name, str(output_path(trainer)), state)
        else:
            self.save(trainer)

    def save(self, trainer: Trainer, *, wait: bool = False) -> Path:
        """Save now, and return the file's path.

        :meta private:
        """
        if self._cycle:
            names = [each.filename for each in trainer._manager.of_type(Snapshot).values()]
            is_alone = names.count(self.filename) == 1
            path = self._cycle.save(progress_of(trainer), prune=self.n_retains > 0, is_alone=is_alone)
        else:
            path = self._save_plainly(trainer)
        if wait and isinstance(self.writer, ThreadWriter):
            self.writer.wait()
        return path

    def _save_plainly(self, trainer: Trainer) -> Path:
        """Save an object, or a trainer that has no snapshot extension and so no record of its run."""
        path = output_path(trainer, name := self._name(trainer))
        state = finite_state(trainer) if self.saves(trainer) else to_plain(self._target.state_dict())
        if trainer.accelerator.is_main:
            self.writer(name, str(output_path(trainer)), state)
            if self.n_retains > 0:
                after_writing(self.writer, partial(self._store(trainer).prune, path, self.n_retains))
        return path

    def finalize(self) -> None:
        cycle, trainer, self._cycle, self._trainer = self._cycle, self._trainer, None, None
        try:
            if hasattr(self.writer, "finalize"):
                self.writer.finalize()
        finally:
            if cycle and trainer:
                cycle.out_of_time = trainer.out_of_time
                cycle.close(is_finished=trainer._done and not trainer.out_of_time)


snapshot = Snapshot


class ScheduledSnapshot(Snapshot):
    """The snapshots of a trainer whose `out` is a `kit.Checkpoints`, which says when they are due."""

    trigger = EACH_ITERATION
    default_name = "checkpoints"

    def __init__(self, checkpoints: Checkpoints) -> None:
        super().__init__(n_retains=checkpoints.keep, autoload=True)
        self._checkpoints = checkpoints
        self._chooses_folder = checkpoints._experiments is not None

    def _life_cycle(self, trainer: Trainer) -> LifeCycle:
        return LifeCycle(self._checkpoints, SnapshotDriver(trainer, self, splits=True))

    def __call__(self, trainer: Trainer) -> None:
        if self._cycle and self._cycle.is_due(at := progress_of(trainer)):
            self._cycle.save(at)
            trainer._out_of_time = self._cycle.out_of_time

    def finalize(self) -> None:
        trainer, cycle = self._trainer, self._cycle
        try:
            if trainer and cycle and trainer._out_of_time:
                cycle.report_stop(progress_of(trainer))
            # Save the final state, so that running a finished program again repeats no training.
            elif trainer and cycle and trainer._done and trainer.updater.iteration > cycle.saved_at:
                trainer.save_snapshot()
        finally:
            super().finalize()


def snapshot_object(
    target: Any, filename: str, savefun: Callable[..., Any] | None = None, **options: Any
) -> Snapshot:
    """Create an extension that saves one object's `state_dict()`, by default after each epoch.

    Args:
        target: The object to save, such as a model.
        filename: The file name in `trainer.out`. It is a format string that is formatted with the trainer.
        savefun: A function `(state, path)` that writes the file. None uses `torch.save`.
        **options: Other keyword arguments of `snapshot`, such as `n_retains`.

    Returns:
        The extension.

    Raises:
        TypeError: If `target` has no `state_dict` method. The other errors of `snapshot` also apply.
    """
    extension = Snapshot(savefun, filename, target=target, **options)
    extension.default_name = "snapshot_object"
    return extension


def snapshot_for_resuming(trainer: Trainer) -> Snapshot:
    """Return the snapshot extension whose files the next run will resume from.

    An extension that only keeps the best result so far is not chosen, unless it has `autoload`.
    """
    candidates = [
        entry.extension
        for entry in trainer._manager.entries.values()
        if isinstance(entry.extension, Snapshot)
        and entry.extension.saves(trainer)
        and (entry.extension.autoload or not isinstance(entry.trigger, BestValueTrigger))
    ]
    return max(candidates, key=lambda extension: extension.autoload) if candidates else Snapshot()
