"""Time an epoch whose data takes as long to load as to train on, against training without loading."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from benchmarks.timing import interleave, print_ratio
from kit.pytorch import Accelerator

STEPS, ROUNDS, BATCH, WIDTH = 100, 9, 256, 512
WAYS: dict[str, Any] = {
    "default": {},
    "workers=0": {"workers": 0},
    "workers=2": {"workers": 2},
}


class Slow(Dataset[torch.Tensor]):
    """A dataset that sleeps to imitate a slow disk."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        time.sleep(self.seconds)
        return [torch.ones(WIDTH)] * len(indices)


class Fast(Dataset[tuple[torch.Tensor, int]]):
    rows = torch.ones(STEPS * 32, WIDTH)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[index], index


def main() -> None:
    acc = Accelerator()
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), 1e-4))

    def epoch(batches: Any) -> None:
        for x in batches:
            optimizer.zero_grad()
            acc.backward(model(x).square().mean())
            acc.step(optimizer)
            # Wait as a loop that reads its loss would, so that the device's queue hides no loading time.
            acc.wait()

    steps, data = functools.partial(epoch, [acc.shard(torch.ones(BATCH, WIDTH))] * STEPS), Slow()

    def alone() -> None:
        """Also keep the loading as slow as the steps, because the machine's speed drifts."""
        began = time.perf_counter()
        steps()
        data.seconds = (time.perf_counter() - began) / STEPS

    loaded = {
        name: functools.partial(epoch, acc.batches(data, BATCH, **options)) for name, options in WAYS.items()
    }
    seconds = interleave({"alone": alone, **loaded}, ROUNDS)
    for way in loaded:
        print_ratio(f"Time against the steps alone, {acc.device}, {way}", seconds[way], seconds["alone"])

    def read(**options: Any) -> None:
        for _ in acc.batches(Fast(), 32, shuffle=True, **options):
            pass

    seconds = interleave({way: functools.partial(read, **WAYS[way]) for way in ("default", "workers=0")}, 9)
    print_ratio(
        "Reading a fast Dataset, the default against workers=0", seconds["default"], seconds["workers=0"]
    )


if __name__ == "__main__":
    main()
