import hashlib
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from kit.pytorch import launch


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info >= (3, 12), reason="forks are safe there")
def test_a_fork_waits_for_a_busy_thread_of_gloo():
    def train(acc):
        started, finished = threading.Event(), threading.Event()

        def keep_busy(_):
            started.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 1_000_000)  # This releases the GIL.
            finished.set()

        # The other process joins the sum late, so that Gloo's thread runs the callback.
        if not acc.is_main:
            acc.broadcast(None)
            return dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(keep_busy)
        acc.broadcast(None)
        started.wait()
        if not (child := os.fork()):
            os._exit(0 if finished.is_set() else 1)
        finished.wait()
        return os.waitpid(child, 0)[1]

    assert launch(train, processes=2, device="cpu") == 0
