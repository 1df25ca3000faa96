"""The two MNIST networks of the CNN notebook, and the loop that trains them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from kit.pytorch import Accelerator


def classic_cnn() -> tuple[nn.Module, torch.optim.Optimizer]:
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)
    model = nn.Sequential(*features, nn.Dropout(0.25), *head)
    return model, rmsprop(model)


def rmsprop(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(model.parameters(), 1e-3, alpha=0.9, eps=1e-7)


def fast_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, stride in ((1, 16, 6, 2), (16, 32, 4, 2), (32, 64, 3, 1)):
        layers += (
            nn.Conv2d(inputs, outputs, kernel, stride, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(True),
        )
    layers += nn.Flatten(), nn.Linear(576, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(True)
    return nn.Sequential(*layers, nn.Linear(128, 10))


def kit_epoch(
    acc: Accelerator,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Any],
    smoothing: float = 0.0,
    after_step: Callable[[], object] | None = None,
) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        with acc.autocast():
            loss = F.cross_entropy(model(x), y, label_smoothing=smoothing)
        acc.backward(loss)
        acc.step(optimizer)
        if after_step:
            after_step()
    acc.wait()


def plain_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any], acc: Accelerator
) -> None:
    """A hand-written loop. It asks `acc` only which device to use, and when that is idle."""
    device, moves, lazy = acc.device, acc.device.type != "cpu", acc.device.type == "xla"
    for x, y in batches:
        if moves:
            x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if lazy:
            acc.sync()
    acc.wait()


def slices(x: torch.Tensor, y: torch.Tensor, batch_size: int) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    return ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(batch_size))


def accuracy(acc: Accelerator, model: nn.Module, images: Any, labels: Any) -> float:
    return float((acc.predict(model, images, 500).argmax(1).numpy() == labels).mean())
