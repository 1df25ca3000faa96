"""Keras keeps its back end and devices for the life of a process, so its cases run in worker processes.

A case is a function under `cases/` that is marked with `on`. Importing its module sets Keras up, so the tests
find the cases by reading the source.
"""

import ast
import gc
import importlib
import inspect
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest

from tests.isolated import ROOT, TIMEOUT_SECONDS, print_results

CASES = Path(__file__).parent / "cases"
CHOICES = ("KIT_DEVICE", "KERAS_BACKEND", "CPU_NUM_DEVICES", "JAX_NUM_CPU_DEVICES", "COLAB_TPU_ADDR")
# The environment of each kind of worker.
KINDS = {
    # TensorFlow cannot be imported in this one, as on Colab's TPU.
    "jax": {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "8"},
    # This one has TensorFlow and PyTorch for their data pipelines, and JAX's own variable sets its devices.
    "jax_with_others": {"JAX_NUM_CPU_DEVICES": "8", "PJRT_NPROC": "16"},
    "tensorflow": {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "2"},
}


def on(*kinds):
    """Mark a function as a case for these kinds of worker.

    Its parameters may be `several` and `one`, the runtimes for all devices and for one, an empty `folder`,
    and `patch`, a MonkeyPatch. The runtimes are set up anew, in the order of the parameters.
    """
    return lambda case: case


def find_cases():
    """Yield each case's kind of worker and its name, such as "resume.run.case_nan"."""
    for path in sorted(CASES.rglob("*.py")):
        module = ".".join(path.relative_to(CASES).with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("case_"):
                (mark,) = node.decorator_list
                yield from ((kind.value, f"{module}.{node.name}") for kind in mark.args)


class Crash(AssertionError):
    def __init__(self, status, output):
        super().__init__(f"The worker ended with status {status}:\n{output}")
        self.status = status


class Worker:
    """Runs cases one at a time in a child process. If the child has ended, the next call starts another."""

    def __init__(self, kind, folder):
        self._kind, self._folder, self._child = kind, folder, None

    def _start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name not in CHOICES}
        arguments = map(str, (self._kind, theirs.fileno(), self._folder))
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", "tests.keras.worker", *arguments],
                env={**inherited, **KINDS[self._kind]},
                cwd=ROOT,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )

    def call(self, name, **arguments):
        """Return the result of a function under `cases/`, or fail or skip as it did."""
        if self._child is None:
            self._start()
        self._output.truncate(0)
        try:
            self._pipe.send((name, arguments))
            if not self._pipe.poll(TIMEOUT_SECONDS):
                self._child.send_signal(signal.SIGABRT)  # This makes faulthandler print where it is stuck.
            outcome, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Crash(*self.close()) from None
        except BaseException:  # After an interrupt, the reply would be taken for that of the next call.
            self.kill()
            raise
        print(self._read_output())
        if outcome == "skipped":
            pytest.skip(result)
        assert outcome == "passed", result
        return result

    def _read_output(self):
        self._output.seek(0)
        return self._output.read()

    def close(self):
        """Let the child exit as a script does, and return its status and its last output."""
        child, self._child = self._child, None
        with self._output:
            self._pipe.close()
            try:
                return child.wait(TIMEOUT_SECONDS), self._read_output()
            finally:
                child.kill()

    def kill(self):
        if self._child:
            self._child.kill()
            self.close()


def _run(name, arguments):
    from tests.keras.cases import devices

    module, _, function = name.rpartition(".")
    case = getattr(importlib.import_module(f"tests.keras.cases.{module}"), function)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ),
        pytest.MonkeyPatch.context() as patch,
    ):
        given = {"folder": Path(folder), "patch": patch, **arguments}
        devices.set_up("several")
        names = inspect.signature(case).parameters
        return case(*(given[each] if each in given else devices.set_up(each) for each in names))


def _serve(kind, descriptor, folder):
    pipe = multiprocessing.connection.Connection(int(descriptor))
    if kind == "jax":
        sys.modules["tensorflow"] = None
    compile_once(folder)
    # Importing and tracing create millions of objects, which the collector would search again and again.
    gc.set_threshold(200_000, 20, 20)
    import kit

    kit.keras.setup("tensorflow" if kind == "tensorflow" else "auto")
    gc.freeze()
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            reply = "passed", _run(*request)
        except pytest.skip.Exception as skip:
            reply = "skipped", skip.msg
        except BaseException:
            reply = "failed", traceback.format_exc()
        pipe.send(reply)


def compile_once(folder):
    """Let equal models share their compiled steps. Call this before JAX is imported."""
    os.environ.update(JAX_COMPILATION_CACHE_DIR=str(folder), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")


def run_cases(*modules, then=lambda: None):
    """Run the cases that are named on the command line, or all of them if none is."""
    print_results(modules, only=sys.argv[1:])
    then()
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
