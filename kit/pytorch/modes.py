"""Switch models to evaluation and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import nn


def evaluating(*models: nn.Module) -> AbstractContextManager[None]:
    """Afterwards each layer is as it was, so a frozen BatchNorm stays frozen."""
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
        for layer, training in modes:
            # Through `train`, because some layers override it: LoRA merges its weights there.
            if layer.training != training:
                layer.train(training)


def ensure_training(model: object) -> None:
    """Layers that were frozen inside a model that trains stay so."""
    if isinstance(model, nn.Module) and not model.training:
        model.train()
