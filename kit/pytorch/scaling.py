"""Loss scaling for fp16 that allows backward passes, unscaling and optimizer steps in any order."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from kit.pytorch import private
from kit.pytorch.moving import parameters_of


class LossScaler:
    def __init__(self, device: torch.device) -> None:
        self._scaler = torch.amp.GradScaler(device.type)
        self._one = torch.ones((), device=device)
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        # The optimizers whose gradients have been unscaled since the last backward pass.
        self._unscaled: WeakSet[Optimizer] = WeakSet()
        self._is_due = False

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._update()
        return self._scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if optimizer not in self._unscaled:
            self._scaler.unscale_(optimizer)
            self._note(optimizer)

    def step(self, optimizer: Optimizer) -> None:
        private.allow_scaling_on_device(optimizer)
        self._scaler.step(optimizer)
        self._note(optimizer)

    def _note(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        self._unscaled.add(optimizer)
        self._is_due = True

    def _update(self) -> None:
        """Update the scale if an optimizer has stepped or unscaled its gradients since the last update.

        `step` does not do this itself, because several optimizers may step after one backward pass, and all
        of them need the scale that the pass used.
        """
        if not self._is_due:
            return
        held = {
            parameter.grad: optimizer in self._unscaled
            for optimizer in self.optimizers
            for parameter in parameters_of(optimizer)
            if parameter.grad is not None
        }
        old = self._scaler.scale(self._one) if held else self._one
        self._scaler.update()
        if held:
            # The next backward pass adds to the existing gradients, so convert them to the new scale.
            new = self._scaler.scale(self._one)
            for factor, unscaled in ((new, True), (new / old, False)):
                if gradients := [gradient for gradient, state in held.items() if state is unscaled]:
                    with torch.no_grad():
                        private.scale_all(gradients, factor)
        self._unscaled.clear()
        self._is_due = False

    def state_dict(self) -> dict[str, Any]:
        self._update()
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._update()
        if state:
            self._scaler.load_state_dict(state)
