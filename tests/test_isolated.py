"""A child process that dies without a Python error still says where and how it ended."""

import pytest

from tests import isolated

CASES = """\
import os, resource, signal, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def case_first(): pass
def case_second(): {}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(statement):
        (tmp_path / "cases.py").write_text(CASES.format(statement))
        return isolated.run_isolated(type(pytest)("cases"))

    monkeypatch.chdir(tmp_path)
    return run


def test_a_failing_case_gives_its_traceback_and_the_others_pass(run):
    results = run("1 / 0")
    assert results["case_first"] is None
    assert "ZeroDivisionError" in results["case_second"]


@pytest.mark.parametrize(
    ("statement", "report"),
    [
        ("signal.raise_signal(signal.SIGSEGV)", r'cases.py", line 4 in case_second.*killed by SIGSEGV'),
        ("signal.raise_signal(signal.SIGKILL)", r"Starting case_second\s+The process was killed by SIGKILL"),
        ("os._exit(0)", r"status 0.*Starting case_second"),
    ],
)
def test_a_silent_death_is_reported(run, statement, report):
    with pytest.raises(AssertionError, match=f"(?s){report}"):
        run(statement)


def test_a_process_that_hangs_is_ended_and_shows_its_stack(run, monkeypatch):
    communicate = isolated.subprocess.Popen.communicate

    def time_out_once_it_hangs(child, timeout):
        if timeout == isolated.TIMEOUT_SECONDS:
            child.stdout.readline()
            timeout = 0
        return communicate(child, timeout=timeout)

    monkeypatch.setattr(isolated.subprocess.Popen, "communicate", time_out_once_it_hangs)
    with pytest.raises(AssertionError, match=r"(?s)line 4 in case_second.*still running after 900 seconds"):
        run("print(flush=True); time.sleep(600)")


def test_no_test_inherits_variables_from_an_import_or_an_earlier_test(tmp_path):
    (tmp_path / "test_leaks.py").write_text(
        "import os, subprocess\n"
        "os.environ['LEAK_1'] = '1'\n"
        "def test_first(): os.environ['LEAK_2'] = '1'\n"
        "def test_second(): assert b'LEAK_' not in subprocess.check_output(['env'])\n"
    )
    done = isolated.run_python("-m", "pytest", "-p", "tests.environment", "--rootdir", tmp_path, tmp_path)
    assert "2 passed" in done.stdout, done.stdout
