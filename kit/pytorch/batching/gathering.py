"""Know how the current batch was divided among the processes, and combine their results."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from kit.pytorch import private
from kit.pytorch.backend import Backend
from kit.pytorch.batching.rows import Rows, RowsMismatch, join_rows
from kit.pytorch.launching.group import Group
from kit.pytorch.nested import from_numpy, map_leaves, map_tensors, tensors_in, to_cpu

# Under `launch`, this maps each batch tensor to its Gatherer and its rows, for as long as the tensor lives.
_origins = WeakIdKeyDictionary()


def _origin_of(value: Any) -> tuple[Gatherer, Rows] | None:
    for tensor in tensors_in(value):
        if origin := _origins.get(tensor) or (
            (base := private.base_of(tensor)) is not None and _origins.get(base)
        ):
            return origin
    return None


def _notice_batch(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    """Make the batch that a module is called with the current one, even if later ones were loaded since."""
    if not torch.compiler.is_compiling() and (origin := _origin_of(arguments)):
        gatherer, rows = origin
        gatherer.current = rows
        if torch.is_grad_enabled():
            gatherer.trained = rows


@functools.cache
def _watch_forward_passes() -> None:
    register_module_forward_pre_hook(_notice_batch)
    # torch warns that a global hook may run twice, which is harmless for this hook. See `__call__` of
    # OptimizedModule in https://github.com/pytorch/pytorch/blob/v2.9.0/torch/_dynamo/eval_frame.py.
    warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")


class Gatherer:
    def __init__(self, backend: Backend, group: Group) -> None:
        self._backend, self.group = backend, group
        self.current: Rows | None = None
        self.trained: Rows | None = None  # Like `current`, but it ignores batches that are only evaluated.
        self._last_epoch: list[Rows] = []
        if group.size > 1:
            _watch_forward_passes()

    def begin_batch(self, rows: Rows, data: Any) -> None:
        self.current = self.trained = rows
        if self.group.size > 1:
            for tensor in tensors_in(data):
                _origins[tensor] = (self, rows)

    def end_epoch(self, batches: list[Rows]) -> None:
        self.current, self.trained, self._last_epoch = None, None, batches

    def share(self, rows: Rows | None, weight: Any) -> float:
        """Return this process's weight in the mean over the global batch."""
        if weight is None:
            return rows.own / rows.total if rows else 1 / self.group.size
        mine = torch.as_tensor(weight).detach().to(self._backend.device, torch.float32).reshape(())
        if rows and not rows.own:  # The process has only borrowed an example.
            mine = torch.zeros_like(mine)
        own, total = torch.stack([mine, self.group.sum(mine)]).tolist()
        return own / total if total else 0.0

    def gather(self, values: Any) -> Any:
        if self.group.size == 1:
            return map_tensors(lambda tensor: self._backend.replicate(tensor.detach()), values)
        origin = _origin_of(values)
        current = origin[1] if origin else self.current
        batches = [current] if current else self._last_epoch
        ranks = range(self.group.size)
        held, pieces = [0 for _ in ranks], []
        for batch in batches:
            for rank in ranks:
                rows = Rows.of(batch.total, self.group, rank)
                pieces.append((rank, slice(held[rank], held[rank] + rows.own)))
                held[rank] += rows.held
        try:
            whole = join_rows(self.group.gather_objects(to_cpu(values)), held, pieces)
        except RowsMismatch as found:
            raise ValueError(
                f"`gather` takes one row for each of a process's examples, but got {found}. Inside the "
                "loop pass the current batch's rows, and after it the whole pass's, concatenated. For a "
                "batch mean use `acc.mean`."
            ) from None
        if all(tensor.is_cpu for tensor in tensors_in(values)):
            return whole
        return map_tensors(self._backend.place, map_leaves(from_numpy, whole))

    def mean(self, value: torch.Tensor, weight: Any) -> torch.Tensor:
        if self.group.size == 1:
            return value.detach().float().mean()
        if value.ndim:
            return self.gather(value).float().mean()
        value, share = value.detach().float().to(self._backend.device), self.share(self.current, weight)
        return self.group.sum(value * share if share else torch.zeros_like(value))
