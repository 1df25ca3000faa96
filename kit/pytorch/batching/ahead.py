"""Load a slow Dataset ahead in forked processes, for as long as that is known to give the same batches.

A thread cannot do this, because it would share the global random generators with the training step. A
process has its own, but it also has its own copy of the Dataset. So the Dataset is watched, in the workers
and here, and whenever it changes or a worker fails, this process loads the remaining batches itself.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np
import psutil
import torch
from numpy.random import mtrand

from kit.pytorch.batching.contents import Contents
from kit.pytorch.batching.packing import checksum, pack
from kit.pytorch.launching.group import current_group
from kit.pytorch.nested import tensors_in
from kit.pytorch.randomness import seed_host

_MOST_WORKERS = 8
# Generous estimates of what handing over a batch and starting the workers cost.
_SECONDS_PER_BATCH, _BYTES_SENT_PER_SECOND = 1e-3, 5e8
_SECONDS_TO_START, _BYTES_FORKED_PER_SECOND = 0.1, 5e10


def load_ahead(
    read: Callable[[Any], Any], request: Callable[[int], tuple[int, Any]], count: int, watched: Any
) -> Iterator[Any]:
    """Yield `count` batches. `request` gives each one's seed and indices, and `read` uses only `watched`."""
    spare = np.random.MT19937(0)

    def load(number: int) -> Any:
        seed, indices = request(number)
        # `undisturbed` would copy NumPy's state, which takes as long as loading a batch of a fast Dataset.
        python, numpy, own = random.getstate(), mtrand.get_bit_generator(), torch.get_rng_state()
        try:
            mtrand.set_bit_generator(spare)
            seed_host(seed)
            return read(indices)
        finally:
            random.setstate(python)
            mtrand.set_bit_generator(numpy)
            torch.set_rng_state(own)

    done = 0
    if count > 2 and sys.platform == "linux":  # Elsewhere, forking is impossible or unsafe.
        for batch in _while_worthwhile(load, count, watched):
            # This drops NumPy's spare normal number, as `load` does.
            mtrand.set_bit_generator(mtrand.get_bit_generator())
            yield batch
            done += 1
    yield from map(load, range(done, count))


