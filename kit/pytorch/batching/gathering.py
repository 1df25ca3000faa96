"""Know how the current batch was divided among the processes, and combine their results."""

from __future__ import annotations

import functools
import warnings
import zlib
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from kit.pytorch import private
from kit.pytorch.backend import Backend
from kit.pytorch.batching.rows import Rows, RowsMismatch, join_rows, lists_examples, looks_like_examples
from kit.pytorch.launching.group import Group
from kit.pytorch.losses import fraction
from kit.pytorch.nested import from_numpy, items_of, map_leaves, map_tensors, split, tensors_in, to_cpu

# Under `launch`, this maps each batch tensor to its Gatherer and its rows, for as long as the tensor lives.
_origins = WeakIdKeyDictionary()
# The Gatherer whose batch was last delivered or passed to a model.
_latest: list[Gatherer] = []
_SUMMABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
)


def current_rows() -> Rows | None:
    return _latest[0].current if _latest else None


def _origin_of(value: Any) -> tuple[Gatherer, Rows] | None:
    for tensor in tensors_in(value):
        if origin := _origins.get(tensor) or (
            (base := private.base_of(tensor)) is not None and _origins.get(base)
        ):
            return origin
    return None


def _form_of(value: Any, rows: int, is_inner: bool = False) -> str | None:
    """Describe a value that consists of tensors with `rows` rows, which can be summed, or return None."""
    if isinstance(value, torch.Tensor):
        fits = value.shape[:1] == (rows,) and value.dtype in _SUMMABLE and value.layout is torch.strided
        return f"{value.device.type} {value.dtype} {value.shape[1:]}" if fits else None
    if is_inner and lists_examples(value, rows) is None and looks_like_examples(value, rows):
        return None
    forms = [_form_of(item, rows, True) for item in items_of(value)]
    return str(forms) if forms and all(forms) else None


def _notice_batch(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    """Make the batch that a module is called with the current one, even if later ones were loaded since."""
    if not torch.compiler.is_compiling() and (origin := _origin_of(arguments)):
        gatherer, rows = origin
        gatherer.current, _latest[:] = rows, [gatherer]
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
        self._batches = 0
        if group.size > 1:
            _watch_forward_passes()

    def begin_epoch(self) -> None:
        self._batches = 0

    def begin_batch(self, rows: Rows, data: Any) -> None:
        if self.group.size > 1:
            self._batches += 1
            rows, _latest[:] = rows._replace(number=self._batches), [self]
            for tensor in tensors_in(data):
                _origins[tensor] = (self, rows)
        self.current = self.trained = rows

    def return_to(self, rows: Rows) -> None:
        """Make an earlier batch the current one again."""
        self.current = self.trained = rows

    def end_epoch(self, batches: list[Rows]) -> None:
        self.current, self.trained, self._last_epoch = None, None, batches

    def _own(self, rows: Rows | None, weight: Any) -> torch.Tensor:
        if isinstance(weight, int | float):  # Copying it to the device would wait for the device.
            weight = torch.full((), weight, dtype=torch.float32, device=self._backend.device)
        own = torch.as_tensor(weight).detach().to(self._backend.device, torch.float32)
        return torch.zeros_like(own) if rows and not rows.own else own  # A borrowed example does not count.

    def divisors(self, own: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return what the loss's terms were divided by: in this process, and in all together."""
        own = self._own(self.trained, own)
        return own, self.group.sum(own, "the divisors of the loss's cross-entropy terms")

    def share(self, weight: Any) -> float:
        """Return this process's weight in the mean over the global batch that is being trained on."""
        if weight is None:
            rows = self.trained
            return rows.own / rows.total if rows and rows.total else 1 / self.group.size
        mine = self._own(self.trained, weight).reshape(())
        own, total = torch.stack([mine, self.group.sum(mine, "the loss's weight")]).tolist()
        return own / total if total else 0.0

    def gather(self, values: Any) -> Any:
        if self.group.size == 1:
            return map_tensors(self._backend.replicate, values)
        origin = _origin_of(values)
        current = origin[1] if origin else self.current
        batches = [current] if current else self._last_epoch
        held, pieces = [0] * self.group.size, []
        for batch in batches:
            for rank, own in enumerate(batch.counts):
                pieces.append((rank, slice(held[rank], held[rank] + own)))
                held[rank] += own or 1
        try:
            return self._join(values, held, pieces)
        except RowsMismatch as found:
            raise ValueError(
                f"`gather` takes one row for each of a process's examples, but got {found}. Inside the "
                "loop pass the current batch's rows, and after it the whole pass's, concatenated. For a "
                "batch mean use `acc.mean`."
            ) from None

    def _join(self, values: Any, held: list[int], pieces: list[tuple[int, slice]]) -> Any:
        rows = held[self.group.rank]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))):
            if self._agree_on_tensors(values, rows):
                return map_tensors(lambda tensor: self._join_tensor(tensor.detach(), held, pieces), values)
            whole = join_rows(self.group.gather_objects(to_cpu(values)), held, pieces)
            if all(tensor.is_cpu for tensor in tensors_in(values)):
                return whole
            return map_tensors(self._backend.place, map_leaves(from_numpy, whole))
        if parts := split(values):
            if lists_examples(values, rows):
                raise RowsMismatch("a list of tensors with gradients, which must be stacked or detached")
            return parts[1]([self._join(item, held, pieces) for item in parts[0]])
        if values.shape[:1] != (rows,):
            raise RowsMismatch(f"shape {tuple(values.shape)} for {rows} examples")
        return self._join_tensor(values, held, pieces)

    def _agree_on_tensors(self, values: Any, rows: int) -> bool:
        """Return whether all processes have only tensors, whose rows are alike. The devices do not wait."""
        form = _form_of(values, rows)
        key = zlib.crc32(form.encode()) + 1 if form else 0
        largest, negated_smallest = self.group.maximum([key, -key])
        return largest == -negated_smallest != 0

    def _join_tensor(
        self, own: torch.Tensor, held: list[int], pieces: list[tuple[int, slice]]
    ) -> torch.Tensor:
        if own.dtype is torch.bool:
            return self._join_tensor(own.to(torch.uint8), held, pieces).bool()
        # Each process fills in its own rows, and a sum, which keeps gradients, fills in the others.
        zeros = own.new_zeros((max(held), *own.shape[1:]))
        mine = torch.cat([(own if rank == self.group.rank else zeros)[taken] for rank, taken in pieces])
        return self.group.sum(mine, "gathered rows, whose other dimensions must agree")

    def mean(self, value: torch.Tensor, weight: Any) -> torch.Tensor:
        value = value.detach().float() if value.ndim == 0 or self.group.size == 1 else value
        if self.group.size == 1:
            return value.mean()
        if value.ndim:
            with torch.no_grad():
                return self.gather(value).float().mean()
        if weight is None:
            weight = self.current.own if self.current else 1
        own = self._own(self.current, weight).reshape(())
        pair = torch.stack([torch.where(own > 0, value.to(own.device) * own, 0), own])
        total, whole = self.group.sum(pair, "a mean")
        return fraction(total, whole)
