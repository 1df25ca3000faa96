"""Sources whose position is saved in the middle of a run, on one process or several."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from kit.pytorch import Accelerator


class Noisy:
    """Its examples are their indices plus a little from each generator."""

    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + (torch.rand(()) + np.random.rand() + random.random()) / 4


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(11))


SOURCES = {
    "arrays": lambda acc, data: acc.batches(np.arange(11), 3, shuffle=True),
    "dataset": lambda acc, data: acc.batches(data, 3, shuffle=True),
    "loader": lambda acc, data: acc.prepare(DataLoader(data, 3, shuffle=True)),
    "own generator": lambda acc, data: acc.prepare(
        DataLoader(data, 3, shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed()))
    ),
    "workers": lambda acc, data: acc.prepare(DataLoader(data, 3, shuffle=True, num_workers=1)),
    "stream": lambda acc, data: acc.batches(Shuffled(), 3),
}


def check(acc, source, cut, folder):
    acc = Accelerator(acc.device, "fp32", seed=0)
    batches, served = SOURCES[source](acc, Noisy()), []
    for _ in range(3):
        for batch in batches:
            served.append((batch, torch.rand(())))
            if len(served) == cut:
                acc.save([acc.state_dict(), batches.state_dict()], folder / "state")
    acc = Accelerator(acc.device, "fp32", seed=9)
    batches = SOURCES[source](acc, Noisy())
    for owner, state in zip((acc, batches), torch.load(folder / "state"), strict=True):
        owner.load_state_dict(state)
    rest = [(batch, torch.rand(())) for _ in range((cut - 1) // 4, 3) for batch in batches]
    torch.testing.assert_close(rest, served[cut:], atol=0, rtol=0)
