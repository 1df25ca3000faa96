"""What an Accelerator does differently on a TPU: it ends graphs, checks indices and counts compilations."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kit._lines import warn
from kit.pytorch.backend import Backend
from kit.pytorch.batching.buckets import is_bucketed
from kit.pytorch.batching.dispatcher import Dispatcher
from kit.pytorch.batching.images import Scaling
from kit.pytorch.batching.rows import Batch
from kit.pytorch.batching.sources import Source
from kit.pytorch.nested import tensors_in
from kit.pytorch.randomness import Seed
from kit.pytorch.strategy import Strategy
from kit.pytorch.tpu import generation, patches
from kit.pytorch.tpu.backend import TorchTpuBackend
from kit.pytorch.tpu.indices import IndexCheck

_RECENT_STEPS, _TOO_MANY_COMPILES, _MOST_BUCKETS = 16, 8, 16
_STEPS_PER_INDEX_CHECK = 200


class CompileCheck:
    """Warns once if XLA keeps compiling. The first batch of each bucket is expected to compile."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._compiles = backend, backend.compiles()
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
        before, self._compiles = self._compiles, self._backend.compiles()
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


class TpuDispatcher(Dispatcher):
    compiles: CompileCheck
    indices: IndexCheck
    epoch = 0

    def deliver(self, batch: Batch, scale_images: Scaling = False, move: bool = True) -> Any:
        data = super().deliver(batch, scale_images, move)
        self.compiles.got_batch(data)
        return data

    def serve(self, batches: Iterator[Batch], source: Source, resumed: Any) -> Generator[Any, None, None]:
        self.epoch += 1
        yield from super().serve(batches, source, resumed)
        self.indices.require_in_range()


class TpuStrategy(Strategy):
    dispatcher: TpuDispatcher
    dispatcher_type = TpuDispatcher

    def __init__(self, backend: Backend, precision: str, seed: Seed, indices: IndexCheck) -> None:
        super().__init__(backend, precision, seed, channels_last=False)
        self.dispatcher = self.dispatcher_type(backend, self.gatherer, self.randomness)
        self.dispatcher.compiles, self.dispatcher.indices = CompileCheck(backend), indices
        self.indices, self._steps_until_check = indices, 1
        indices.take()  # A fault from before belongs to another program.

    def prepare_model(self, model: nn.Module, shard_weights: bool = False) -> None:
        if "transformers" in sys.modules:
            patches.adapt_masks()
        super().prepare_model(model, shard_weights)
        self._steps_until_check = 1

    @property
    def epoch(self) -> int:
        """The number of loops over batches that have begun."""
        return self.dispatcher.epoch

    def end_epoch(self) -> None:
        self.dispatcher.epoch += 1
        self.indices.require_in_range()

    def finish(self) -> None:
        self.backend.sync()
        self.indices.require_in_range()

    def _end_step(self, optimizer: Optimizer) -> None:
        self.backend.sync()
        self.end_steps([optimizer])

    def end_steps(self, calls: list[Optimizer | None]) -> None:
        """Report the steps of a program that has been sent to the device. None stands for a backward pass."""
        for optimizer in filter(None, calls):
            self.dispatcher.compiles.end_step()
            self._steps_until_check -= 1
            if self._steps_until_check <= 0:
                self._steps_until_check = _STEPS_PER_INDEX_CHECK
                self.finish()
            super()._end_step(optimizer)


_index_check = functools.cache(IndexCheck)


class TorchTpuStrategy(TpuStrategy):
    def __init__(self, precision: str, seed: Seed) -> None:
        backend = TorchTpuBackend()
        patches.decompose_cross_entropy()
        patches.adapt_safetensors(backend.kind)
        super().__init__(backend, precision, seed, _index_check(backend.device))

    def generate(self, model: Any, inputs: dict[str, Any], new_tokens: int, options: dict[str, Any]) -> Any:
        if self.sharded or not generation.is_supported(model, inputs):
            return super().generate(model, inputs, new_tokens, options)
        return generation.generate(self, model, inputs, new_tokens, options)
