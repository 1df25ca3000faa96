"""A trainer's saved state: the format of a snapshot, and how it is captured and restored."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from kit.checkpoints import frozen
from kit.checkpoints.identity import Identity
from kit.checkpoints.store import diverged
from kit.errors import KitError
from kit.pytorch.modes import restore_modes
from kit.pytorch.resuming.loading import is_scheduler, non_finite
from kit.pytorch.resuming.parts import Parts
from kit.pytorch.resuming.plain import from_plain, restore, state_of, to_plain
from kit.pytorch.strategy import Strategy
from kit.trainer.summary import is_scalar, is_weighted
from kit.trainer.training.manager import Entry, ExtensionManager
from kit.trainer.training.trigger import TriggerFunction, restore_trigger, trigger_state

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

FORMAT, FORMAT_VERSION = "kit.trainer", 1
SPLIT_VERSION = 2  # The same, but with the frozen weights in a second file.


class Clock:
    """Counts the seconds of training. Under `launch`, every process reads those of the main process."""

    def __init__(self) -> None:
        self.earlier = 0.0
        self.agreed: float | None = None
        self._started: float | None = None

    def own_seconds(self) -> float:
        return self.earlier if self._started is None else self.earlier + (time.perf_counter() - self._started)

    def seconds(self) -> float:
        return self.own_seconds() if self.agreed is None else self.agreed

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self.earlier, self._started, self.agreed = self.seconds(), None, None

    def set(self, seconds: float) -> None:
        self.earlier = seconds
        if self._started is not None:
            self.start()


class Modes:
    """Undoes what extensions do to the layers' modes. A stray `eval()` would turn dropout off for good."""

    def __init__(self) -> None:
        self.noted: dict[nn.Module, bool] = {}

    @contextmanager
    def kept(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        self.note(layers)
        try:
            yield
        finally:
            self.restore()
            self.noted = {}

    def note(self, layers: Iterable[nn.Module]) -> None:
        self.noted = {layer: layer.training for layer in layers}

    def restore(self) -> None:
        restore_modes(self.noted.items())


def layers_of(trainer: Trainer) -> list[nn.Module]:
    models = trainer.updater.get_all_models().values()
    return [layer for model in models if isinstance(model, nn.Module) for layer in model.modules()]


class TrainerState:
    """It keeps no reference to the trainer, so that deleting a trainer frees its models at once."""

    def __init__(self, strategy: Strategy, extensions: ExtensionManager, clock: Clock) -> None:
        self._strategy, self._extensions, self._clock = strategy, extensions, clock
        self._parts: Parts | None = None
        self.modes = Modes()

    def parts(self, trainer: Trainer) -> Parts:
        """Return the models, optimizers and schedulers. The first call also notes the prepared objects."""
        if self._parts is None:
            models, optimizers = trainer.updater.get_all_models(), trainer.updater.get_all_optimizers()
            named = _labelled("model", models) | _labelled("optimizer", optimizers)
            for entry in self._extensions.entries.values():
                named |= _scheduler_of(entry)
            self._parts = Parts(self._strategy, named)
            self._parts.find_prepared()
        return self._parts

    def add_scheduler_of(self, entry: Entry) -> None:
        if self._parts:
            self._parts.named |= _scheduler_of(entry)

    def capture(self, trainer: Trainer) -> dict[str, Any]:
        self.modes.restore()  # A snapshot holds the modes too.
        scalars = {
            key: each for key, each in trainer.observation.items() if is_scalar(each) or is_weighted(each)
        }
        state: dict[str, Any] = to_plain(
            {
                "format": FORMAT,
                "version": FORMAT_VERSION,
                "updater": state_of(trainer.updater),
                "details": self.parts(trainer).details(),
                "stop_trigger": trigger_state(_saved_stop_trigger(trainer)),
                **self._extensions.state_dict(),
                "observation": scalars,
                "elapsed_time": trainer.elapsed_time,
                "accelerator": self._strategy.state_dict(),
            }
        )
        return state

    def restore(self, trainer: Trainer, saved: Mapping[str, Any]) -> None:
        require_known_format(saved)
        if frozen.KEY in saved:
            raise KitError(
                f"This snapshot keeps its frozen weights in {saved[frozen.KEY]['file']}. To load both, pass "
                "their folder to the Trainer as out=kit.Checkpoints(folder)."
            )
        state, parts = from_plain(saved), self.parts(trainer)
        # What the snapshot changes in these objects must not count as an edit of the program.
        identity = Identity(parts.known(), Path(trainer.out))
        identity.describe(parts.named)
        if details := state.get("details"):
            parts.require_prepared(details)
            parts.regroup(details)
        restore(trainer.updater, state["updater"])
        if details:
            parts.load_details(details)
            self.modes.note(self.modes.noted)
        restore_trigger(_saved_stop_trigger(trainer), state["stop_trigger"])
        self._extensions.load_state_dict(state)
        trainer.observation = state["observation"]
        self._clock.set(state["elapsed_time"])
        self._strategy.load_state_dict(state["accelerator"])
        identity.note_drift()


def _labelled(kind: str, parts: Mapping[str, Any]) -> dict[str, Any]:
    return {f"the {kind}" if name == "main" else f"{kind} {name}": part for name, part in parts.items()}


def _scheduler_of(entry: Entry) -> dict[str, Any]:
    scheduler = getattr(entry.extension, "scheduler", None)
    return {entry.name: scheduler} if is_scheduler(scheduler) else {}


def _saved_stop_trigger(trainer: Trainer) -> TriggerFunction:
    # A time budget applies to one session only. Snapshots store the trigger that it wraps instead.
    return getattr(trainer.stop_trigger, "_saved_trigger", trainer.stop_trigger)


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


def non_finite_weight(state: Any, trainer: Trainer) -> str | None:
    saved = (state.get("updater") or {}).get("models", {})
    for name, model in trainer.updater.get_all_models().items():
        if isinstance(model, nn.Module) and (found := non_finite(saved.get(name) or {}, model)):
            return f"{name}/{found}"
    return None


def finite_state(trainer: Trainer) -> dict[str, Any]:
    """Return the trainer's state, or raise if training has diverged."""
    state = trainer.state_dict()
    if weight := non_finite_weight(state, trainer):
        raise diverged(weight, trainer.updater.iteration)
    return state
