"""Measure a training loop's overhead per step, with a 64-64-10 MLP, a batch size of 64 and one thread."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import peers
from benchmarks.timing import Contenders, interleave, print_ratio
from benchmarks.torch_recipes import kit_epoch, plain_epoch, slices
from kit.pytorch import Accelerator
from kit.trainer import iterators, report, training

BATCH, STEPS, ROUNDS = 64, 1000, 15


def make_data(steps: int) -> TensorDataset:
    return TensorDataset(torch.randn(steps * BATCH, 64), torch.randint(10, (steps * BATCH,)))


def make_mlp(acc: Accelerator) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(acc.device)
    return model, torch.optim.SGD(model.parameters(), 0.01)


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(self.model(x), y)
        report({"loss": loss}, self)
        return loss


class Examples(TensorDataset):
    """The same data as a subclass, so that the kit must read examples one by one like the other libraries."""


def run_accelerator(acc: Accelerator, batches: Any, epochs: int = 1) -> None:
    model, optimizer = acc.prepare(*make_mlp(acc))
    for _ in range(epochs):
        kit_epoch(acc, model, optimizer, batches)


def run_fit(acc: Accelerator, data: Any, **options: Any) -> None:
    model, optimizer = make_mlp(acc)
    acc.fit(model, data, loss=F.cross_entropy, optimizer=optimizer, verbose=False, **options)


def run_trainer(acc: Accelerator, batches: Any, epochs: int = 1) -> None:
    model, optimizer = make_mlp(acc)
    updater = training.StandardUpdater(batches, optimizer, Classifier(model), device=acc)
    with tempfile.TemporaryDirectory() as folder:
        trainer = training.Trainer(updater, (epochs, "epoch"), folder)
        trainer.extend(training.extensions.LogReport())
        trainer.run()


def _compare(against: str, contenders: Contenders, rounds: int) -> None:
    seconds = interleave(contenders, rounds)
    plain = seconds.pop("plain")
    for name, taken in seconds.items():
        micros = [f"{statistics.median(times) / STEPS * 1e6:.0f} µs" for times in (taken, plain)]
        print_ratio(f"Time per step, {against}: {name}", taken, plain, " against ".join(micros))


def main() -> None:
    torch.set_num_threads(1)
    acc, data = Accelerator(precision="fp32"), make_data(STEPS)
    loader = DataLoader(data, BATCH, shuffle=True)
    row_by_row = DataLoader(Examples(*data.tensors), BATCH, shuffle=True)
    on_tensors: dict[str, Callable[[], object]] = {
        "plain": lambda: plain_epoch(*make_mlp(acc), slices(data.tensors[0], data.tensors[1], BATCH), acc),
        "Accelerator": lambda: run_accelerator(acc, acc.batches(data, BATCH, shuffle=True)),
        "acc.fit": lambda: run_fit(acc, data, batch_size=BATCH),
        "Trainer": lambda: run_trainer(acc, iterators.SerialIterator(data, BATCH)),
    }
    _compare("against slicing by hand", on_tensors, ROUNDS)
    on_loader: dict[str, Callable[[], object]] = {
        "plain": lambda: plain_epoch(*make_mlp(acc), loader, acc),
        "Accelerator": lambda: run_accelerator(acc, acc.prepare(loader)),
        "acc.fit": lambda: run_fit(acc, loader),
        "Trainer": lambda: run_trainer(acc, loader),
        "Accelerator, row by row": lambda: run_accelerator(acc, acc.prepare(row_by_row)),
        "Trainer, row by row": lambda: run_trainer(acc, row_by_row),
        **peers.contenders(lambda: make_mlp(acc), loader, acc.device),
    }
    _compare("all on one DataLoader", on_loader, ROUNDS)


if __name__ == "__main__":
    main()
