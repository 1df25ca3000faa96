"""The group of processes that train together. It has one process unless `launch` started several."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from kit.pytorch.launching.forking import awaited_before_forks

if TYPE_CHECKING:
    from kit.pytorch.launching.ledger import Ledger

T = TypeVar("T")

_PATIENCE = timedelta(minutes=30)
_POLL_SECONDS = 0.01
_PARCEL_BYTES = 2**25


class Group:
    """A group of one process, in which every collective operation returns its input."""

    rank = 0
    size = 1

    def share(self, rows: int, rank: int | None = None) -> slice:
        """Return a process's rows of a global batch. The lowest ranks get the remainder."""
        rank = self.rank if rank is None else rank
        each, extra = divmod(rows, self.size)
        start = rank * each + min(rank, extra)
        return slice(start, start + each + (rank < extra))

    def announce(self, operation: str) -> None:
        """Call this before every collective. It raises if another process has reached a different one."""

    def close(self) -> None:
        """Leave the group, before the process exits."""

    def broadcast(self, value: T) -> T:
        return value

    def gather_objects(self, value: T) -> list[T]:
        return [value]

    def maximum(self, numbers: list[int]) -> list[int]:
        """Return the largest of the processes' numbers at each place. The devices do not wait for it."""
        return numbers

    def sum(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        """Return the sum of the processes' tensors, which are on their devices. It keeps gradients."""
        return tensor

    def copy_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the tensors with the main process's."""

    def write_once(self, name: str, write: Callable[[], None]) -> None:
        write()


class DistributedGroup(Group):
    def __init__(self, kind: str, rank: int, size: int, rendezvous_file: str, ledger: Ledger) -> None:
        self.rank, self.size, self._ledger = rank, size, ledger
        self._store = dist.FileStore(rendezvous_file, size)
        self._writes: Counter[str] = Counter()
        backend = "tpu_dist" if kind == "tpu" else dist.get_default_backend_for_device(kind)
        with awaited_before_forks() if backend == "gloo" else nullcontext():
            dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=_PATIENCE)
        # Send Python objects through a separate Gloo group on the CPU, so that the devices do not have to
        # wait.
        with awaited_before_forks():
            self._host = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def close(self) -> None:
        """End Gloo's threads now. One that frees a tensor while Python exits would abort the process."""
        dist.destroy_process_group()
        del self._host

    def announce(self, operation: str) -> None:
        self._ledger.enter(operation)

    def broadcast(self, value: T) -> T:
        self.announce("for the main process's value")
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._host)
        return box[0]

    def gather_objects(self, value: T) -> list[T]:
        self.announce("for every process's value")
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._host)
        return values

    def maximum(self, numbers: list[int]) -> list[int]:
        self.announce("for every process's decision to go on")
        largest = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self._host)
        return largest.tolist()

    def sum(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        total: torch.Tensor = _Sum.apply(tensor, self, what)
        return total

    def add_up(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        self.announce(f"for {what}, {total.dtype} {list(total.shape)}")
        dist.all_reduce(total, group=self._host if total.is_cpu else None)
        return total

    @torch.no_grad()
    def copy_from_main(self, tensors: Iterable[torch.Tensor]) -> None:
        for targets in _parcels(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in targets])
            self.announce(f"for {len(flat)} {flat.dtype} values from the main process")
            dist.broadcast(flat, src=0)
            for tensor, values in zip(targets, flat.split([t.numel() for t in targets]), strict=True):
                # Write through `.data`, so that an autograd graph that uses the tensor stays valid.
                tensor.data.copy_(values.view(tensor.shape))

    def write_once(self, name: str, write: Callable[[], None]) -> None:
        """Call `write` in the main process, and make the other processes wait until it has finished.

        The main process never waits for the others, because it may be the only caller.
        """
        self._writes[name] += 1
        key = f"written/{self._writes[name]}/{name}"
        if self.rank == 0:
            write()
            self._store.set(key, "")
        while self.rank:
            # Check the ledger before the store. In the other order, the main process could write the file and
            # move on between the two checks, which would look like an error.
            error = self._ledger.main_has_moved_on()
            if self._store.check([key]):
                return
            if error:
                raise error
            time.sleep(_POLL_SECONDS)


def _parcels(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Group tensors of one dtype to be sent together. The device may have no room for a copy of them all."""
    parcel: list[torch.Tensor] = []
    size = 0
    for tensor in sorted(tensors, key=lambda each: str(each.dtype)):
        if parcel and (tensor.dtype != parcel[0].dtype or size + tensor.nbytes > _PARCEL_BYTES):
            yield parcel
            parcel, size = [], 0
        parcel.append(tensor)
        size += tensor.nbytes
    if parcel:
        yield parcel


class _Sum(torch.autograd.Function):
    """Every process's loss depends on every addend, so the gradient is a sum over the processes too."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: DistributedGroup, what: str) -> torch.Tensor:
        context.group, context.what = group, what
        return group.add_up(tensor, what)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.group.sum(gradient, f"the gradient of {context.what}"), None, None


_current = Group()


def current_group() -> Group:
    return _current


def join_group(kind: str, rank: int, size: int, rendezvous_file: str, ledger: Ledger) -> None:
    global _current
    _current = DistributedGroup(kind, rank, size, rendezvous_file, ledger)
