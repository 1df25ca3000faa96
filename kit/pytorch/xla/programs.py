"""Compile a traced graph, and run the compiled program on other tensors.

This needs torch_xla's private API. Its Dynamo bridge caches and runs graphs through the same calls:
https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/_dynamo/dynamo_bridge.py
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from kit.pytorch.xla.backend import XlaBackend, counters, is_pending, native, split, split_axis, torch_xla, xm
from kit.runtime.packages import release

# Each random operation advances the seed by one step of a linear congruential generator. The constants are
# `kSeedMul` and `kSeedAdd` in
# https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/csrc/xla_graph_executor.cpp
_SEED_FACTOR, _SEED_TERM, _MOST_RANDOM_OPERATIONS = 214013, 2531011, 100_000
# XLA's CPU client has one thread for each core, and blocks one of them once 32 programs are queued. The
# running program then waits forever for that core, and the process aborts.
_MOST_QUEUED_ON_A_CPU = 16
# torch_xla calls `Tensor.to` once for each core when it uploads, and `patches` gives that a Python kernel.
_without_python_kernels = torch._C._AutoDispatchBelowADInplaceOrView


def is_supported() -> bool:
    return release(torch_xla.__version__)[:2] in ((2, 8), (2, 9))


class SeedPath(NamedTuple):
    """Advances any seed by a fixed number of random operations."""

    factor: int
    term: int

    def on_host(self, seed: int) -> int:
        return (self.factor * seed + self.term) % 2**64

    def on_device(self, seed: torch.Tensor) -> torch.Tensor:
        factor, term = ((number + 2**63) % 2**64 - 2**63 for number in self)
        return seed * factor + term


class Programs:
    def __init__(self, backend: XlaBackend) -> None:
        self._backend, self.device = backend, backend.device
        self._runs = 0
        self.seed_id: int = native._get_seed_info_id()

    @staticmethod
    def waits() -> int:
        return sum(counters()[1:])

    def next_tensor_id(self) -> int:
        return self.tensor_id(torch.empty(1, device=self.device))

    @staticmethod
    def tensor_id(tensor: torch.Tensor) -> int:
        """Return a number that grows with each value that is traced."""
        return int(native._xla_get_tensor_id(tensor))

    @staticmethod
    def handles(tensors: Sequence[torch.Tensor]) -> list[int | None]:
        """Return an id for each tensor's device memory, or None for a tensor that is not computed yet."""
        xm.wait_device_ops()
        pending = is_pending(tensors)
        found = iter(
            native._get_tensors_handle([t for t, waits in zip(tensors, pending, strict=True) if not waits])
        )
        return [None if waits else next(found) for waits in pending]

    @staticmethod
    def hold(tensors: Sequence[torch.Tensor]) -> object:
        """Return an object that keeps these tensors' memory alive, so that their handles are not reused."""
        return native._get_tensors_xla_device_data_node(list(tensors))

    def settle(self, tensors: list[torch.Tensor] | None) -> None:
        """Sync if any of these tensors is not computed yet. With None, always sync."""
        if tensors is None or any(is_pending(tensors)):
            self._backend.sync()

    def shardings(self, tensors: list[torch.Tensor]) -> Any:
        """Return each tensor's sharding. A tensor without an annotation counts as replicated."""
        specs = native._get_xla_sharding_specs(tensors) if self._backend.cores > 1 else ()
        return [spec or "{replicated}" for spec in specs]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to the device, with a full copy on every core."""
        return tensor.to(self.device)

    def zeros_like(self, tensor: torch.Tensor) -> torch.Tensor:
        zeros = self.upload(torch.zeros(tensor.shape, dtype=tensor.dtype))
        if self._backend.cores > 1:
            split(zeros, split_axis(tensor))
        return zeros

    def seed(self) -> int:
        return int(xm.get_rng_state())

    def seed_tensor(self, seed: int) -> torch.Tensor:
        """Set XLA's generator to `seed`, and return the seed as a tensor on the device."""
        xm.set_rng_state(seed)
        # torch_xla holds a lock here that freeing a tensor needs, so Python's garbage collector must not run.
        with _without_python_kernels():
            return native._get_base_seed_as_tensor(str(self.device))

    @staticmethod
    def set_seed(seed: int) -> None:
        xm.set_rng_state(seed)

    @staticmethod
    def seed_path(start: int, end: int) -> SeedPath | None:
        """Return the steps that lead from `start` to `end`, or None if random operations cannot have."""
        factor, term = 1, 0
        for _ in range(_MOST_RANDOM_OPERATIONS):
            if (factor * start + term - end) % 2**64 == 0:
                return SeedPath(factor, term)
            factor, term = factor * _SEED_FACTOR % 2**64, (term * _SEED_FACTOR + _SEED_TERM) % 2**64
        return None

    def outputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make each tensor a distinct output of the program.

        XLA creates no output for a tensor that is already computed, or that duplicates another output. Such a
        tensor is replaced with a traced copy.
        """
        found, seen = [], set()
        for tensor, handle in zip(tensors, self.handles(tensors), strict=True):
            is_own = handle is None and native._unique_id_for_ir_and_data(tensor) not in seen
            seen.add(native._unique_id_for_ir_and_data(tensor))
            found.append(tensor if is_own else torch.stack([tensor.detach()])[0])
        return found

    @staticmethod
    def inputs(outputs: list[torch.Tensor]) -> tuple[list[int], list[torch.Tensor]]:
        """Return the ids and values of the tensors that the outputs depend on, in the program's order."""
        return native._get_tensors_xla_device_data_node(outputs)

    @staticmethod
    def compile(outputs: list[torch.Tensor], donated: list[torch.Tensor]) -> bytes:
        for tensor in donated:
            native._set_buffer_donation(tensor, True)
        with _donating_marked_inputs_only():
            program: bytes = native._get_graph_hash(outputs)
            native._xla_warm_up_cache(outputs, [])
        return program

    @functools.cached_property
    def _computed(self) -> list[torch.Tensor]:
        return [self.upload(torch.zeros(1))]

    def run(self, program: bytes, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        # `_run_cached_graph` holds the GIL while it waits for the previous program to be dispatched. That can
        # deadlock, because XLA's threads need the GIL to free uploaded tensors. Syncing a computed tensor
        # does the same waiting without the GIL. See `_run_cached_graph` and `_xla_sync_multi` in
        # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/csrc/init_python_bindings.cpp
        native._xla_sync_multi(self._computed, [], wait=False)
        self._runs += 1
        if not self._backend.accelerated and self._runs % _MOST_QUEUED_ON_A_CPU == 0:
            xm.wait_device_ops()
        with _without_python_kernels():
            return native._run_cached_graph(program, inputs)

    @staticmethod
    def operation(function: Callable[..., list[Any]], like: list[torch.Tensor]) -> Callable[..., Any]:
        """Turn a function of `xla_builder` values into one lazy operation on tensors shaped as in `like`."""
        import torch_xla.core.xla_builder as builder

        built = builder.create_computation(
            "update", lambda *given: builder.Op.tuple(function(*given)), builder.tensor_shape(like)
        )
        return lambda inputs: native._xla_user_computation("xla::kit_update", inputs, built)

    @staticmethod
    def assign(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor], donate: bool = False) -> None:
        """Assign each value to its tensor, like `copy_` but with less tracing overhead.

        With `donate`, the next sync writes each value into the memory that its tensor already has.
        """
        unwrap = torch._from_functional_tensor
        for tensor, value in zip(tensors, map(unwrap, values), strict=True):
            if donate:
                torch._propagate_xla_data(unwrap(tensor), value)
            torch._functionalize_replace(tensor, value)
            torch._functionalize_commit_update(tensor)
            torch._functionalize_sync(tensor)


@contextmanager
def _donating_marked_inputs_only() -> Iterator[None]:
    before = native._xla_get_enable_alias_with_buffer_donor_config()
    native._xla_set_enable_alias_with_buffer_donor_config(True)
    try:
        yield
    finally:
        native._xla_set_enable_alias_with_buffer_donor_config(before)
