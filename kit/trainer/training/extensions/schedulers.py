"""Use a PyTorch learning rate scheduler as an extension."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from kit.pytorch.resuming.loading import is_scheduler, mismatch
from kit.pytorch.resuming.plain import restore, state_of, without_functions
from kit.trainer.training._interval import IntervalMeans, not_reported
from kit.trainer.training.extension import EACH_EPOCH, EACH_ITERATION, Extension
from kit.trainer.training.extensions.evaluator import Evaluator
from kit.trainer.training.trigger import TriggerLike

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop

_VALIDATION_LOSS, _TRAINING_LOSS = "validation/main/loss", "main/loss"


class LRScheduler(Extension):
    """An extension that steps a PyTorch learning rate scheduler.

    `trainer.extend(scheduler)` creates one automatically, so you need this class only to set `monitor`. By
    default a scheduler steps after **every iteration**. For a schedule in epochs, pass `trigger=(1, "epoch")`
    to `extend`. `ReduceLROnPlateau` steps after each epoch by default.

    Args:
        scheduler: A scheduler, such as one from `torch.optim.lr_scheduler`.
        monitor: For `ReduceLROnPlateau`, the reported value whose mean over each interval is passed to
            `step`. None uses the Evaluator's loss, or "main/loss" if the trainer has no Evaluator.

    Raises:
        TypeError: If `scheduler` is not a scheduler.
        ValueError: If `monitor` is given for a PyTorch scheduler that takes no value, or is missing although
            the scheduler has `mode="max"` or there are several Evaluators and none is named "validation".
        KeyError: During training, if the monitored value was not reported in an interval.
    """

    def __init__(self, scheduler: Any, *, monitor: str | None = None) -> None:
        if not is_scheduler(scheduler):
            raise TypeError(f"LRScheduler takes a torch scheduler, not a {type(scheduler).__name__}.")
        is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        if is_plateau and monitor is None and scheduler.mode == "max":
            raise ValueError(
                'By default the scheduler monitors the loss, which does not suit mode="max". Use monitor= '
                'to name the value to maximize: LRScheduler(scheduler, monitor="validation/main/accuracy").'
            )
        if monitor is not None and not is_plateau and type(scheduler).__module__.startswith("torch."):
            raise ValueError(
                f"{type(scheduler).__name__} does not monitor a value. Remove the monitor argument."
            )
        self.scheduler, self.monitor = scheduler, monitor
        self.default_name = type(scheduler).__name__
        self._means = None
        if is_plateau or monitor:
            self.trigger = EACH_EPOCH
            self._means = IntervalMeans(monitor or (_VALIDATION_LOSS, _TRAINING_LOSS), EACH_EPOCH)

    def take_trigger(self, trigger: TriggerLike) -> TriggerLike:
        """Take over the user's trigger, and return the trigger that the trainer should use instead.

        To average a monitored value, the extension must be called at every iteration.

        :meta private:
        """
        if self._means is None:
            return trigger
        self._means = IntervalMeans(self._means.keys, trigger)
        return EACH_ITERATION

    def initialize(self, trainer: Loop) -> None:
        if self._means and self.monitor is None:
            entries = trainer._entries.values()
            names = [e.name for e in entries if isinstance(e.extension, Evaluator) or e.name == "validation"]
            if len(names) > 1 and "validation" not in names:
                raise ValueError(
                    f"{self.default_name} could monitor any of the Evaluators {names}. Choose one: "
                    f'LRScheduler(scheduler, monitor="{names[0]}/{_TRAINING_LOSS}").'
                )
            prefix = "validation/" if "validation" in names else "".join(f"{name}/" for name in names)
            self.monitor = prefix + _TRAINING_LOSS
            self._means.keys = [self.monitor]

    def __call__(self, trainer: Loop) -> None:
        if self._means is None:
            self.scheduler.step()
        elif self._means.add(trainer):
            key, means = self.monitor or _VALIDATION_LOSS, self._means.take()
            if key not in means:
                raise KeyError(f"{self.default_name}: {not_reported(key, trainer)}")
            self.scheduler.step(means[key])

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
