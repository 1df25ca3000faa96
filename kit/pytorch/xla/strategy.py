"""What an Accelerator does differently on XLA: it ends graphs, checks indices and replays steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from kit._lines import warn
from kit.pytorch.batching.buckets import is_bucketed
from kit.pytorch.batching.dispatcher import Dispatcher
from kit.pytorch.batching.gathering import Gatherer
from kit.pytorch.batching.rows import Batch
from kit.pytorch.batching.sources import Source
from kit.pytorch.nested import tensors_in
from kit.pytorch.randomness import Randomness, Seed
from kit.pytorch.strategy import Strategy
from kit.pytorch.xla import generation, libraries, patches, sharding
from kit.pytorch.xla.backend import XlaBackend
from kit.pytorch.xla.indices import index_check
from kit.pytorch.xla.optimizers import FusedUpdate
from kit.pytorch.xla.programs import Programs, is_supported
from kit.pytorch.xla.replay.recording import Recording
from kit.pytorch.xla.replay.step import CompiledStep

T = TypeVar("T")

_RECENT_STEPS, _TOO_MANY_COMPILES, _MOST_BUCKETS = 16, 8, 16
_STEPS_PER_INDEX_CHECK = 200


class CompileCheck:
    """Warns once if XLA keeps compiling. The first batch of each bucket is expected to compile."""

    def __init__(self) -> None:
        self._compiles = XlaBackend.compiles()
        self._compiled_lately: deque[bool] = deque(maxlen=_RECENT_STEPS)
        self._buckets: set[Any] = set()
        self._expects_compile = self._has_warned = False

    def got_batch(self, data: Any) -> None:
        if is_bucketed(tensors_in(data)):
            shapes = tuple(tensor.shape[1:] for tensor in tensors_in(data))
            if shapes not in self._buckets and len(self._buckets) < _MOST_BUCKETS:
                self._expects_compile = True
                self._buckets.add(shapes)

    def end_step(self) -> None:
        before, self._compiles = self._compiles, XlaBackend.compiles()
        self._compiled_lately.append(self._compiles > before and not self._expects_compile)
        self._expects_compile = False
        if not self._has_warned and sum(self._compiled_lately) >= _TOO_MANY_COMPILES:
            self._has_warned = True
            warn(
                "XLA keeps compiling new programs, which takes far longer than running them. The usual "
                "cause is that the input shapes change from step to step. Run a few steps inside `with "
                "acc.profile() as report:` and print the report to find the line.",
                RuntimeWarning,
            )


class XlaDispatcher(Dispatcher):
    _backend: XlaBackend

    def __init__(self, backend: XlaBackend, gatherer: Gatherer, randomness: Randomness) -> None:
        super().__init__(backend, gatherer, randomness)
        self.compiles, self.epoch = CompileCheck(), 0

    def place(self, data: Any) -> Any:
        with self._backend.tracing_nothing():
            return super().place(data)

    def deliver(self, batch: Batch, scale_images: bool = False, move: bool = True) -> Any:
        data = super().deliver(batch, scale_images, move)
        self.compiles.got_batch(data)
        return data

    def serve(self, batches: Iterator[Batch], source: Source, resumed: Any) -> Generator[Any, None, None]:
        self.epoch += 1
        yield from super().serve(batches, source, resumed)
        index_check().require_in_range()


class XlaStrategy(Strategy):
    backend: XlaBackend
    dispatcher: XlaDispatcher

    def __init__(self, precision: str, seed: Seed) -> None:
        super().__init__(XlaBackend(), precision, seed, channels_last=False)
        patches.apply()
        self.dispatcher = XlaDispatcher(self.backend, self.gatherer, self.randomness)
        self.indices, self._steps_until_check = index_check(), 1
        self.indices.take()  # A fault from before belongs to another program.
        self.programs = Programs(self.backend) if is_supported() else None
        self._fused = FusedUpdate(self.programs, self.backend) if self.programs else None
        self._recording: Recording | None = None

    def prepare_model(self, model: nn.Module, shard_weights: bool = False) -> None:
        libraries.adapt(model)
        super().prepare_model(model, shard_weights)
        self.backend.lay_out(model)
        self._steps_until_check = 1

    @property
    def epoch(self) -> int:
        """The number of loops over batches that have begun."""
        return self.dispatcher.epoch

    def end_epoch(self) -> None:
        self.dispatcher.epoch += 1
        self.indices.require_in_range()

    def finish(self) -> None:
        if not self.backend.is_tracing:
            self.backend.sync()
            self.indices.require_in_range()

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
            self.backend.sync()
            self.end_steps([optimizer])

    def end_steps(self, calls: list[Optimizer | None]) -> None:
        """Report the steps of a program that has been sent to the device. `calls` is as in `Recording`."""
        for optimizer in filter(None, calls):
            self.dispatcher.compiles.end_step()
            self._steps_until_check -= 1
            if self._steps_until_check <= 0:
                self._steps_until_check = _STEPS_PER_INDEX_CHECK
                self.finish()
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
        return generation.generate(self, model, inputs, new_tokens, options)
