"""Seed, save and restore all the random generators that training uses.

The "host" generators are the global ones of Python, NumPy and torch on the CPU. Under `launch` they have the
same state in every process, except inside `Randomness.apart`, where each process draws its own numbers.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from kit.pytorch.backend import Backend
from kit.pytorch.launching.group import Group

Seed: TypeAlias = int | Literal["auto"] | None
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

# The torch seed that was last copied to XLA. Copying the same seed again would repeat the dropout masks.
_followed: list[int] = []
# Inside `Randomness.apart`, this holds the state of the generators that all processes share.
_shared: list[dict[str, Any]] = []


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _fresh_seeds() -> tuple[Any, Any]:
    """Return what Python's and NumPy's generators were just seeded with, or None for one that was not."""
    words = random.getstate()[1]
    # Python's seeding always sets the first word to this value.
    is_python_fresh = (words[0], words[-1]) == (2**31, len(words) - 1)
    numpy: Any = np.random.get_state(legacy=True)
    seeded: Any = np.random.RandomState(numpy[1][0]).get_state(legacy=True)
    is_numpy_fresh = np.array_equal(numpy[1], seeded[1])
    return words if is_python_fresh else None, int(numpy[1][0]) if is_numpy_fresh else None


# An unseeded torch starts from a large random number.
_UNSEEDED = torch.initial_seed() if torch.initial_seed() >= 2**32 else None
# The last seed that "auto" chose, torch's seed when the kit last used it, and the kit's own `_fresh_seeds`.
_earlier = SimpleNamespace(chosen=0, used=_UNSEEDED, others=_fresh_seeds())


def note_seed() -> None:
    _earlier.used = torch.initial_seed()


def automatic_seed() -> int:
    """Return the seed that the user has given to torch, or else the one that was chosen last.

    A seed that an earlier Accelerator set or trained with counts only if it has just been set again.
    Otherwise running a notebook a second time would inherit the seed of its last cell.
    """
    seed = torch.initial_seed()
    is_fresh = torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
    if seed != _UNSEEDED and (seed != _earlier.used or is_fresh):
        _earlier.chosen = seed
    note_seed()
    return int(_earlier.chosen)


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


def mixed_seed(*numbers: int) -> int:
    return hash(numbers) % 2**62


def source_state(generators: Sequence[torch.Generator]) -> dict[str, Any]:
    """Return the generator states that decide a source's order: the host's and those of `generators`."""
    return {"host": host_state(), "own": [generator.get_state() for generator in generators]}


def set_source_state(generators: Sequence[torch.Generator], state: dict[str, Any]) -> None:
    if "host" in state:
        set_host_state(state["host"])
    for generator, own in zip(generators, state["own"], strict=False):
        generator.set_state(own.cpu())


@contextmanager
def undisturbed(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Restore the host generators and `generators` after the block, as if it had drawn no random numbers."""
    before = source_state(generators)
    try:
        yield
    finally:
        set_source_state(generators, before)


def shared_state() -> dict[str, Any] | None:
    """Return the state that `Randomness.apart` will restore when it ends, or None outside such a block."""
    return _shared[0] if _shared else None


@contextmanager
def together() -> Iterator[None]:
    """Use the generator state that all processes share, even inside `Randomness.apart`."""
    if not _shared:
        yield
        return
    with undisturbed():
        set_host_state(_shared.pop())
        try:
            yield
        finally:
            _shared.append(host_state())


class Randomness:
    def __init__(self, backend: Backend, group: Group, asked: Seed) -> None:
        self._backend, self._group = backend, group
        self.seed = seed = automatic_seed() if asked == "auto" else asked
        if seed is None and group.size > 1:
            seed = group.broadcast(torch.initial_seed() % 2**62)
        # Shuffling has its own generator, so the order of the data does not depend on the model or the
        # device.
        self.shuffler = torch.Generator().manual_seed(torch.initial_seed())
        if seed is not None:
            (python, numpy), before = _fresh_seeds(), _earlier.others
            if asked != "auto" or python in (None, before[0]):
                random.seed(seed)
            if asked != "auto" or numpy in (None, before[1]):
                np.random.seed(seed % 2**32)
            _earlier.others = _fresh_seeds()
            self.seed_torch(seed)
        elif backend.lazy and torch.initial_seed() not in _followed:
            # `torch.manual_seed` does not seed XLA's generator, which dropout uses. See `manual_seed` in
            # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/random.py
            backend.seed(torch.initial_seed() % 2**62)
        if backend.lazy:
            _followed[:] = [torch.initial_seed()]
        self._blocks = 0
        # True if the loaded state was saved by fewer processes and has no entry for this one.
        self._is_newcomer = False

    def seed_torch(self, seed: int) -> None:
        # Every process gets the same host seed, so that all build the same model and the same data splits.
        torch.default_generator.manual_seed(seed)
        note_seed()
        self.shuffler.manual_seed(seed)
        self._blocks = 0
        # If a `worker_init_fn` calls this, it runs in a forked worker, which must not use the device.
        if torch.utils.data.get_worker_info() is None:
            self._backend.seed(seed % 2**62 + self._group.rank)

    @contextmanager
    def apart(self, resumed: dict[str, Any] | None = None, key: tuple[int, ...] = ()) -> Iterator[None]:
        """Give each process its own random numbers in the block, for dropout masks and augmentations.

        `resumed` is the `shared_state()` from a checkpoint that was saved inside such a block. The seed
        normally depends on how many of these blocks have run. If `key` is given, such as the step number, the
        seed depends on the key instead.
        """
        if self._group.size == 1 or _shared:
            yield
            return
        _shared.append(resumed or host_state())
        if resumed is None or self._is_newcomer:
            if resumed is None and not key:
                self._blocks += 1
            seed_host(mixed_seed(torch.initial_seed(), *(key or (self._blocks,)), self._group.rank))
        try:
            yield
        finally:
            set_host_state(_shared.pop())

    @contextmanager
    def own_masks(self, step: int) -> Iterator[None]:
        """Give each process its own dropout masks for one forward pass.

        Unlike `apart`, this reseeds only torch. A model may use Python's `random` to choose which layers run,
        and all processes must make the same choice.
        """
        with torch.random.fork_rng(devices=[], enabled=self._group.size > 1):
            if self._group.size > 1:
                torch.default_generator.manual_seed(mixed_seed(torch.initial_seed(), step, self._group.rank))
            yield

    def state_dict(self) -> dict[str, Any]:
        mine = {**host_state(), "device": self._backend.get_rng_state()}
        return {
            "device_kind": self._backend.kind,
            "processes": self._group.gather_objects(mine),
            "shuffler": self.shuffler.get_state(),
            "passes": self._blocks,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.shuffler.set_state(state["shuffler"].cpu())
        self._blocks = state["passes"]
        saved, rank = state["processes"], self._group.rank
        self._is_newcomer = rank >= len(saved)
        set_host_state(saved[0 if self._is_newcomer else rank])
        # On another kind of device, or in an additional process, the device's generator keeps its initial
        # seed.
        if state["device_kind"] == self._backend.kind and not self._is_newcomer:
            device_state = saved[rank]["device"]
            self._backend.set_rng_state(device_state.cpu() if torch.is_tensor(device_state) else device_state)
