"""A torch scheduler as an extension."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from kit.pytorch.resuming.hyperparameters import is_scheduler
from kit.pytorch.resuming.matching import mismatch
from kit.pytorch.resuming.plain import restore, state_of, without_functions
from kit.trainer.training._interval import IntervalMeans, not_reported
from kit.trainer.training.extension import EACH_EPOCH, EACH_ITERATION, Extension
from kit.trainer.training.extensions.evaluator import Evaluator
from kit.trainer.training.trigger import TriggerLike

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop

_VALIDATION_LOSS, _TRAINING_LOSS = "validation/main/loss", "main/loss"


class LRScheduler(Extension):
    """Steps a scheduler whenever the extension's trigger fires. `trainer.extend(scheduler)` makes one.

    ReduceLROnPlateau steps each epoch by default, on the interval's mean of `monitor`: by default the
    validation loss, or the training loss if the trainer has no Evaluator.
    """

    def __init__(self, scheduler: Any, *, monitor: str | None = None) -> None:
        if not is_scheduler(scheduler):
            raise TypeError(f"LRScheduler takes a torch scheduler, not a {type(scheduler).__name__}.")
        is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        if is_plateau and monitor is None and scheduler.mode == "max":
            raise ValueError('With mode="max", name the value: LRScheduler(scheduler, monitor="...").')
        if monitor is not None and not is_plateau and type(scheduler).__module__.startswith("torch."):
            raise ValueError(f"{type(scheduler).__name__} watches no value, so it takes no monitor.")
        self.scheduler, self.monitor = scheduler, monitor
        self.default_name = type(scheduler).__name__
        self._means = None
        if is_plateau or monitor:
            self.trigger = EACH_EPOCH
            self._means = IntervalMeans(monitor or (_VALIDATION_LOSS, _TRAINING_LOSS), EACH_EPOCH)

    def take_trigger(self, trigger: TriggerLike) -> TriggerLike:
        """The trigger for the trainer to use: to average a value, the extension must see every iteration."""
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
                    f"{self.default_name} could watch any of the Evaluators {names}. Name the value: "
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
                "scheduler", f"it has {state['kind']}, and this is {type(self.scheduler).__name__}"
            )
        restore(self.scheduler, state["scheduler"])
        restore(self._means, state["means"])
