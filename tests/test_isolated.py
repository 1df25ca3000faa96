"""A case in a child process runs alone, and fails alone however it ends."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import isolated


def execute(statement):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    exec(statement, {"os": os, "signal": signal, "time": time})


@pytest.fixture
def worker():
    yield isolated.Worker(ADDED="yes", HOME=None)
    isolated.stop_workers()


def test_cases_share_a_process_with_its_own_environment_also_after_an_exception(worker):
    first = worker.run(os.getpid)
    with pytest.raises(AssertionError, match=r"(?s)in execute.*ZeroDivisionError"):
        worker.run(execute, "1 / 0")
    assert worker.run(os.getpid) == first != os.getpid()
    assert [worker.run(os.getenv, name) for name in ("ADDED", "HOME")] == ["yes", None]


def test_output_is_shown_with_the_case_that_printed_it(worker, capsys):
    for word in ("first", "second"):
        worker.run(print, word)
        assert capsys.readouterr().err == f"{word}\n"


@pytest.mark.parametrize(
    ("statement", "report"),
    [
        ("signal.raise_signal(signal.SIGSEGV)", "in execute.*killed by SIGSEGV"),
        ("print('last words'); signal.raise_signal(signal.SIGKILL)", "last words.*killed by SIGKILL"),
        ("os._exit(0)", "ended with status 0"),
    ],
)
def test_a_crash_fails_one_case_and_the_next_gets_a_fresh_process(worker, statement, report):
    first = worker.run(os.getpid)
    with pytest.raises(AssertionError, match=f"(?s){report}"):
        worker.run(execute, statement)
    assert worker.run(os.getpid) != first


def test_a_process_that_cannot_start_says_why():
    with pytest.raises(AssertionError, match="PYTHONHASHSEED must be"):
        isolated.Worker(PYTHONHASHSEED="no number").run(os.getpid)


def test_a_crash_at_exit_is_reported(worker):
    worker.run(execute, "import atexit; atexit.register(os._exit, 3)")
    with pytest.raises(AssertionError, match="ended with status 3"):
        worker.stop()


def test_a_case_that_hangs_is_ended_and_shows_its_stack(worker, monkeypatch):
    first = worker.run(os.getpid)
    worker.run(execute, "pass")  # This imports the module, for which the short limit leaves no time.
    with monkeypatch.context() as patch:
        patch.setattr(isolated, "TIMEOUT_SECONDS", 1)
        with pytest.raises(AssertionError, match=r"(?s)in execute.*still running after 1 seconds"):
            worker.run(execute, "time.sleep(600)")
    assert worker.run(os.getpid) != first


def test_a_program_that_hangs_is_ended_and_shows_its_stack(monkeypatch):
    communicate = subprocess.Popen.communicate

    def time_out_once_it_hangs(child, timeout):
        if timeout == isolated.TIMEOUT_SECONDS:
            child.stdout.readline()
            timeout = 0
        return communicate(child, timeout=timeout)

    monkeypatch.setattr(subprocess.Popen, "communicate", time_out_once_it_hangs)
    no_core = "import resource, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    done = isolated.run_python("-c", no_core + "print(flush=True); time.sleep(600)")
    assert re.search(r"(?s)line 2 in <module>.*still running after 900 seconds.*SIGABRT", done.stderr)


def process_ids(acc):
    return acc._strategy.group.gather_objects(os.getpid())


def execute_in_the_last(acc, statement):
    if not acc.is_main:
        execute(statement)
    acc.mean(1.0)


def test_launched_processes_are_replaced_unless_they_are_still_in_step(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(isolated, "GRACE_SECONDS", 60)
    worker = isolated.Worker(processes=2)
    first = worker.run(process_ids)
    with pytest.raises(AssertionError, match="TypeError"):
        worker.run(len)
    assert worker.run(process_ids) == first
    monkeypatch.setattr(isolated, "GRACE_SECONDS", 0.1)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        worker.run(execute_in_the_last, "1 / 0")
    second = worker.run(process_ids)
    assert len({*first, *second}) == 4
    assert all(map(has_ended, first))
    monkeypatch.setattr(isolated, "GRACE_SECONDS", 60)
    with pytest.raises(AssertionError, match=r"(?s)in execute\n.*exit code -11"):
        worker.run(execute_in_the_last, "signal.raise_signal(signal.SIGSEGV)")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_the_case_that_is_looked_up_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = isolated.run_isolated(sys.modules[__name__])
    assert results["case_first"] is None
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


def case_first():
    Path("first").touch()


def case_second():
    Path("second").touch()


def test_no_test_inherits_variables_from_an_import_or_an_earlier_test(tmp_path):
    (tmp_path / "test_leaks.py").write_text(
        "import os, subprocess\n"
        "os.environ['LEAK_1'] = '1'\n"
        "def test_first(): os.environ['LEAK_2'] = '1'\n"
        "def test_second(): assert b'LEAK_' not in subprocess.check_output(['env'])\n"
    )
    done = isolated.run_python("-m", "pytest", "-p", "tests.environment", "--rootdir", tmp_path, tmp_path)
    assert "2 passed" in done.stdout, done.stdout
