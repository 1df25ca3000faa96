"""Gradient checkpointing under XLA and `launch`. These changes hold for the whole process."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing


def avoid_reentrant_form() -> None:
    """Its inner backward pass hides parameters from DistributedDataParallel. The other form is its equal."""
    reentrant = checkpointing.CheckpointFunction

    def apply(cls: Any, *args: Any) -> Any:
        if cls is not reentrant:
            return super(reentrant, cls).apply(*args)
        function, preserves_rng, *inputs = args
        return checkpointing.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserves_rng, determinism_check="none"
        )

    reentrant.apply = classmethod(apply)  # type: ignore[method-assign, assignment]


def keep_recomputation(barrier: Callable[[list[torch.Tensor]], None]) -> None:
    """XLA would merge the second forward pass with the first, and keep the activations after all.

    A barrier hides that the inputs are the same, and makes the pass wait for the following block's gradient.
    """
    begin = checkpointing._checkpoint_without_reentrant_generator
    latest: list[Callable[[], torch.Tensor | None]] = [lambda: None]

    def note(gradient: torch.Tensor) -> None:
        latest[0] = weakref.ref(gradient)

    def begin_behind_barrier(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        def recompute(*inputs: Any, **named: Any) -> Any:
            if activations := _activations(inputs):
                gradient, latest[0] = latest[0](), lambda: None
                barrier(activations if gradient is None else [*activations, gradient])
            return function(*inputs, **named)

        latest[0] = lambda: None
        for activation in _activations(arguments):
            activation.register_hook(note)
        return begin(recompute, *arguments, **keywords)

    checkpointing._checkpoint_without_reentrant_generator = begin_behind_barrier  # type: ignore[assignment]


def _activations(values: tuple[Any, ...]) -> list[torch.Tensor]:
    tensors = (value for value in values if type(value) is torch.Tensor)
    return [tensor for tensor in tensors if tensor.device.type == "xla" and tensor.requires_grad]
