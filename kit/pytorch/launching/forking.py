"""Keep a fork, such as a DataLoader's, from hanging on Python 3.11.

After a collective has returned, one of Gloo's threads registers with the interpreter to free the tensors. It
holds a lock while it does so, and a child that is forked at that moment waits for the lock forever. Python
3.12 renews the lock in the child.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.001


@contextmanager
def awaited_before_forks() -> Iterator[None]:
    """Make every later fork wait until the threads that start in this block are asleep."""
    if sys.version_info >= (3, 12) or sys.platform != "linux":
        yield
        return
    earlier = psutil.Process().threads()
    yield
    started = {each.id for each in psutil.Process().threads()} - {each.id for each in earlier}
    threads = [psutil.Process(number) for number in started]

    def wait() -> None:
        with suppress(psutil.NoSuchProcess):  # The threads end with their group.
            while any(thread.status() != psutil.STATUS_SLEEPING for thread in threads):
                time.sleep(_POLL_SECONDS)

    os.register_at_fork(before=wait)
