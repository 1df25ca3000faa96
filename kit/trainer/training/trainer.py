"""The `Trainer` and its loop."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kit import rehearsal
from kit._signals import HeldSignals
from kit.checkpoints import Checkpoints
from kit.pytorch import Accelerator
from kit.pytorch.resuming.loading import is_scheduler
from kit.runtime.platforms import ipython_shell, require_mounted
from kit.trainer.reporter import Observation, Reporter, observe_models
from kit.trainer.training.extension import output_path
from kit.trainer.training.extensions.schedulers import LRScheduler
from kit.trainer.training.extensions.snapshots import ScheduledSnapshot, snapshot_for_resuming
from kit.trainer.training.manager import Entry, ExtensionManager, call_on_error, require_same_in_all_processes
from kit.trainer.training.runner import plain_accelerator
from kit.trainer.training.state import Clock, TrainerState, layers_of
from kit.trainer.training.trigger import TriggerLike, get_trigger, has_ended
from kit.trainer.training.updater import Updater

__all__ = ["Trainer"]


class Trainer:
    """The training loop. It calls the updater once per iteration, and then the extensions that are due.

    The updater trains the model. Extensions, which you add with `extend`, do everything else, such as
    evaluating, logging and saving snapshots. A snapshot is a checkpoint of the whole trainer. If an extension
    switches a layer between training and evaluation mode, the trainer switches it back before the next step.

    Args:
        updater: The object that performs one iteration, usually a `StandardUpdater`.
        stop_trigger: When to stop: a length such as `(10, "epoch")`, or a trigger such as
            `EarlyStoppingTrigger`. None trains until it is interrupted.
        out: The folder for logs, plots and snapshots. Pass a `kit.Checkpoints` instead to save snapshots on
            its schedule, keep to its time budget, and resume automatically when the same code runs again.
        extensions: Extensions to add with their default triggers and priorities.

    Attributes:
        observation: A dict of the values reported in the current iteration.
        reporter: The `Reporter` that fills `observation`.
        accelerator: The updater's `Accelerator`.

    Raises:
        TypeError: If `stop_trigger` is not a trigger or a `(period, unit)` pair.
        ValueError: If the period or unit of `stop_trigger` is invalid.

    Example:
        >>> import torch
        >>> from kit.trainer import iterators, report, training
        >>> class Regression(torch.nn.Linear):
        ...     def forward(self, x, y):
        ...         loss = torch.nn.functional.mse_loss(super().forward(x), y)
        ...         report({"loss": loss}, self)
        ...         return loss
        >>> x = torch.linspace(-1, 1, 20).reshape(-1, 1)
        >>> iterator = iterators.SerialIterator(torch.utils.data.TensorDataset(x, 3 * x), batch_size=5)
        >>> model = Regression(1, 1)
        >>> updater = training.StandardUpdater(iterator, torch.optim.SGD(model.parameters(), 0.3), model)
        >>> trainer = training.Trainer(updater, (10, "epoch"))
        >>> trainer.extend(training.extensions.LogReport())
        >>> trainer.run()
        >>> last = trainer.get_extension("LogReport").log[-1]
        >>> last["epoch"], last["main/loss"] < 0.001, round(model.weight.item(), 1)
        (10, True, 3.0)
    """

    def __init__(
        self,
        updater: Updater,
        stop_trigger: TriggerLike = None,
        out: str | os.PathLike[str] | Checkpoints = "result",
        extensions: Iterable[Any] | None = None,
    ) -> None:
        self.updater, self.stop_trigger = updater, get_trigger(stop_trigger)
        self.out = out.folder if isinstance(out, Checkpoints) else out
        self.observation: Observation = {}
        self.reporter = Reporter()
        observe_models(self.reporter, updater.get_all_models())
        own = getattr(updater, "accelerator", None)
        self.accelerator = own if isinstance(own, Accelerator) else plain_accelerator()

        self._strategy = self.accelerator._strategy
        self._manager, self._clock = ExtensionManager(), Clock()
        self._state = TrainerState(self._strategy, self._manager, self._clock)
        self._done = self._out_of_time = False
        self._run = object()  # A token that identifies the current call of `run`.
        self._first_iteration = 0  # The iteration at which that call started.
        # In a rehearsal's last iteration every interval trigger fires, so that evaluation and logging run.
        self._ends_rehearsal = False

        updater.connect_trainer(self)
        if isinstance(out, Checkpoints):
            self.extend(ScheduledSnapshot(out))
        for extension in extensions or ():
            self.extend(extension)

    @property
    def is_before_training(self) -> bool:
        """True until the first iteration has finished."""
        return self.updater.iteration == 0

    @property
    def out_of_time(self) -> bool:
        """True if a time budget has ended training before the stop trigger did."""
        return self._out_of_time or bool(getattr(self.stop_trigger, "out_of_time", False))

    @property
    def elapsed_time(self) -> float:
        """The seconds spent in `run`, including the time before a resume."""
        return self._clock.seconds()

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: TriggerLike = None,
        priority: float | None = None,
        *,
        call_before_training: bool = False,
    ) -> None:
        """Add an extension, which the trainer calls after each iteration in which its trigger fires.

        Args:
            extension: An `Extension`, any callable that takes the trainer, or a PyTorch learning rate
                scheduler. A scheduler is wrapped in `LRScheduler`.
            name: The name for `get_extension` and snapshots. None uses the extension's `name`, `default_name`
                or `__name__`. A name that is already taken gets the suffix `_1`, `_2` and so on.
            trigger: When to call the extension: a trigger, or a pair such as `(1, "epoch")`. None uses the
                extension's `trigger` attribute, or every iteration if it has none. Most schedulers need one.
            priority: Extensions with a higher priority run first. None uses the extension's `priority`
                attribute, or `PRIORITY_READER` if it has none.
            call_before_training: Whether to also call the extension once before the first iteration.

        Raises:
            TypeError: If `extension` is a class or is not callable, or `trigger` is not a trigger.
            ValueError: If the name is "training", the trigger's period or unit is invalid, or a scheduler
                needs a trigger and has none.
            KitError: If a scheduler duplicates one that was already added, as happens when a cell runs twice.
                To add a second one on purpose, give it a `name`.
        """
        if isinstance(extension, Checkpoints):
            raise TypeError(
                "kit.Checkpoints is not an extension. Pass it as the output folder: Trainer(updater, "
                "stop_trigger, out=checkpoints)."
            )
        if is_scheduler(extension):
            extension = LRScheduler(extension)
        if isinstance(extension, LRScheduler):
            others = self._manager.of_type(LRScheduler).values() if name is None else ()
            extension._require_new(others, cell=getattr(ipython_shell(), "execution_count", None))
        entry = self._manager.add(extension, name, trigger, priority, call_before_training)
        self._state.add_scheduler_of(entry)

    def get_extension(self, name: str) -> Any:
        """Return an extension that was added with `extend`.

        Args:
            name: The extension's name, such as "LogReport".

        Raises:
            ValueError: If no extension has that name.
        """
        entries = self._manager.entries
        if name not in entries:
            raise ValueError(
                f"The trainer has no extension named {name!r}. Its extensions are {list(entries)}."
            )
        return entries[name].extension

    def run(self, show_loop_exception_msg: bool = True) -> None:
        """Train until the stop trigger fires.

        On an interrupt or SIGTERM, the trainer finishes the current iteration and saves a snapshot before the
        signal takes effect. After an interrupt, you can call `run` again to continue. If training raises an
        exception, each extension's `on_error` is called, and the exception is raised again.

        Args:
            show_loop_exception_msg: Whether to print the iteration at which an exception occurred.

        Raises:
            RuntimeError: If this trainer has already reached its stop trigger.
            KitError: If `out` is on a Google Drive that is not mounted, a snapshot cannot be resumed from,
                or the processes under `launch` have different Evaluators or snapshot extensions.
        """
        if self._done:
            raise RuntimeError(
                "This trainer has finished. To train further, create a new Trainer with a later stop trigger."
            )
        self._run = object()
        require_mounted(folder := output_path(self))
        folder.mkdir(parents=True, exist_ok=True)
        self._state.parts(self)  # This notes the prepared objects before training changes them.
        entries = self._manager.in_running_order()
        with HeldSignals() as signals, ExitStack() as cleanup:
            # These callbacks run in reverse order. Each one runs even if an earlier one fails.
            cleanup.callback(self._clock.stop)
            cleanup.callback(self.updater.finalize)
            for entry in reversed(entries):
                cleanup.callback(entry.call_hook, "finalize")
            self._clock.start()
            require_same_in_all_processes(entries, self, self._strategy.group)
            with self._state.modes.kept(layers_of(self)):
                self._manager.initialize(entries, self)
            self._first_iteration = self.updater.iteration
            try:
                with self.reporter.scope(self.observation):
                    self._loop(entries, signals)
            except Exception as error:
                if show_loop_exception_msg:
                    print(
                        f"Training failed after {self.updater.iteration} iterations: {error}", file=sys.stderr
                    )
                call_on_error(entries, self, error)
                raise

    def _loop(self, entries: list[Entry], signals: HeldSignals) -> None:
        self._synchronize(signals)
        modes, layers = self._state.modes, layers_of(self)
        with modes.kept(layers):
            self._manager.call_before_loop(entries, self)
        for is_last in rehearsal.iterations():
            if self._synchronize(signals):
                path = self.save_snapshot()
                if self.accelerator.is_main:
                    print(f"Stopped at iteration {self.updater.iteration}. Saved {path}.", file=sys.stderr)
                return
            if has_ended(self.stop_trigger, self):
                self._out_of_time = False
                break
            if self._out_of_time:
                break
            self._ends_rehearsal = is_last
            self.observation = self.reporter.observation = {}
            self.updater.update()
            if getattr(self.updater, "is_new_epoch", False):
                self._strategy.end_epoch()
            with modes.kept(layers):
                self._manager.call_due(entries, self)
        else:  # A rehearsal has ended. The stop trigger sees its evaluation, and raises for a mistyped key.
            has_ended(self.stop_trigger, self)
        self._strategy.finish()
        self._done = True

    def _synchronize(self, signals: HeldSignals) -> int:
        """Share the elapsed time among the processes, and return a signal that any of them has received.

        That way all processes stop at the same iteration.
        """
        group = self._strategy.group
        if group.size == 1:
            return signals.received
        everyone = group.gather_objects((int(signals.received), self._clock.own_seconds()))
        self._clock.agreed = everyone[0][1]
        number = max(received for received, _ in everyone)
        signals.received = number or signals.received
        return number

    def save_snapshot(self) -> Path:
        """Save a snapshot now, and wait until it is written.

        It uses the file name and writer of the trainer's `snapshot` extension, or the defaults if there is
        none. Under `launch`, every process must call it.

        Returns:
            The path of the snapshot.

        Raises:
            KitError: If the weights contain NaN or infinity, or another run is writing to the folder.
            OSError: If the file cannot be written, for example because the disk is full.
        """
        path = snapshot_for_resuming(self).save(self, wait=True)
        # The broadcast makes the other processes wait. If one of them exited first, `launch` would stop the
        # process that is writing.
        return self.accelerator.broadcast(path)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of everything needed to resume training, as CPU tensors and plain values.

        It covers the models, optimizers, iterators, extensions, triggers and random generators. Under
        `launch`, every process must call it.
        """
        return self._state.capture(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the trainer from a snapshot. Call it before `run`.

        Unlike `snapshot(autoload=True)`, this does not check whether the snapshot is of the same experiment.

        Args:
            state: A dict from `state_dict`, or the result of `torch.load` on a snapshot file.

        Raises:
            KitError: If `state` is not a trainer snapshot, comes from a newer kit, or does not match the
                models, optimizers or data.
        """
        self._state.restore(self, state)
