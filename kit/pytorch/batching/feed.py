"""Put batches on the device, and know how the current one was divided among the processes."""

from __future__ import annotations

import time
import warnings
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from kit import rehearsal
from kit.pytorch import private
from kit.pytorch.backends import Backend
from kit.pytorch.batching.buckets import is_bucketed
from kit.pytorch.batching.convert import is_image, scale_image
from kit.pytorch.batching.joining import RowsMismatch, join_rows
from kit.pytorch.batching.rows import Batch, Layout, Rows
from kit.pytorch.batching.sources import Source
from kit.pytorch.launching.group import Group
from kit.pytorch.losses import IndexCheck
from kit.pytorch.nested import from_numpy, map_leaves, map_tensors, tensors_in, to_cpu
from kit.pytorch.profiling.profile import active_profiles
from kit.pytorch.randomness import Randomness

# Under `launch`, this maps each batch tensor to its feed and its rows, for as long as the tensor lives.
_origins = WeakIdKeyDictionary()
_hooks: list[Any] = []


def _origin_of(value: Any) -> tuple[Feed, Rows] | None:
    for tensor in tensors_in(value):
        if origin := _origins.get(tensor) or (
            (base := private.base_of(tensor)) is not None and _origins.get(base)
        ):
            return origin
    return None


def _notice_batch(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    """Make the batch that a module is called with the current one, even if later ones were loaded since."""
    if not torch.compiler.is_compiling() and (origin := _origin_of(arguments)):
        feed, rows = origin
        feed.current = rows
        feed.trained = rows if torch.is_grad_enabled() else feed.trained


class _Sent(Batch):
    """A batch that is on the device already."""

    on_device: Any


class Feed:
    def __init__(self, backend: Backend, group: Group, randomness: Randomness) -> None:
        self.backend, self.group, self.randomness = backend, group, randomness
        self.layout = Layout()
        self.current: Rows | None = None
        self.trained: Rows | None = None  # Like `current`, but it ignores batches that are only evaluated.
        self._ended_pass: list[Rows] = []
        self._images_were_scaled: set[bool] = set()
        self._buckets_seen: set[Any] = set()
        self.indices = IndexCheck(lambda t: backend.replicate(t.clone()).cpu()) if backend.lazy else None
        if group.size > 1 and not _hooks:
            _hooks.append(register_module_forward_pre_hook(_notice_batch))
            # torch warns that a global hook may run twice, which is harmless for this hook. See `__call__` of
            # OptimizedModule in https://github.com/pytorch/pytorch/blob/v2.9.0/torch/_dynamo/eval_frame.py.
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")

    def _place_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.backend.place(leaf)
        # A packed sequence or a graph knows which of its tensors belong on the device.
        moves_itself = callable(getattr(type(leaf), "to", None)) and not isinstance(leaf, nn.Module)
        return leaf.to(self.backend.device) if moves_itself else leaf

    def place(self, data: Any, scale_images: bool = False) -> Any:
        with self.backend.tracing_nothing():
            data = map_leaves(lambda leaf: self._place_leaf(from_numpy(leaf)), data)
        return map_tensors(scale_image, data) if scale_images else data

    def send_ahead(self, batch: Batch) -> Batch:
        """Start copying a batch to the device. A background thread may call this."""
        if not self.backend.places_from_threads:
            return batch
        sent = _Sent(map_leaves(from_numpy, batch.data), batch.rows)
        sent.on_device = self.place(sent.data)
        return sent

    def deliver(self, batch: Batch, scale_images: bool = False, move: bool = True) -> Any:
        """Return the batch's data on the device, and make it the current batch."""
        rehearsal.count_batch()
        data = on_host = map_leaves(from_numpy, batch.data) if self.indices else batch.data
        if isinstance(batch, _Sent):
            data = map_tensors(scale_image, batch.on_device) if scale_images else batch.on_device
        elif move or (scale_images and not self.indices):
            data = self.place(data, scale_images)
        if self.indices:
            self.indices.got_batch(on_host, data)
            self._note_bucket(on_host)
        self.current = self.trained = batch.rows
        if self.group.size > 1:
            for tensor in tensors_in(data):
                _origins[tensor] = (self, batch.rows)
        return data

    def _note_bucket(self, data: Any) -> None:
        if is_bucketed(tensors_in(data)):
            shapes = tuple(tensor.shape[1:] for tensor in tensors_in(data))
            self.backend.expects_compile |= shapes not in self._buckets_seen and len(self._buckets_seen) < 16
            self._buckets_seen.add(shapes)

    def note_images(self, data: Any, scaled: bool) -> None:
        """Warn if images are served both scaled and unscaled, because a model silently fails on one form."""
        if scaled in self._images_were_scaled or not any(
            map(is_image, tensors_in(map_leaves(from_numpy, data)))
        ):
            return
        self._images_were_scaled.add(scaled)
        if len(self._images_were_scaled) == 2:
            warnings.warn(
                "This Accelerator has served uint8 images both as they are and as floats from 0 to 1. Arrays "
                "and Datasets are scaled; DataLoaders and iterators are not. If one model gets both, pass "
                "`scale_images=False` with the first, or use `acc.prepare(loader, scale_images=True)`.",
                stacklevel=3,
            )

    def serve(self, batches: Iterable[Batch], source: Source, resumed: Any) -> Generator[Any, None, None]:
        """Yield one epoch of batches to the user's loop."""
        several = self.group.size > 1
        scale, move = source.scales_images, not source.needs_no_move
        served: list[Rows] = []
        batches = rehearsal.shorten_batches(batches)
        # Pending operations, such as a new running total, would make the first step compile again.
        self.backend.sync()
        asked = time.perf_counter() if active_profiles else 0.0
        with self.randomness.apart(resumed):
            for batch in batches:
                if asked:
                    for profile in active_profiles:
                        profile.got_batch(time.perf_counter() - asked)
                if not served:
                    self.note_images(batch.data, scale)
                if several or not served:
                    served.append(batch.rows)
                yield self.deliver(batch, scale, move)
                # Without this, a loop that takes no step would build one XLA graph over all its batches.
                self.backend.sync_if_traced()
                asked = time.perf_counter() if active_profiles else 0.0
        self.current, self.trained, self._ended_pass = None, None, served

    def share(self, rows: Rows | None, weight: Any) -> float:
        """Return this process's weight in the mean over the global batch."""
        if weight is None:
            return rows.own / rows.total if rows else 1 / self.group.size
        mine = torch.as_tensor(weight).detach().to(self.backend.device, torch.float32).reshape(())
        mine = mine * (rows is None or rows.own > 0)
        own, total = torch.stack([mine, self.group.sum(mine)]).tolist()
        return own / total if total else 0.0

    def gather(self, values: Any) -> Any:
        if self.group.size == 1:
            return map_tensors(lambda tensor: self.backend.replicate(tensor.detach()), values)
        origin = _origin_of(values)
        batches = [origin[1]] if origin else [self.current] if self.current else self._ended_pass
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
        return whole if all(tensor.is_cpu for tensor in tensors_in(values)) else self.place(whole)

    def mean(self, value: torch.Tensor, weight: Any) -> torch.Tensor:
        if self.group.size == 1:
            return value.detach().float().mean()
        if value.ndim:
            return self.gather(value).float().mean()
        value, share = value.detach().float().to(self.backend.device), self.share(self.current, weight)
        return self.group.sum(value * share if share else torch.zeros_like(value))
