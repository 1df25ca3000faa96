"""Implement `kit doctor --train`: train on all available devices and compare with plain PyTorch."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from kit.pytorch.accelerator import Accelerator
from kit.pytorch.launcher import launch
from kit.runtime import selfcheck
from kit.runtime.selfcheck import BATCH, EPOCHS, LEARNING_RATE, ROWS


def _problem() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Return a small network, images in which one of four rows is brighter, and that row as the label."""
    torch.default_generator.manual_seed(0)
    labels = torch.randint(4, (ROWS,))
    images = torch.randn(ROWS, 1, 8, 8)
    images[torch.arange(ROWS), 0, 2 * labels] += 2
    return (
        nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(256, 4)),
        images,
        labels,
    )


def _train(acc: Accelerator) -> tuple[str, float, nn.Module, torch.Tensor, dict[str, torch.Tensor]]:
    model, images, labels = _problem()
    model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), LEARNING_RATE))
    for _ in range(EPOCHS):
        for x, y in acc.batches((images, labels), BATCH):
            optimizer.zero_grad()
            with acc.autocast():
                loss = F.cross_entropy(model(x), y)
            acc.backward(loss)
            acc.step(optimizer)
    scores = acc.predict(model, images, BATCH)
    with tempfile.TemporaryDirectory() as folder:
        path = acc.broadcast(Path(folder) / "model.pth")
        acc.save(model.state_dict(), path)
        saved = torch.load(path) if acc.is_main else {}
    # A TPU rounds the inputs of matrix products even in fp32.
    rounds = acc.precision != "fp32" or (acc.accelerated and acc.device.type in ("xla", "tpu"))
    tolerance = selfcheck.tolerance(accelerated=acc.accelerated, rounds_products=rounds)
    return repr(acc), tolerance, model, scores, saved


def _train_plainly() -> nn.Module:
    model, images, labels = _problem()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for _ in range(EPOCHS):
        for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


def check(precision: str) -> selfcheck.Outcome:
    began = time.perf_counter()
    devices, tolerance, model, scores, saved = launch(_train, precision=precision)
    seconds = time.perf_counter() - began
    reference, (untrained, images, labels) = _train_plainly(), _problem()
    reloaded = copy.deepcopy(reference)
    reloaded.load_state_dict(saved)
    start, right, found = (
        nn.utils.parameters_to_vector(each.parameters()) for each in (untrained, reference, model)
    )
    return selfcheck.Outcome(
        devices=devices,
        seconds=seconds,
        reference="plain PyTorch on the CPU",
        accuracy=(scores.argmax(1) == labels).float().mean().item(),
        weights_differ=((found - right).norm() / (start - right).norm()).item(),
        scores_differ=((reloaded(images) - scores).abs().max() / scores.abs().max()).item(),
        tolerance=tolerance,
    )


def main() -> int:
    return selfcheck.report(("torch", "torch_xla", "torch-tpu", "libtpu"), check)


if __name__ == "__main__":
    # With TF32, a GPU would round the inputs of convolutions even in fp32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    sys.exit(main())
