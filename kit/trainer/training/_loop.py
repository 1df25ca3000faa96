"""The training loop. It knows extensions only through their hooks, and has no logging or saving code."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from kit import rehearsal
from kit._signals import HeldSignals
from kit.checkpoints import frozen
from kit.checkpoints.identity import Identity
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.pytorch.launching.group import current_group
from kit.pytorch.resuming.loading import is_scheduler
from kit.pytorch.resuming.parts import Parts
from kit.pytorch.resuming.plain import from_plain, restore, state_of, to_plain
from kit.runtime.platforms import require_mounted
from kit.trainer.reporter import Observation, Reporter, observe_models
from kit.trainer.summary import is_scalar, is_weighted
from kit.trainer.training._entries import Entry, in_running_order, keeping_settings, make_entry
from kit.trainer.training._feeder import plain_accelerator
from kit.trainer.training.trigger import (
    CountingTrigger,
    TriggerFunction,
    TriggerLike,
    get_trigger,
    has_ended,
    restore_trigger,
    trigger_state,
)
from kit.trainer.training.updater import Updater

FORMAT, FORMAT_VERSION = "kit.trainer", 1
SPLIT_VERSION = 2  # The same, but with the frozen weights in a second file.


class Loop:
    def __init__(
        self,
        updater: Updater,
        stop_trigger: TriggerLike = None,
        out: str | os.PathLike[str] = "result",
        extensions: Iterable[Any] | None = None,
    ) -> None:
        self.updater, self.out = updater, out
        self.stop_trigger = get_trigger(stop_trigger)
        self.observation: Observation = {}
        self.reporter = Reporter()
        observe_models(self.reporter, updater.get_all_models())
        own = getattr(updater, "accelerator", None)
        self.accelerator = own if isinstance(own, Accelerator) else plain_accelerator(torch.device("cpu"))

        self._entries: dict[str, Entry] = {}
        self._unclaimed_states: dict[str, Any] = {}
        # The extensions that have not yet run in this iteration, or None before the first run. A snapshot is
        # itself an extension, so a resumed run starts by calling those that come after it.
        self._waiting: list[str] | None = None
        self._turn: tuple[list[Entry], Entry] | None = None
        self._elapsed = 0.0
        self._clock_started: float | None = None
        self._agreed_elapsed: float | None = None
        self._done = self._out_of_time = False
        self._own_parts: Parts | None = None
        # In a rehearsal's last iteration every interval trigger fires, so that evaluation and logging run.
        self._ends_rehearsal = False
        self._first_iteration = 0  # The iteration at which this call of `run` started.
        self._run = object()  # A token that identifies the current call of `run`.
        self._loads = 0  # Counts snapshot loads, to detect an extension that loads one in `initialize`.
        updater.connect_trainer(self)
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
        return self._read_clock() if self._agreed_elapsed is None else self._agreed_elapsed

    def _read_clock(self) -> float:
        return self._elapsed + (
            0 if self._clock_started is None else time.perf_counter() - self._clock_started
        )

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
                extension's `trigger` attribute, or every iteration if it has none.
            priority: Extensions with a higher priority run first. None uses the extension's `priority`
                attribute, or `PRIORITY_READER` if it has none.
            call_before_training: Whether to also call the extension once before the first iteration.

        Raises:
            TypeError: If `extension` is a class or is not callable, or `trigger` is not a trigger.
            ValueError: If the name is "training", or the trigger's period or unit is invalid.
            KitError: If a scheduler duplicates one that was already added, as happens when a cell runs twice.
                To add a second one on purpose, give it a `name`.
        """
        extension = self._as_extension(extension, name)
        entry = make_entry(extension, name, trigger, priority, call_before_training, self._entries)
        self._entries[entry.name] = entry
        if self._own_parts and is_scheduler(scheduler := getattr(extension, "scheduler", None)):
            self._own_parts.named[entry.name] = scheduler
        restore(entry, self._unclaimed_states.pop(entry.name, None))

    def _as_extension(self, given: Any, name: str | None) -> Any:
        return given

    def get_extension(self, name: str) -> Any:
        """Return an extension that was added with `extend`.

        Args:
            name: The extension's name, such as "LogReport".

        Raises:
            ValueError: If no extension has that name.
        """
        if name not in self._entries:
            raise ValueError(
                f"The trainer has no extension named {name!r}. Its extensions are {list(self._entries)}."
            )
        return self._entries[name].extension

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
        self._run, folder = object(), Path(self.out).expanduser()
        require_mounted(folder)
        folder.mkdir(parents=True, exist_ok=True)
        entries = in_running_order(self._entries.values())
        self._parts()  # This notes the prepared objects before training changes them.
        with HeldSignals() as signals, ExitStack() as endings:
            # These callbacks run in reverse order. Each one runs even if an earlier one fails.
            endings.callback(self._stop_clock)
            endings.callback(self.updater.finalize)
            for entry in reversed(entries):
                endings.callback(entry.call_hook, "finalize")
            self._clock_started = time.perf_counter()
            self._initialize(entries)
            self._first_iteration = self.updater.iteration
            try:
                with self.reporter.scope(self.observation):
                    self._loop(entries, signals)
            except Exception as error:
                self._report_error(error, entries, show_loop_exception_msg)
                raise

    def _initialize(self, entries: list[Entry]) -> None:
        self._require_same_extensions(entries)
        # An uninterrupted run would not initialize extensions at this point. To get the same results, a
        # resumed run restores the random generators afterwards.
        randomness = None if self._waiting is None else self.accelerator.state_dict()
        # The others may need `out`, which a named run chooses only now.
        for entry in sorted(
            entries, key=lambda each: getattr(each.extension, "_chooses_folder", False) is not True
        ):
            if getattr(entry.trigger, "finished", False):
                continue
            # The restored optimizers already have the right settings, so undo any changes that a restored
            # extension makes to them in `initialize`.
            loads = self._loads
            with keeping_settings(self.updater.get_all_optimizers().values()) as settings:
                is_restored = entry.is_restored
                entry.call_hook("initialize", self)
                if not is_restored or self._loads > loads:
                    settings.clear()
            if self._loads > loads:
                randomness = self.accelerator.state_dict()
        if randomness is not None:
            self.accelerator.load_state_dict(randomness)

    def _require_same_extensions(self, entries: list[Entry]) -> None:
        mine = [entry.name for entry in entries if entry.call_hook("_needs_all_processes", self)]
        if any(theirs != mine for theirs in current_group().gather_objects(mine)):
            raise KitError(
                "Evaluators and snapshot extensions must be added in every process, because all processes "
                "take part in them. Remove the `if acc.is_main` around them. Only the main process writes "
                "files."
            )

    def _loop(self, entries: list[Entry], signals: HeldSignals) -> None:
        updater, reporter, several = self.updater, self.reporter, self.accelerator.process_count > 1
        if several:
            self._agree(signals)
        if self._waiting is not None:
            first = [entry for entry in entries if entry.name in self._waiting]
            for entry in entries:
                if isinstance(entry.trigger, CountingTrigger) and entry not in first:
                    entry.trigger.join(self)
        else:
            first = [entry for entry in entries if entry.call_before_training and self.is_before_training]
        self._give_turns(first, forced=self.is_before_training)
        for self._ends_rehearsal in rehearsal.iterations():
            if self._agree(signals) if several else signals.received:
                path = self.save_snapshot()
                if self.accelerator.is_main:
                    print(f"Stopped at iteration {updater.iteration}. Saved {path}.", file=sys.stderr)
                return
            if has_ended(self.stop_trigger, self):
                self._out_of_time = False
                break
            if self._out_of_time:
                break
            self.observation = reporter.observation = {}
            updater.update()
            self._give_turns(entries)
        self._done = True

    def _give_turns(self, entries: list[Entry], *, forced: bool = False) -> None:
        for entry in entries:
            self._turn = (entries, entry)
            if forced or entry.is_due(self):
                entry.extension(self)
        self._turn, self._waiting = None, []

    def _still_waiting(self) -> list[str] | None:
        if self._turn is None:
            return self._waiting
        entries, current = self._turn
        return [entry.name for entry in entries[entries.index(current) + 1 :]]

    def _agree(self, signals: HeldSignals) -> int:
        """Share the elapsed time and any signal among processes, so that all stop at the same iteration."""
        everyone = current_group().gather_objects((int(signals.received), self._read_clock()))
        self._agreed_elapsed = everyone[0][1]
        number = max(received for received, _ in everyone)
        signals.received = number or signals.received
        return number

    def _stop_clock(self) -> None:
        self._elapsed, self._clock_started, self._agreed_elapsed = self.elapsed_time, None, None
        self._waiting, self._turn = self._still_waiting(), None

    def _report_error(self, error: Exception, entries: list[Entry], announce: bool) -> None:
        if announce:
            print(f"Training failed after {self.updater.iteration} iterations: {error}", file=sys.stderr)
        for entry in entries:
            try:
                entry.call_hook("on_error", self, error, error.__traceback__)
            except Exception as second:
                warnings.warn(
                    f"While handling the error, `on_error` of {entry.name} also failed: {second!r}",
                    stacklevel=3,
                )

    def save_snapshot(self) -> Path:
        raise NotImplementedError

    def _parts(self) -> Parts:
        if self._own_parts is None:
            named: dict[str, Any] = {}
            for kind, parts in (
                ("model", self.updater.get_all_models()),
                ("optimizer", self.updater.get_all_optimizers()),
            ):
                named |= {
                    f"the {kind}" if name == "main" else f"{kind} {name}": each
                    for name, each in parts.items()
                }
            for name, entry in self._entries.items():
                if is_scheduler(scheduler := getattr(entry.extension, "scheduler", None)):
                    named[name] = scheduler
            self._own_parts = Parts(self.accelerator._strategy, named)
            self._own_parts.find_prepared()
        return self._own_parts

    def _stop_rule(self) -> TriggerFunction:
        # A time budget applies to one session only. Snapshots store the trigger that it wraps instead.
        return getattr(self.stop_trigger, "_lasting_rule", self.stop_trigger)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of everything needed to resume training, as CPU tensors and plain values.

        It covers the models, optimizers, iterators, extensions, triggers and random generators. Under
        `launch`, every process must call it.
        """
        state: dict[str, Any] = to_plain(
            {
                "format": FORMAT,
                "version": FORMAT_VERSION,
                "updater": state_of(self.updater),
                "details": self._parts().details(),
                "stop_trigger": trigger_state(self._stop_rule()),
                "extensions": {name: entry.state_dict() for name, entry in self._entries.items()},
                "waiting": self._still_waiting(),
                "observation": {k: v for k, v in self.observation.items() if is_scalar(v) or is_weighted(v)},
                "elapsed_time": self.elapsed_time,
                "accelerator": self.accelerator.state_dict(),
            }
        )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the trainer from a snapshot. Call it before `run`.

        Unlike `snapshot(autoload=True)`, this does not check whether the snapshot is of the same experiment.

        Args:
            state: A dict from `state_dict`, or the result of `torch.load` on a snapshot file.

        Raises:
            KitError: If `state` is not a trainer snapshot, comes from a newer kit, or does not match the
                models, optimizers or data.
        """
        require_known_format(state)
        if frozen.KEY in state:
            raise KitError(
                f"This snapshot keeps its frozen weights in {state[frozen.KEY]['file']}. To load both, pass "
                "their folder to the Trainer as out=kit.Checkpoints(folder)."
            )
        state, parts = from_plain(state), self._parts()
        # What the snapshot changes in these objects must not count as an edit of the program.
        identity = Identity(parts.known(), Path(self.out))
        identity.describe(parts.named)
        self._loads += 1
        if details := state.get("details"):
            parts.require_prepared(details)
            parts.regroup(details)
        restore(self.updater, state["updater"])
        if details:
            parts.load_details(details)
        restore_trigger(self._stop_rule(), state["stop_trigger"])
        self._unclaimed_states = state["extensions"]
        for name, entry in self._entries.items():
            restore(entry, self._unclaimed_states.pop(name, None))
        self._waiting, self.observation = state["waiting"], state["observation"]
        self._elapsed = state["elapsed_time"]
        if self._clock_started is not None:
            self._clock_started = time.perf_counter()
        self.accelerator.load_state_dict(state["accelerator"])
        identity.note_drift()


def require_known_format(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise KitError(
            "This is not a snapshot of a kit Trainer. Pass the result of `torch.load(path)` for a file "
            "that `snapshot()` wrote. For a file from `snapshot_object(model, ...)`, use "
            "`model.load_state_dict` instead."
        )
    if state.get("version") not in (FORMAT_VERSION, SPLIT_VERSION):
        raise KitError(
            f"The snapshot has format version {state.get('version')}, but this kit reads versions up to "
            f"{SPLIT_VERSION}. Update the kit."
        )
