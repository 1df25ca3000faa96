"""End each fit after `KIT_MAX_STEPS` steps and print its profile, so that the program goes on to its end."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import keras

from kit.keras.profile import Profile, observe_training
from kit.rehearsal import begin, count_step, count_training_loop, max_steps

_hooks = ExitStack()


def begin_if_asked(device: str) -> None:
    _hooks.close()
    begin()
    if steps := max_steps():
        profiles: WeakKeyDictionary[Any, Profile] = WeakKeyDictionary()
        fit, train_on_batch = partial(_fit, device, steps), partial(_batch, device, steps, profiles)
        _hooks.enter_context(observe_training(fit, train_on_batch))


class _Limit(keras.callbacks.Callback):
    """Keras has a step limit of its own, but it also shortens `predict`, and later code needs all rows."""

    def __init__(self, model: Any, steps: int) -> None:
        super().__init__()
        # On JAX, reading `self.model` copies the state back into the variables, so this has another name.
        self._trained, self._limit, self._taken = model, steps, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._taken += self._trained.steps_per_execution
        if self._taken >= self._limit:
            self._trained.stop_training = True

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch + self._trained.steps_per_execution >= self._limit:
            self._trained.stop_evaluating = True


def _fit(device: str, steps: int, fit: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
    profile = Profile(device, [_Limit(model, steps)])
    try:
        history = profile.watch_fit(fit, model, *arguments, **options)
    finally:
        print(profile, flush=True)
    count_training_loop(steps)
    return history


def _batch(
    device: str, steps: int, profiles: Any, train: Any, model: Any, /, *given: Any, **named: Any
) -> Any:
    """Profile the first steps of the user's own loop. The loop itself is shortened by the step count."""
    profile = profiles.setdefault(model, Profile(device))
    if profile.steps >= steps:
        logs = train(model, *given, **named)
    else:
        logs = profile.watch_batch(train, model, *given, **named)
        if profile.steps == steps:
            print(profile, flush=True)
    count_step()
    return logs
