"""Every random generator that training draws from: seeded, saved and restored together."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from kit.pytorch.backends import Backend
from kit.pytorch.launching.group import Group

# The torch seed that XLA last took over. Taking it over again would restart the dropout masks.
_followed: list[int] = []


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> dict[str, Any]:
    name, keys, *rest = np.random.get_state(legacy=True)
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        "torch": torch.get_rng_state(),
    }


def set_host_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.cpu().numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"].cpu())


class Randomness:
    def __init__(self, backend: Backend, group: Group, seed: int | None) -> None:
        self._backend, self._group = backend, group
        if seed is None and group.size > 1:
            seed = group.broadcast(torch.initial_seed() % 2**62)
        # A generator of its own makes the order of the data independent of the model and the device.
        self.shuffler = torch.Generator().manual_seed(torch.initial_seed())
        if seed is not None:
            seed_host(seed)
            self.seed_torch(seed)
        elif backend.lazy and torch.initial_seed() not in _followed:
            # `torch.manual_seed` does not reach XLA's dropout.
            backend.seed(torch.initial_seed() % 2**62)
        if backend.lazy:
            _followed[:] = [torch.initial_seed()]
        self._passes = 0
        self._apart = False

    def seed_torch(self, seed: int) -> None:
        # Host generators agree across processes, so that all build the same model and the same splits.
        torch.default_generator.manual_seed(seed)
        self.shuffler.manual_seed(seed)
        # As a DataLoader's `worker_init_fn` this runs in a fork, which must not touch the device.
        if torch.utils.data.get_worker_info() is None:
            self._backend.seed(seed % 2**62 + self._group.rank)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For one pass over the data, give each process its own dropout masks and augmentations."""
        if self._group.size == 1 or self._apart:
            yield
            return
        shared, self._apart = host_state(), True
        self._passes += 1
        seed_host(hash((torch.initial_seed(), self._passes, self._group.rank)) % 2**62)
        try:
            yield
        finally:
            set_host_state(shared)
            self._apart = False

    def state_dict(self) -> dict[str, Any]:
        mine = {**host_state(), "device": self._backend.get_rng_state()}
        return {
            "device_kind": self._backend.kind,
            "processes": self._group.gather_objects(mine),
            "shuffler": self.shuffler.get_state(),
            "passes": self._passes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shuffler.set_state(state["shuffler"].cpu())
        self._passes = state["passes"]
        saved, rank = state["processes"], self._group.rank
        set_host_state(saved[rank if rank < len(saved) else 0])
        # Another kind of device, or an additional process, keeps the generator that it was seeded with.
        if state["device_kind"] == self._backend.kind and rank < len(saved):
            device_state = saved[rank]["device"]
            self._backend.set_rng_state(device_state.cpu() if torch.is_tensor(device_state) else device_state)
