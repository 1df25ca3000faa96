import signal
import threading

import pytest
import torch

from kit.errors import KitError
from kit.pytorch import launch
from tests.isolated import Worker, cases, run_python
from tests.pytorch import sharding_cases
from tests.pytorch.launching import process_cases

THREE_PROCESSES = Worker(processes=3)


@pytest.mark.parametrize("case", cases(process_cases, sharding_cases))
def test_in_three_processes(case):
    THREE_PROCESSES.run(case)


def test_a_collective_in_the_main_process_alone_is_explained():
    with pytest.raises(KitError, match="had already returned"):
        launch(lambda acc: acc.is_main and acc.mean(1.0), processes=2, device="cpu")


def test_the_options_and_the_seed_reach_the_workers_and_skipping_different_batches_is_an_error():
    def train(acc):
        assert torch.initial_seed() == 41
        model = acc.prepare(torch.nn.BatchNorm1d(1))
        for number, x in enumerate(acc.batches(torch.arange(16.0)[:, None], 4)):
            scores = model(x)
            assert scores.mean().abs() < 1e-6
            if number != (1 if acc.is_main else 2):
                acc.backward(scores.square().mean())

    torch.manual_seed(41)
    with pytest.raises(KitError, match=r"(?s)gradients of batch 3.*batch 2.*isfinite\(acc.mean\(loss\)\)"):
        launch(train, processes=2, device="cpu", sync_batch_norm=False)


def test_sigterm_reaches_the_workers_before_it_ends_the_parent():
    program = """
import os, signal, time
from kit.pytorch import launch
def train(acc):
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    acc.mean(1.0)
    if acc.is_main:
        os.kill(os.getppid(), signal.SIGTERM)
    while not received:
        time.sleep(0.01)
    print("saved")
launch(train, 2, device="cpu")
"""
    done = run_python("-c", program)
    assert (done.returncode, done.stdout.count("saved")) == (-signal.SIGTERM, 2)


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(KitError, match="Create it inside the function"):
        launch(lambda acc: lock, processes=2, device="cpu")


@pytest.mark.parametrize("processes", [0, 1.5, 1000])
def test_an_impossible_number_of_processes_is_refused(processes):
    with pytest.raises(ValueError, match="processes"):
        launch(print, processes, device="cpu")
