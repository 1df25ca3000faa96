"""Switch models to evaluation and back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Afterwards each layer is as it was, so a frozen BatchNorm stays frozen."""
    modes = [(layer, layer.training) for model in models for layer in model.modules()]
    for model in models:
        model.eval()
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
