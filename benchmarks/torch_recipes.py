"""The CNN notebook's classic network for MNIST, and the uncompiled loops that the benchmarks compare."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.notebooks import definitions
from kit.pytorch import Accelerator


def classic_cnn() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = definitions("cnn_pytorch_xla").make_classic((28, 28, 1), 10)
    return model, torch.optim.Adam(model.parameters())


def plain_classic_cnn(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Move the model without the kit. Moving to XLA replaces the parameters, so rebuild the optimizer."""
    model, _ = classic_cnn()
    return model, torch.optim.Adam(model.to(device).parameters())


def kit_epoch(
    acc: Accelerator, model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any]
) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        with acc.autocast():
            loss = F.cross_entropy(model(x), y)
        acc.backward(loss)
        acc.step(optimizer)
    acc.wait()


def plain_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any], acc: Accelerator
) -> None:
    """Run a hand-written loop, which uses `acc` only to get the device and to wait for it."""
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
