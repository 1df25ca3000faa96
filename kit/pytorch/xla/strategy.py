"""What an Accelerator does differently with torch_xla: it uses several cores and replays steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from kit._lines import warn
from kit.pytorch.randomness import Seed
from kit.pytorch.tpu import generation
from kit.pytorch.tpu.indices import IndexCheck
from kit.pytorch.tpu.strategy import TpuDispatcher, TpuStrategy
from kit.pytorch.xla import libraries, patches, sharding
from kit.pytorch.xla.backend import XlaBackend, core_count, split
from kit.pytorch.xla.optimizers import FusedUpdate
from kit.pytorch.xla.programs import Programs, is_supported
from kit.pytorch.xla.replay.recording import Recording
from kit.pytorch.xla.replay.step import CompiledStep

T = TypeVar("T")


class XlaIndexCheck(IndexCheck):
    dispatch_key = "ADInplaceOrView"  # It comes before torch_xla unwraps its functional tensors.

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        if core_count() > 1:
            split(self.fault, None)

    def _store(self, fault: torch.Tensor) -> None:
        # `copy_` would reuse the memory only until a replay has written the fault, and then compile again.
        Programs.assign([self.fault], [fault])


_index_check = functools.cache(XlaIndexCheck)


class XlaDispatcher(TpuDispatcher):
    _backend: XlaBackend

    def place(self, data: Any) -> Any:
        with self._backend.tracing_nothing():
            return super().place(data)


class XlaStrategy(TpuStrategy):
    backend: XlaBackend
    dispatcher_type = XlaDispatcher

    def __init__(self, precision: str, seed: Seed) -> None:
        backend = XlaBackend()
        patches.apply()
        super().__init__(backend, precision, seed, _index_check(backend.device))
        self.programs = Programs(self.backend) if is_supported() else None
        self._fused = FusedUpdate(self.programs, self.backend) if self.programs else None
        self._recording: Recording | None = None

    def prepare_model(self, model: nn.Module, shard_weights: bool = False) -> None:
        libraries.adapt(model)
        super().prepare_model(model, shard_weights)
        self.backend.lay_out(model)

    def finish(self) -> None:
        if not self.backend.is_tracing:
            super().finish()

    def _adapt(self, optimizer: Optimizer) -> None:
        super()._adapt(optimizer)
        if self._fused and isinstance(optimizer, Optimizer):
            self._fused.packed_state(optimizer)  # This packs the state of a checkpoint as soon as it loads.

    def _import_sharding(self) -> ModuleType | None:
        return sharding if self.backend.cores > 1 else None

    def backward(
        self, loss: torch.Tensor, weight: torch.Tensor | float | None, options: dict[str, Any]
    ) -> None:
        if self._recording:
            self._recording.calls.append(None)
        super().backward(loss, weight, options)
        for model in self.sharded:
            sharding.shard_gradients(model)

    def _update(self, optimizer: Optimizer, clip_norm: float | None) -> None:
        updated = self._fused.step(optimizer, clip_norm) if self._fused else None
        if updated is None:
            super()._update(optimizer, clip_norm)
        elif self._recording:
            self._recording.updates.append(updated)

    def _end_step(self, optimizer: Optimizer) -> None:
        if self._sharding and isinstance(optimizer, Optimizer):
            sharding.shard_state(optimizer)
        if self._recording:
            self._recording.calls.append(optimizer)
        else:
            super()._end_step(optimizer)

    def count_replayed(self, calls: list[Optimizer | None]) -> None:
        self.indices.has_news = True
        for optimizer in calls:
            if optimizer is None:
                self.backward_passes += 1
            else:
                self._count_step(optimizer)
        self.end_steps(calls)

    @contextmanager
    def tracing(self, recording: Recording) -> Iterator[None]:
        self._recording, self.backend.is_tracing = recording, True
        try:
            yield
        finally:
            self._recording, self.backend.is_tracing = None, False

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        if not self.programs:
            warn(
                "`acc.compile` works only on torch_xla 2.8 and 2.9. With this version every step is traced "
                "again, which is correct but slower. Update the kit to get support for newer versions."
            )
        return super().compile(function)

    def replayed(self, function: Callable[..., T], warns: bool = False) -> Callable[..., T]:
        return CompiledStep(self, self.programs, function, warns) if self.programs else function

    def generate(self, model: Any, inputs: dict[str, Any], new_tokens: int, options: dict[str, Any]) -> Any:
        if not generation.is_supported(model, inputs):
            raise ValueError(
                "On XLA, `generate` supports only `input_ids` and `attention_mask` as inputs, and does not "
                "support peft's prompt-learning methods. Generate on the CPU instead, with "
                "`copy.deepcopy(model).cpu().generate(...)`."
            )
        return generation.generate(self, model, inputs, new_tokens, options)