def _worker_count() -> int:
    return min(max(len(os.sched_getaffinity(0)) // current_group().size, 2), _MOST_WORKERS)


def _timed(load: Callable[[int], Any], number: int, count: int) -> tuple[Any, float]:
    """Return a batch and the seconds that it took, or 0 if workers would not save time at that speed."""
    began = time.perf_counter()
    batch = load(number)
    seconds, tensors = time.perf_counter() - began, list(tensors_in(batch))
    if not all(tensor.is_cpu and not tensor.requires_grad and not tensor.is_sparse for tensor in tensors):
        return batch, 0
    saved = seconds - _SECONDS_PER_BATCH - sum(tensor.nbytes for tensor in tensors) / _BYTES_SENT_PER_SECOND
    if saved * (count - 2) < _SECONDS_TO_START:
        return batch, 0
    forking = _worker_count() * psutil.Process().memory_info().rss / _BYTES_FORKED_PER_SECOND
    return batch, seconds if saved * (count - 2) > _SECONDS_TO_START + forking else 0


def _while_worthwhile(load: Callable[[int], Any], count: int, watched: Any) -> Iterator[Any]:
    batch, seconds = _timed(load, 0, count)
    yield batch
    # The Dataset is compared at every step, which must take much less time than loading does.
    if not seconds or Contents(watched, seconds).checksum is None:
        return
    before = Contents(watched).checksum
    batch, seconds = _timed(load, 1, count)
    if not seconds or Contents(watched, seconds / 3).checksum != before:
        yield batch
        return
    expected = checksum(batch)
    with closing(_Workers(load, range(1, count), watched, patience=10 + 20 * seconds)) as workers:
        yield batch
        # A worker computes on one thread, which can round differently, so it has loaded this batch too.
        with closing(workers.batches()) as coming:
            if checksum(next(coming, None)) != expected:
                return
            for batch in coming:
                if Contents(watched).checksum != before:
                    return
                yield batch


@contextmanager
def _forking_quietly() -> Iterator[None]:
    """Python, JAX and tokenizers warn that a forked process may hang. Here, such a process is given up."""
    earlier = os.environ.get(name := "TOKENIZERS_PARALLELISM")
    os.environ[name] = "false"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*fork\(\)")
            yield
    finally:
        del os.environ[name]
        if earlier is not None:
            os.environ[name] = earlier


class _Workers:
    """Processes that take turns to load a batch. Each waits until its last one has been read."""

    def __init__(self, load: Callable[[int], Any], numbers: range, watched: Any, patience: float) -> None:
        self._count, self._processes = len(numbers), []
        self._sockets: list[socket.socket] = []
        self._thread, workers = ThreadPoolExecutor(1, "kit-input"), _worker_count()
        # Forking fails without enough memory, and `multiprocessing` refuses it in a daemon process.
        with suppress(OSError, AssertionError), _forking_quietly():
            for worker in range(workers):
                ours, theirs = socket.socketpair()
                ours.settimeout(patience)
                self._sockets.append(ours)
                arguments = load, numbers[worker::workers], watched, theirs, self._sockets
                process = multiprocessing.get_context("fork").Process(
                    target=_work, args=arguments, daemon=True
                )
                with theirs:
                    process.start()
                self._processes.append(process)

    def batches(self) -> Generator[Any, None, None]:
        """Yield the batches in order, and end early at the first one that does not arrive."""
        if len(self._processes) < _worker_count():
            return
        coming = self._thread.submit(_receive, self._sockets[0])
        for number in range(1, self._count + 1):
            try:
                data, buffers = coming.result()
                batch = pickle.loads(data, buffers=buffers)
            except (OSError, EOFError):
                return
            if number < self._count:
                coming = self._thread.submit(_receive, self._sockets[number % len(self._sockets)])
            yield batch

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for each in self._sockets:
            each.shutdown(socket.SHUT_RDWR)
        self._thread.shutdown()
        for each in self._sockets:
            each.close()
        for process in self._processes:
            process.join(1)  # One that waits for a network drive may take long to end.


def _work(
    load: Callable[[int], Any], numbers: range, watched: Any, line: socket.socket, others: list[socket.socket]
) -> None:
    gc.freeze()  # Collecting the parent's garbage would run its finalizers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in others:  # With these closed, sending fails once the parent has ended.
        other.close()
    torch.set_num_threads(1)  # The parent's threads do not exist here, and torch would wait for them.
    # The parent loads a batch that does not arrive, so any error appears there with its usual traceback.
    with suppress(BaseException):
        before = Contents(watched)
        for array in before.large_arrays:
            array.flags.writeable = False
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        for number in numbers:
            buffers: list[pickle.PickleBuffer] = []
            parts: list[Any] = [pack(load(number), buffers.append), *(buffer.raw() for buffer in buffers)]
            if Contents(watched).checksum != before.checksum:
                return
            sizes = np.array([len(parts), *map(len, parts)], np.int64)
            for part in (sizes.data, *parts):
                line.sendall(part)


def _read(line: socket.socket, size: int) -> np.ndarray:
    # torch aligns its memory, and some of its operations round differently on memory that is not aligned.
    data = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
    rest = data.data
    while len(rest):
        if not (received := line.recv_into(rest)):
            raise EOFError
        rest = rest[received:]
    return data


def _receive(line: socket.socket) -> tuple[Any, list[np.ndarray]]:
    sizes = _read(line, 8 * _read(line, 8).view(np.int64).item()).view(np.int64)
    data, *buffers = (_read(line, size) for size in sizes.tolist())
    return data, buffers
