"""The plain loop under kills, on XLA cores, under `launch` and in a kernel."""

import os
import signal
import sys
import textwrap

import pytest
import torch
from jupyter_client.manager import start_new_kernel

from kit.checkpoints import record
from kit.pytorch import launch
from tests import isolated
from tests.lifecycle import drivers
from tests.pytorch.resuming import kill_cases, loop
from tests.pytorch.xla.support import needs_xla

FORKING = isolated.Worker(OMP_NUM_THREADS="1", KIT_DEVICE="cpu")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("KIT_DEVICE", "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a fork that is safe")
@pytest.mark.parametrize("case", isolated.cases(kill_cases))
def test_kills(case):
    FORKING.run(case)


def assert_close(run, expected):
    torch.testing.assert_close(loop.outcome(run)[0], loop.outcome(expected)[0], atol=1e-4, rtol=0)


@needs_xla
def test_eight_xla_cores_resume_after_a_kill_and_trade_checkpoints_with_a_cpu(tmp_path):
    loop.cut_off(tmp_path / "from cpu", "arrays", 7, plain=True)
    start = f"from tests.pytorch.resuming.loop import *; import os; os.chdir({str(tmp_path)!r})\n"
    first = "cut_off('to cpu', 'arrays', 7, plain=True); train('cut', 'loader', kill(7))"
    second = """
assert_same(train('cut', 'loader', seed=9), train('whole', 'loader'))
assert train('from cpu', plain=True, seed=9).resumed_from
"""
    cores = {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "8"}
    for program, status in ((first, -signal.SIGKILL), (second, 0)):
        done = isolated.run_python("-c", start + program, **cores)
        assert done.returncode == status, done.stderr
    expected = loop.train(tmp_path / "cpu", plain=True)
    for name in ("to cpu", "from cpu"):
        assert_close(loop.train(tmp_path / name, plain=True, seed=9), expected)


def test_two_processes_resume_after_a_kill_and_trade_checkpoints_with_one(tmp_path):
    def first(acc):
        loop.cut_off(tmp_path / "to one", "arrays", 7, plain=True)
        for source in ("arrays", "dataset", "stream"):
            loop.cut_off(tmp_path / source, source, 7)
        loop.train(tmp_path / "workers", "workers", loop.kill(7) if acc.is_main else None)

    def second(acc):
        for source in ("arrays", "dataset", "stream", "workers"):
            resumed = loop.train(tmp_path / source, source, seed=9)
            assert resumed.resumed_from.name == "checkpoint-6.pt"
            loop.assert_same(resumed, loop.train(tmp_path / f"whole {source}", source))
        assert loop.train(tmp_path / "from one", plain=True, seed=9).resumed_from

    loop.cut_off(tmp_path / "from one", "arrays", 7, plain=True)
    with pytest.raises(RuntimeError, match="exit code -9"):
        launch(first, 2)
    launch(second, 2)
    expected = loop.train(tmp_path / "one", plain=True)
    for name in ("to one", "from one"):
        assert_close(loop.train(tmp_path / name, plain=True, seed=9), expected)


def test_a_killed_kernel_goes_on_when_its_cell_is_run_again(tmp_path):
    cell = f"""
import time
from tests.pytorch.resuming.loop import *
def slowly(run):
    if run.iteration == 7 and not run.resumed_from:
        print("training", flush=True)
        time.sleep(600)
run = train({str(tmp_path / "cut")!r}, "loader", slowly)
print("finished", flush=True)
"""
    printed = ""
    for awaited in ("training", "finished"):
        manager, client = start_new_kernel(env={**os.environ, "PYTHONPATH": str(isolated.ROOT)})
        try:
            client.execute(cell)
            while awaited not in printed:
                content = client.get_iopub_msg(timeout=300)["content"]
                assert "ename" not in content, content
                printed += content.get("text", "")
            os.kill(manager.provisioner.pid, signal.SIGKILL)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    assert "checkpoint-6.pt: in epoch 2, at iteration 6." in printed
    loop.assert_same(loop.train(tmp_path / "cut", "loader"), loop.train(tmp_path / "whole", "loader"))


@pytest.mark.parametrize("driver", ["loop", "Trainer"])
def test_a_named_run_is_the_same_experiment_in_one_process_and_in_two(tmp_path, monkeypatch, driver):
    monkeypatch.chdir(tmp_path)
    start, _, training = drivers.PROGRAMS[driver].partition("# between the cells")
    function = f"def train(acc):{textwrap.indent(training, '    ')}    return result\n"
    program = drivers.edited(
        start + function + "result = kit.pytorch.launch(train, PROCESSES, device=acc)",
        {
            "CHECKPOINTS": 'kit.Checkpoints.named("a")',
            "0.05, 0.25": "0.05, 0.0",
            '"fp32"': '"auto"',
            "make()": "make(acc)",
        },
    )
    for processes, epochs in ((1, 1), (2, 2), (1, 3)):
        edits = {"PROCESSES": str(processes), "= 0, 3": f"= 0, {epochs}"}
        drivers.run_cell(drivers.edited(program, edits), {"__name__": "__main__"})
    assert [folder.name for folder in tmp_path.glob("runs/a/*")] == ["run-1"]
    assert record.read(tmp_path / "runs/a/run-1").iteration == drivers.STEPS
