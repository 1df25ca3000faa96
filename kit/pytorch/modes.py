"""Switch models to evaluation or training mode for the duration of a block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import nn


def evaluating(*models: nn.Module) -> AbstractContextManager[None]:
    """Use evaluation mode in the block, then restore each layer's mode. A frozen BatchNorm stays frozen."""
    return _switched(models, lambda model: model.eval())


def training(model: nn.Module) -> AbstractContextManager[None]:
    return _switched([model], ensure_training)


@contextmanager
def _switched(models: Sequence[nn.Module], switch: Callable[[nn.Module], object]) -> Iterator[None]:
    modes = [(layer, layer.training) for model in models for layer in model.modules()]
    for model in models:
        switch(model)
    try:
        yield
    finally:
        restore_modes(modes)


def restore_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    for layer, training in modes:
        # Call `train` instead of setting the flag, because some layers override the method. LoRA layers, for
        # example, merge their weights in it.
        if layer.training != training:
            layer.train(training)


def ensure_training(model: object) -> None:
    """Switch to training mode. A model that is already in it is left alone, so frozen layers stay frozen."""
    if isinstance(model, nn.Module) and not model.training:
        model.train()
