"""Measure the main thread's CPU time per XLA step, which a TPU would have to wait for. Tensors are tiny."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
from torch import nn

from benchmarks import host_keras
from benchmarks.timing import interleave, print_ratio
from kit.pytorch import Accelerator

STEPS, ROUNDS, BATCH, WARM_UP = 8, 7, 8, 5
COMPILED, MOVED = "acc.compile", "acc.compile, with `x.to(device)` in every step"
DYNAMO, KERAS = 'torch.compile(backend="openxla")', "Keras on JAX"
# With this many steps, the start-up time of `fit` is negligible, and `acc.compile` traces the step once
# again.
MANY_STEPS = 201
# Each call of `acc.fit` starts anew, and traces about nine of its steps.
FIT, FIT_STEPS = "acc.fit", 1000


def cnn() -> tuple[nn.Module, torch.Tensor]:
    """Return the classic CNN with narrower layers."""
    features = [
        nn.Conv2d(1, 4, 3),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
    ]
    head = [nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 10)]
    return nn.Sequential(*features, *head), torch.rand(BATCH, 1, 8, 8)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(50, 16), encoder, nn.Flatten(), nn.Linear(128, 10)), torch.randint(
        50, (BATCH, 8)
    )


def _steps_of(way: str) -> int:
    return {COMPILED: MANY_STEPS, MOVED: MANY_STEPS, KERAS: MANY_STEPS, FIT: FIT_STEPS}.get(way, STEPS)


def _contender(
    acc: Accelerator, make: Callable[[], tuple[nn.Module, torch.Tensor]], way: str, moves: bool
) -> Callable[[], object]:
    if way == KERAS:
        return host_keras.contender(make.__name__, BATCH, MANY_STEPS)
    model, inputs = make()
    model = acc.prepare(model) if way.startswith("acc.") else model.to(acc.device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = inputs, torch.randint(10, (BATCH,))
    if way == FIT:
        data = tuple(torch.cat([each] * FIT_STEPS) for each in batch)
        options: dict[str, Any] = {"optimizer": optimizer, "batch_size": BATCH, "verbose": False}
        return lambda: acc.fit(model, data, loss=F.cross_entropy, **options)
    x, y = acc.shard(batch)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(x), y)

    if way == DYNAMO:
        loss_of = torch.compile(loss_of, backend="openxla")

    def by_hand(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()
        torch_xla.sync()

    def with_kit(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        acc.backward(loss)
        acc.step(optimizer)
        return loss

    step: Callable[..., Any] = with_kit if way.startswith("acc.") else by_hand
    if way in (COMPILED, MOVED):
        step = acc.compile(step)

    def steps(count: int) -> None:
        for _ in range(count):
            step(*((each.to(acc.device) for each in batch) if moves else (x, y)))

    steps(WARM_UP)
    return lambda: steps(_steps_of(way))


def _seconds(acc: Accelerator, make: Callable[[], Any], ways: tuple[str, ...]) -> dict[str, list[float]]:
    return interleave(
        {way: _contender(acc, make, way, MOVED in ways or FIT in ways) for way in ways},
        ROUNDS,
        time.thread_time,
    )


def _print(name: str, acc: Accelerator, way: str, hand: list[float], taken: list[float]) -> None:
    detail = " against ".join(f"{statistics.median(each) / STEPS * 1e3:.2f} ms" for each in (taken, hand))
    print_ratio(f"Less host time than by hand, {name}, {acc.device_count} cores: {way}", hand, taken, detail)


def main() -> None:
    acc = Accelerator("xla", "fp32")
    for make in (cnn, transformer):
        for way in sys.argv[1:] or ("acc.step", COMPILED, MOVED, FIT, DYNAMO, KERAS):
            # Compare two loops at a time, because a sync visits the tensors of every model in memory.
            seconds = _seconds(acc, make, ("hand", way))
            taken = [each * STEPS / _steps_of(way) for each in seconds[way]]
            _print(make.__name__, acc, way, seconds["hand"], taken)


if __name__ == "__main__":
    main()
