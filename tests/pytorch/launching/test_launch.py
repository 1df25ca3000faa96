import signal
import threading

import pytest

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
