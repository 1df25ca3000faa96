"""The other weights that `acc.fit` keeps: those of the best epoch, and a moving average."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from kit.pytorch import private
from kit.pytorch.nested import to_cpu
from kit.pytorch.resuming.parts import Parts
from kit.pytorch.strategy import Strategy


def changing_state(model: nn.Module) -> dict[str, Any]:
    """Return the state dict without the frozen weights, which are most of a model under LoRA."""
    state = (model := private.uncompiled(model)).state_dict()
    for key in list(Parts.frozen(model, state)):
        del state[key]
    return state


def load_changing_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    private.uncompiled(model).load_state_dict(state, strict=False)


class Best:
    """The best epoch's weights, on the CPU. They are in every checkpoint, so they always fit its history."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._states: dict[str, Any] = {}

    def keep(self) -> None:
        self._states = to_cpu({name: changing_state(module) for name, module in self._modules.items()})

    def restore(self) -> bool:
        for name, state in self._states.items():
            load_changing_state(self._modules[name], state)
        return bool(self._states)

    def state_dict(self) -> dict[str, Any]:
        return self._states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states = state


def _averaged(model: nn.Module) -> dict[str, torch.Tensor]:
    """Other buffers are constants or counters, and a mask's -inf would become NaN."""
    model = private.uncompiled(model)
    statistics = {name: each for name, each in model.named_buffers() if ".running_" in f".{name}"}
    return {name: each for name, each in model.named_parameters() if each.requires_grad} | statistics


@torch.no_grad()
def _move_towards(pairs: tuple[tuple[torch.Tensor, torch.Tensor], ...], share: Any) -> None:
    for average, current in pairs:
        average.lerp_(current, share)


class Average:
    """An exponential moving average of the weights after each step.

    It is corrected for its start as Adam's averages are, so the first weights do not dominate a short run.
    torch's `AveragedModel` would copy frozen weights too, and read its counter from the device at every step.
    """

    def __init__(self, strategy: Strategy, model: nn.Module, decay: float | None) -> None:
        self._strategy, self._model, self._decay = strategy, model, decay
        self._set({}, 0)

    def _set(self, averages: dict[str, torch.Tensor], steps: int) -> None:
        self._averages, self._steps, current = averages, steps, _averaged(self._model)
        self._pairs = tuple((average, current[name]) for name, average in averages.items())
        self._update = self._strategy.replayed(functools.partial(_move_towards, self._pairs))

    def update(self) -> None:
        if self._decay is None:
            return
        if not self._steps:
            self._set({name: each.detach().clone() for name, each in _averaged(self._model).items()}, 1)
            return
        self._steps += 1
        share = (1 - self._decay) / (1 - self._decay**self._steps)
        # XLA replays the update only if the changing number is a tensor.
        strategy = self._strategy
        self._update(strategy.dispatcher.place(torch.tensor(share)) if strategy.backend.lazy else share)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the values of the model's weights and of their averages."""
        for average, current in self._pairs:
            held = current.clone()
            current.copy_(average)
            average.copy_(held)
        self._strategy.backend.sync()

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def state_dict(self) -> dict[str, Any]:
        averages = {name: self._strategy.whole(each) for name, each in self._averages.items()}
        return {"steps": self._steps, "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        current, place = _averaged(self._model), self._strategy.placed_like
        self._set(
            {name: place(current[name], each) for name, each in state["averages"].items()}, state["steps"]
        )
