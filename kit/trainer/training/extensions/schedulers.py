"""Use a PyTorch learning rate scheduler as an extension."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from kit.checkpoints.identity import Describer
from kit.errors import KitError
from kit.pytorch.resuming.loading import is_scheduler, mismatch
from kit.pytorch.resuming.plain import restore, state_of, without_functions
from kit.trainer.training.extension import Extension
from kit.trainer.training.extensions.evaluator import Evaluator
from kit.trainer.training.trigger import EACH_EPOCH, EACH_ITERATION, IntervalMeans, TriggerLike, direction_of

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

_VALIDATION_LOSS, _TRAINING_LOSS = "validation/main/loss", "main/loss"


class LRScheduler(Extension):
    """An extension that steps a PyTorch learning rate scheduler.

    `trainer.extend(scheduler, trigger=...)` creates one automatically, so you need this class only to set
    `monitor`. The trigger says what the scheduler counts: `(1, "epoch")` or `(1, "iteration")`. It can be
    left out for `OneCycleLR` and `CyclicLR`, which count iterations, and for a scheduler that monitors a
    value, which counts epochs.

    Args:
        scheduler: A scheduler, such as one from `torch.optim.lr_scheduler`.
        monitor: For `ReduceLROnPlateau`, the reported value whose mean over each interval is passed to
            `step`. None uses the Evaluator's loss, or "main/loss" if the trainer has no Evaluator.

    Raises:
        TypeError: If `scheduler` is not a scheduler.
        ValueError: If `monitor` is given for a PyTorch scheduler that takes no value, if the scheduler's
            `mode` would maximize a loss or minimize an accuracy, or if `monitor` is missing although there
            are several Evaluators and none is named "validation".
        KeyError: During training, if nothing reports the monitored value.
    """

    def __init__(self, scheduler: Any, *, monitor: str | None = None) -> None:
        if not is_scheduler(scheduler):
            raise TypeError(f"LRScheduler takes a torch scheduler, not a {type(scheduler).__name__}.")
        is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        key = monitor or _VALIDATION_LOSS
        if is_plateau and (direction := direction_of(key)) not in (None, scheduler.mode):
            raise ValueError(
                f'The scheduler has mode="{scheduler.mode}", which does not suit {monitor or "the loss"}. '
                f'Create it with mode="{direction}", or name the value to {scheduler.mode}imize: '
                'LRScheduler(scheduler, monitor="validation/main/...").'
            )
        if monitor is not None and not is_plateau and type(scheduler).__module__.startswith("torch."):
            raise ValueError(
                f"{type(scheduler).__name__} does not monitor a value. Remove the monitor argument."
            )
        self.scheduler, self.monitor = scheduler, monitor
        self.default_name = type(scheduler).__name__
        self._cell: int | None = None  # The notebook cell that added it, and its settings at that time.
        self._settings: Any = None
        self._means = None
        self.trigger = EACH_ITERATION if isinstance(scheduler, OneCycleLR | CyclicLR) else None
        if is_plateau or monitor:
            self.trigger = EACH_EPOCH
            self._means = IntervalMeans(key, EACH_EPOCH)

    def _require_new(self, others: Iterable[LRScheduler], cell: int | None) -> None:
        """Reject a duplicate from a cell that ran twice. It would lower the rate twice as fast."""
        scheduler, settings = self.scheduler, Describer().describe(self.scheduler)
        for other in others:
            is_like = (
                type(other.scheduler) is type(scheduler) and other.scheduler.optimizer is scheduler.optimizer
            )
            if is_like and (other._cell != cell or other._settings == settings):
                raise KitError(
                    f"This trainer already steps a {type(scheduler).__name__} for that optimizer. If the "
                    "cell was run again, create a new optimizer and Trainer first. To use two schedulers "
                    "on purpose, pass name= to `extend`."
                )
        self._cell, self._settings = cell, settings

    def _take_trigger(self, trigger: TriggerLike) -> TriggerLike:
        """Take over the user's trigger, and return the trigger that the trainer should use instead.

        To average a monitored value, the extension must be called at every iteration.
        """
        if trigger is None:
            raise ValueError(
                f"The trainer cannot tell whether this {self.default_name} counts epochs or iterations. Pass "
                'trigger=(1, "epoch") or trigger=(1, "iteration") to `extend`.'
            )
        if self._means is None:
            return trigger
        self._means = IntervalMeans(self._means.keys, trigger)
        return EACH_ITERATION

    def initialize(self, trainer: Trainer) -> None:
        if self._means and self.monitor is None:
            entries = trainer._manager.entries.values()
            names = [e.name for e in entries if isinstance(e.extension, Evaluator) or e.name == "validation"]
            if len(names) > 1 and "validation" not in names:
                raise ValueError(
                    f"{self.default_name} could monitor any of the Evaluators {names}. Choose one: "
                    f'LRScheduler(scheduler, monitor="{names[0]}/{_TRAINING_LOSS}").'
                )
            prefix = "validation/" if "validation" in names else "".join(f"{name}/" for name in names)
            self.monitor = prefix + _TRAINING_LOSS
            self._means.keys = [self.monitor]

    def __call__(self, trainer: Trainer) -> None:
        if self._means is None:
            self.scheduler.step()
        elif self._means.add(trainer):
            for mean in self._means.take_required(trainer).values():
                self.scheduler.step(mean)

    def state_dict(self) -> dict[str, Any]:
        kind, state = type(self.scheduler).__name__, without_functions(state_of(self.scheduler))
        return {"kind": kind, "scheduler": state, "means": state_of(self._means)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != type(self.scheduler).__name__:
            raise mismatch(
                "scheduler",
                f"its type is {state['kind']}, but the program now uses {type(self.scheduler).__name__}",
            )
        restore(self.scheduler, state["scheduler"])
        restore(self._means, state["means"])
