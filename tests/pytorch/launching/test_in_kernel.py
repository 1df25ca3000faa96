"""`launch` from a cell of a real kernel that has already trained."""

import os
import re
import signal
import time

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

FIRST_CELL = """
import os, signal, time, torch
from kit.pytorch import launch

class Net(torch.nn.Linear):
    pass

torch.set_num_threads(2)
Net(256, 256)(torch.ones(256, 256)).sum().backward()

def forever(acc):
    print(f"pid {os.getpid()} .")  # One write, so that the other worker's output cannot split it.
    time.sleep(600)
"""


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(env={**os.environ, "KIT_DEVICE": "cpu"})
        self.run(FIRST_CELL)

    def run(self, code, on_output=lambda text: None):
        texts = []

        def collect(message):
            texts.append(message["content"].get("text", ""))
            on_output("".join(texts))

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=300, stop_on_error=False)
        return "".join(texts), reply["content"]


@pytest.fixture(scope="module")
def kernels():
    started = []
    yield started
    for each in started:
        each.client.stop_channels()
        each.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(kernels):
    """The tests share a kernel for as long as it lives."""
    if not kernels or not kernels[-1].manager.is_alive():
        kernels.append(Kernel())
    return kernels[-1]


def worker_ids(text):
    return [int(pid) for pid in re.findall(r"pid (\d+) \.", text)]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_exception_comes_back_with_the_workers_own_line(kernel):
    cell = """def train(acc):
    if not acc.is_main:
        {}['missing' + ' key']
    acc.mean(1.0)
launch(train, 2)"""
    _, reply = kernel.run(cell)
    assert reply["ename"] == "KeyError"
    assert re.search(r"process 1 of 2.*line 3, in train\s+\{\}\['missing'", "".join(reply["traceback"]), re.S)


def test_a_killed_worker_is_reported_with_its_code(kernel):
    cell = "launch(lambda acc: time.sleep(600) if acc.is_main else os.kill(os.getpid(), signal.SIGKILL), 2)"
    _, reply = kernel.run(cell)
    assert re.search("Process 1 of 2 ended with exit code -9.*memory", reply["evalue"])


def test_prints_arrive_while_it_runs_and_an_interrupt_leaves_no_worker(kernel):
    interrupted = []

    def interrupt_once(text):
        if len(worker_ids(text)) == 2 and not interrupted:
            interrupted.extend(worker_ids(text))
            kernel.manager.interrupt_kernel()

    text, reply = kernel.run("launch(forever, 2)", interrupt_once)
    assert reply["ename"] == "KeyboardInterrupt"
    assert "[process 1] pid" in text
    assert [is_running(pid) for pid in interrupted] == [False, False]


def test_the_cell_runs_again_and_returns_a_class_defined_in_a_cell(kernel):
    text, _ = kernel.run("model = launch(lambda acc: acc.prepare(Net(2, 2)), 2)\nprint(type(model) is Net)")
    assert text == "True\n"


def test_a_dead_kernel_leaves_no_worker(kernel):
    kernel.client.execute("launch(forever, 2)")
    text = ""
    while len(worker_ids(text)) < 2:
        text += kernel.client.get_iopub_msg(timeout=300)["content"].get("text", "")
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_running, worker_ids(text))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, worker_ids(text)))
