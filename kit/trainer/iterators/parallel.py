"""Iterators that load examples in background threads or processes, in the order of a SerialIterator."""

from __future__ import annotations

import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

from kit.pytorch.batching.rows import Batch, Rows
from kit.pytorch.launching.group import Group
from kit.pytorch.nested import map_tensors
from kit.pytorch.randomness import mixed_seed, seed_host
from kit.trainer._checks import require_count
from kit.trainer.iterators.serial import Sampler, SerialIterator


class _PrefetchingIterator(SerialIterator):
    """Prefetches only within the current epoch. Shuffling the next one early would change random numbers."""

    _workers: int
    _ahead = 1
    _pool: Executor | None = None

    def __init__(self, *args: Any) -> None:
        # Pending loads, keyed by the number of processes and then by (epoch, position, batch size).
        self._loading: dict[int, dict[tuple[int, int, int], list[Future[Any]]]] = {}
        super().__init__(*args)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its own workers, and loads the pending batches again."""
        return {**vars(self), "_pool": None, "_loading": {}}

    def _submit(self, indices: list[int], first_place: int) -> Future[Any]:
        raise NotImplementedError

    def _collect(self, part: Future[Any]) -> Any:
        return part.result()

    def _load(self, indices: np.ndarray, epoch: int, position: int, group: Group) -> list[Future[Any]]:
        share = Rows.of(len(indices), group).share
        indices, place = indices[share], epoch * len(self._order) + position + (share.start or 0)
        each = math.ceil(len(indices) / self._workers)
        return [self._submit(indices[i : i + each].tolist(), place + i) for i in range(0, len(indices), each)]

    def _next_share(self, group: Group, convert: Callable[[Any], Any]) -> Batch:
        epoch, position, rows = self.epoch, self.current_position, self.batch_size
        indices = self._advance()
        loading = self._loading.setdefault(group.size, {})
        for stale in [key for key in loading if key < (epoch, position)]:
            del loading[stale]
        parts = loading.pop((epoch, position, rows), None) or self._load(indices, epoch, position, group)
        if self.repeat or not self.epoch:
            starts = range(self.current_position, len(self._order) - rows + 1, rows)
            for start in starts[: self._ahead]:
                if (key := (self.epoch, start, rows)) not in loading:
                    loading[key] = self._load(self._order[start : start + rows], self.epoch, start, group)
        examples = [example for part in parts for example in self._collect(part)]
        return Batch(convert(examples), Rows.of(len(indices), group))

    def reset(self) -> None:
        self._loading.clear()
        super().reset()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loading.clear()
        super().load_state_dict(state)

    def finalize(self) -> None:
        """Stop the workers. They start again if the iterator is used again."""
        pool, self._pool = self._pool, None
        self._loading.clear()
        if pool is not None:
            pool.shutdown(cancel_futures=True)


class MultithreadIterator(_PrefetchingIterator):
    """An iterator that loads examples ahead of time in background threads.

    It yields the same batches as `SerialIterator`. Use it when loading waits for a disk or releases the GIL.
    The threads share the random generators, so random augmentation is not reproducible.

    Args:
        dataset, batch_size, repeat, shuffle, order_sampler: The same as for `SerialIterator`.
        n_threads: The number of threads.

    Raises:
        TypeError: If `n_threads` is not an integer, or for the same reasons as `SerialIterator`.
        ValueError: If `n_threads` is below 1, or for the same reasons as `SerialIterator`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: Sampler | None = None,
    ) -> None:
        self.n_threads = self._workers = require_count("n_threads", n_threads)
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def _submit(self, indices: list[int], first_place: int) -> Future[Any]:
        self._pool = self._pool or ThreadPoolExecutor(self._workers)
        return self._pool.submit(lambda: [self.dataset[index] for index in indices])


_worker_dataset: Any = None


def _start_worker(dataset: Any) -> None:
    global _worker_dataset
    _worker_dataset = dataset
    torch.set_num_threads(1)
    # Ctrl-C reaches the whole process group, but the trainer still needs the batch for this iteration.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _load_in_worker(indices: list[int], first_place: int, seed: int) -> bytes:
    examples = []
    for place, index in enumerate(indices, first_place):
        seed_host(mixed_seed(seed, place))
        # Clone each tensor, because pickling a view would include the whole storage that it is a view of.
        examples.append(map_tensors(torch.clone, _worker_dataset[index]))
    # Return bytes. PyTorch would otherwise use one file descriptor for each tensor (`reduce_storage`):
    # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/multiprocessing/reductions.py
    return pickle.dumps(examples)


class MultiprocessIterator(_PrefetchingIterator):
    """An iterator that loads examples ahead of time in worker processes.

    It yields the same batches as `SerialIterator`. Use it when loading needs a lot of CPU time, as decoding
    and augmenting images does. The random generators are seeded separately for each example, so random
    augmentation is the same for any number of workers and after a resume.

    Args:
        dataset, batch_size, repeat, shuffle, order_sampler: The same as for `SerialIterator`.
        n_processes: The number of workers. None starts one for each CPU core.
        n_prefetch: The number of batches to load ahead.
        shared_mem: Ignored. It is accepted so that Chainer programs run unchanged.
        dataset_timeout: The number of seconds to wait for a batch before warning. None never warns.
        maxtasksperchild: The number of batches after which the workers are restarted. None never restarts
            them.

    Raises:
        TypeError: If a count is not an integer, or for the same reasons as `SerialIterator`.
        ValueError: If `n_processes` is below 1 or another count is negative, or for the same reasons as
            `SerialIterator`.
    """

    class TimeoutWarning(RuntimeWarning):
        """The warning that a batch has been loading for longer than `dataset_timeout`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: Sampler | None = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
    ) -> None:
        processes = (os.cpu_count() or 1) if n_processes is None else n_processes
        self.n_processes = self._workers = require_count("n_processes", processes)
        self.n_prefetch = self._ahead = require_count("n_prefetch", n_prefetch, least=0)
        self.shared_mem, self.dataset_timeout = shared_mem, dataset_timeout
        self.maxtasksperchild = maxtasksperchild and require_count("maxtasksperchild", maxtasksperchild)
        self._seed = torch.initial_seed()
        self._served = 0
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def _next_share(self, group: Group, convert: Callable[[Any], Any]) -> Batch:
        if self.maxtasksperchild and self._served >= self.maxtasksperchild:
            self.finalize()
        self._served += 1
        return super()._next_share(group, convert)

    def _submit(self, indices: list[int], first_place: int) -> Future[Any]:
        if self._pool is None:
            # Fork on Linux, as a DataLoader does. Only a forked worker can use a dataset class that was
            # defined in a notebook cell.
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
            self._pool = ProcessPoolExecutor(self._workers, context, _start_worker, (self.dataset,))
            self._served = 1
        return self._pool.submit(_load_in_worker, indices, first_place, self._seed)

    def _collect(self, part: Future[Any]) -> Any:
        if wait([part], self.dataset_timeout).not_done:
            warnings.warn(
                f"A batch has been loading for more than {self.dataset_timeout} seconds. If the dataset is "
                "just slow, increase dataset_timeout. If a worker is stuck, try MultithreadIterator.",
                self.TimeoutWarning,
                stacklevel=4,
            )
        return pickle.loads(part.result())

    def _follow_main_process(self, group: Group) -> None:
        super()._follow_main_process(group)
        self._seed = group.broadcast(self._seed)

    def reset(self) -> None:
        # Each pass over a validation set gets new random augmentation, as it would without workers.
        self._seed = mixed_seed(self._seed, 1)
        super().reset()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._seed = state.get("seed", self._seed)
