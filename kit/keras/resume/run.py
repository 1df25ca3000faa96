"""One call of `fit` that saves checkpoints between steps and resumes from the newest one.

Keras's own loop does the training. That loop always starts an epoch at step 0, so `Run` replaces the method
that yields its steps (`_enumerate_iterator`):
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/trainers/epoch_iterator.py
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice, product
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kit._signals import HeldSignals
from kit.checkpoints import Checkpoints
from kit.checkpoints.lifecycle import LifeCycle
from kit.keras import private
from kit.keras.backend import Backend
from kit.keras.hooks import overridden, sync_variables
from kit.keras.live import DashboardCallback
from kit.keras.resume.callbacks import BestModels
from kit.keras.resume.sources import batches_per_item, source_for
from kit.keras.resume.state import FitState

_FILE_OF = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
}


class _Paused(Exception):
    """Exits Keras's loop during an epoch. `stop_training` would report the partial epoch as complete."""


class Run:
    def __init__(
        self, model: Any, backend: Backend, checkpoints: Checkpoints, callbacks: list[Any], precision: str
    ) -> None:
        private.RESUMING.require()
        private.DESCRIBING.require()
        if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
            raise ValueError(
                "BackupAndRestore cannot be combined with checkpoints=, because both restore the model. "
                "Remove the BackupAndRestore callback."
            )
        self._model, self._backend = model, backend
        given = [callback for callback in callbacks if isinstance(callback, keras.callbacks.History)]
        self._history = given[-1] if given else keras.callbacks.History()
        self._history.out_of_time, self._history.seconds = False, 0.0
        self._callbacks = callbacks if given else [*callbacks, self._history]
        self._dashboards = [callback for callback in callbacks if isinstance(callback, DashboardCallback)]
        self._state = FitState(model, self._callbacks, self._history, precision)
        self._cycle = LifeCycle(checkpoints, self._state)
        self._signals, self._changes = HeldSignals(), ExitStack()
        self._loader: Any = None  # Keras's EpochIterator
        self._ran_out = self._is_finished = False

    def fit(self, x: Any, y: Any, options: dict[str, Any]) -> Any:
        model = self._model
        self._source = source_for(x, y, options)
        self._first_epoch, self._epochs = int(options.get("initial_epoch", 0)), int(options.get("epochs", 1))
        self._state.at.epoch = self._first_epoch
        first = keras.callbacks.LambdaCallback(on_train_begin=self._open)
        self._last = keras.callbacks.LambdaCallback(
            on_train_begin=self._begin, on_epoch_begin=self._begin_epoch, on_epoch_end=self._end_epoch
        )
        with self._signals, self._changes as changes:
            changes.callback(self._close)
            changes.enter_context(private.on_loaders_of(model, self._catch_loader))
            ours = {"callbacks": [first, *self._callbacks, self._last], "initial_epoch": 0}
            try:
                model.fit(self._source.x, **(self._source.options | ours))
            except _Paused:
                self._end_early()
        return self._history

    def _catch_loader(self, loader: Any) -> None:
        self._loader = self._loader or loader  # Later loaders are for validation.

    def _open(self, logs: Any) -> None:
        """Read the newest checkpoint before other callbacks start, so an error leaves their files intact."""
        self._length = self._loader.data_adapter.num_batches
        private.replace_steps(self._loader, self._steps)
        state, cycle = self._state, self._cycle
        state.data = {**self._source.settings, "the number of batches": self._length}
        if not cycle.is_rehearsal:
            # Building can add layers, so the model is always described after that.
            self._backend.build(self._model, self._loader)
        cycle.open(self._epochs)
        if self._first_epoch:
            cycle.record.stages = [*{*cycle.record.stages, self._first_epoch}]
        self._follow_folder()
        savers = {} if cycle.is_rehearsal else state.callback_states.of_kind(keras.callbacks.ModelCheckpoint)
        self._best = BestModels(cycle.folder, savers)
        self._changes.enter_context(self._best.watching())
        if state.saved:
            state.callback_states.restore_logs(state.saved["callbacks"], self._changes)
        elif not cycle.is_rehearsal:
            self._best.forget()

    def _follow_folder(self) -> None:
        """Move the files that callbacks write under a named run's `folder` to this experiment's folder."""
        root, folder = self._cycle.checkpoints._experiments, self._cycle.folder
        if root is None:
            return
        for (kind, attribute), callback in product(_FILE_OF.items(), self._callbacks):
            path = Path(getattr(callback, attribute)) if isinstance(callback, kind) else None
            if path and path.is_relative_to(root):
                inside = path.relative_to(root).parts
                if len(inside) > 1 and inside[0].startswith("run-"):  # Another experiment's folder.
                    inside = inside[1:]
                folder.mkdir(parents=True, exist_ok=True)
                self._changes.enter_context(overridden(callback, attribute, str(folder.joinpath(*inside))))
                callback.set_model(self._model)

    def _begin(self, logs: Any) -> None:
        state, at = self._state, self._state.at
        if state.saved:
            self._restore(is_again=False)
            self._source.return_to(state.saved.get("bookmark") if at.offset else None)
        self._cycle.begin(at.progress, is_finished=state.is_stopped or at.epoch >= self._epochs)
        if state.saved:
            for dashboard in self._dashboards:
                dashboard.resume(self._history, at.epoch, at.step, at.iteration)
        first_epoch = max(at.epoch, self._epochs) if state.is_stopped else at.epoch
        self._changes.enter_context(private.starting_at(self._model, first_epoch))
        # If a callback's state cannot be saved, fail now and not at the first checkpoint.
        state.callback_states.capture()

    def _restore(self, is_again: bool) -> None:
        self._state.assign(is_again)
        self._best.restore()

    def _begin_epoch(self, epoch: int, logs: Any) -> None:
        if (saved := self._state.saved) and saved["position"]["step"]:
            # The checkpoint is from the middle of this epoch. Keras has just reset the metrics and called
            # `on_epoch_begin` a second time, so restore the state again.
            self._restore(is_again=True)
        self._state.saved = None

    def _steps(self) -> Iterator[tuple[int, int, Iterator[Any]]]:
        """Yield (first step, last step, batch iterator) for each call to the device, as Keras does."""
        at, length, limit = self._state.at, self._length, self._loader.steps_per_epoch
        group, first = self._loader.steps_per_execution, self._state.at.step
        left = min(
            math.inf if length is None else length - at.offset,
            math.ceil((limit - first) / group) * group if limit else math.inf,
        )
        batches = self._source.open(self._loader, at, None if left == math.inf else int(left))
        self._ran_out = True  # If a step finds no batch, Keras never resumes this generator.
        while at.step - first < left:
            coming = batches
            if at.step > first and self._is_due():
                self._state.bookmark = self._source.bookmark(at)
                if length is None:
                    # Keras cannot finish an epoch with no steps, so save only if a batch remains.
                    if not (ahead := list(islice(batches, group // batches_per_item(self._loader)))):
                        return
                    coming = iter(ahead)
                if self._pause():
                    raise _Paused
            yield at.step, at.step + group - 1, coming
            at.advance(int(min(group, left - (at.step - first))))
        self._ran_out = at.offset == length
        if limit and at.step < limit:
            private.warn_out_of_data(self._loader)

    def _end_epoch(self, epoch: int, logs: Any) -> None:
        at, model = self._state.at, self._model
        at.epoch, at.step = epoch + 1, 0
        if self._ran_out:
            at.end_pass()
        self._loader.data_adapter.on_epoch_end()
        self._source.end_epoch(at)
        self._state.is_stopped = bool(model.stop_training)
        self._is_finished = self._state.is_stopped or at.epoch >= self._last.params["epochs"]
        if self._is_due():
            self._state.bookmark = self._source.bookmark(at)
            model.stop_training |= self._pause()
        elif not np.isfinite(logs.get("loss", 0.0)).all():
            self._state.finite_values()

    def _is_due(self) -> bool:
        # A best model is protected only when a checkpoint exists to resume from, so save one now.
        is_unprotected = self._best.has_saved and self._cycle.newest is None
        return self._cycle.is_due(self._state.at.progress, self._signals, self._is_finished) or is_unprotected

    def _pause(self) -> bool:
        # Wait for the queued steps first, so that their time is not counted as time spent saving.
        sync_variables(self._model)
        keras.ops.convert_to_numpy(self._model.metrics[0].count)
        must_stop = self._cycle.pause(self._state.at.progress) and not self._is_finished
        self._history.out_of_time, self._state.bookmark = self._cycle.out_of_time, None
        if must_stop:
            for dashboard in self._dashboards:
                dashboard.pause()
        return must_stop

    def _end_early(self) -> None:
        """Do the clean-up that Keras does after its last epoch."""
        model = self._model
        private.forget_validation(model)
        if isinstance(model.optimizer, keras.Optimizer):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        logs = {name: values[-1] for name, values in self._history.history.items()}
        for callback in self._callbacks:
            callback.on_train_end(logs)

    def _close(self) -> None:
        try:
            if self._loader:
                self._loader.data_adapter.on_epoch_end()  # Stops a PyDataset's workers.
            sync_variables(self._model)  # `close` describes them.
        finally:
            self._cycle.close(is_finished=self._is_finished)
