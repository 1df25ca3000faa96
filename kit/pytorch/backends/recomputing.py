"""Gradient checkpointing under XLA and `launch`. These changes hold for the whole process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch.nn.modules.module import register_module_forward_pre_hook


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


def keep_recomputation(
    barrier: Callable[[list[torch.Tensor]], None], is_split: Callable[[torch.Tensor], bool]
) -> None:
    """XLA would merge the second forward pass with the first, and keep the activations after all.

    A barrier hides that the inputs are the same, and makes the pass wait for the following block's gradient.
    Sharded weights get one too, or the whole copies that the first pass gathered would be kept.
    """
    begin = checkpointing._checkpoint_without_reentrant_generator
    latest: list[torch.Tensor] = []

    def note(gradient: torch.Tensor) -> None:
        latest[:] = [gradient]
        torch.autograd.Variable._execution_engine.queue_callback(latest.clear)

    def gather_again(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if weights := list(filter(is_split, module.parameters(recurse=False))):
            barrier([*weights, *_activations(inputs)])

    def begin_behind_barrier(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        def recompute(*inputs: Any, **named: Any) -> Any:
            if activations := _activations(inputs):
                barrier([*activations, *latest])
            with register_module_forward_pre_hook(gather_again):
                return function(*inputs, **named)

        latest.clear()  # In case a backward pass has failed.
        for activation in _activations(arguments):
            activation.register_hook(note)
        return begin(recompute, *arguments, **keywords)

    checkpointing._checkpoint_without_reentrant_generator = begin_behind_barrier  # type: ignore[assignment]


def _activations(values: tuple[Any, ...]) -> list[torch.Tensor]:
    tensors = (value for value in values if type(value) is torch.Tensor)
    return [tensor for tensor in tensors if tensor.device.type == "xla" and tensor.requires_grad]
