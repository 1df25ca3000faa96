"""Run tests in child processes, for libraries whose state is process-wide and for cases that may crash."""

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 900
# After a case has failed in one process, the others get this long. They may be waiting in a collective.
GRACE_SECONDS = 3
_running = []


def case_names(module):
    return [name for name in vars(module) if name.startswith("case_")]


def cases(*modules):
    """Return the modules' `case_*` functions, for `pytest.mark.parametrize`."""
    return [getattr(module, name) for module in modules for name in case_names(module)]


def _start_python(arguments, environment, **streams):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": paths, **environment}
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", *map(str, arguments)],
        env={name: value for name, value in variables.items() if value is not None},
        text=True,
        **streams,
    )


def run_python(*arguments, **environment):
    """Run Python with the checkout on its path. A variable that is given as None is removed.

    If the process crashes or hangs, its `stderr` ends with the stack of each thread and the signal's name.
    """
    with _start_python(arguments, environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            stdout, stderr = child.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGABRT)  # This makes faulthandler print where the process is stuck.
            stdout, stderr = child.communicate(timeout=60)
            stderr += f"\nThe process was still running after {TIMEOUT_SECONDS} seconds."
        finally:
            child.kill()
    if child.returncode < 0:
        stderr += f"\nThe process was killed by {signal.Signals(-child.returncode).name}."
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


class Worker:
    """A child process that the tests of one file share. It runs one case at a time.

    It starts when a test first needs it, and again after a crash. `tests/conftest.py` stops it after the
    file's last test. `environment` is as for `run_python`. With several `processes`, a case runs in each
    process of one `launch` on the CPU, and gets the Accelerator as its first argument.
    """

    def __init__(self, processes=1, **environment):
        self._processes, self._environment = processes, environment

    def run(self, case, *arguments):
        """Call a module-level function there, and return its result in the main process.

        What it prints goes to `sys.stderr`. If it raises, crashes or hangs, this raises AssertionError.
        """
        try:
            if self not in _running:
                self._start()
            replies = self._ask(case, arguments)
        except BaseException:
            self._discard()
            raise
        print(self._output.read(), end="", file=sys.stderr)
        failures = [failure for _, failure in replies.values()]
        if len(replies) < self._processes or len(set(failures)) > 1:
            self._discard()  # Processes that stopped at different places are no longer in step.
        if any(failures):
            raise AssertionError("\n".join(dict.fromkeys(filter(None, failures))))
        return replies[0][0]

    def stop(self):
        """Let the process exit normally, and raise AssertionError if it does not."""
        try:
            for connection in self._connections:
                connection.close()
            if self._child.wait(TIMEOUT_SECONDS):
                raise self._ending()
        finally:
            self._discard()

    def _start(self):
        self._cleanup, self._connections, self._pids = contextlib.ExitStack(), [], []
        _running.append(self)
        keep = self._cleanup.enter_context
        folder = Path(keep(tempfile.TemporaryDirectory()))
        listener = keep(socket.create_server(str(folder / "socket"), family=socket.AF_UNIX))
        with (folder / "output").open("a") as output:
            program = f"from tests.isolated import _main; _main({str(folder)!r}, {self._processes})"
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._child = keep(_start_python(["-u", "-c", program], self._environment, **streams))
        self._cleanup.callback(self._child.kill)
        self._output = keep((folder / "output").open(errors="replace"))
        for _ in range(self._processes):
            self._await([listener])
            self._connections.append(keep(Connection(listener.accept()[0].detach())))
            self._pids.append(self._connections[-1].recv())

    def _ask(self, case, arguments):
        """Return the result and the traceback of each process that has answered, by its rank."""
        replies, waiting = {}, list(self._connections)
        try:
            for connection in waiting:
                connection.send((case, arguments))
            while waiting:
                has_failed = any(failure for _, failure in replies.values())
                ready = wait(waiting, GRACE_SECONDS) if has_failed else self._await(waiting)
                if not ready:
                    break
                rank, *reply = ready[0].recv()
                replies[rank] = reply
                waiting.remove(ready[0])
        except (EOFError, ConnectionError):
            self._await([])
        return replies

    def _await(self, sources):
        """Return the sources that can be read. Raise if the process ends first, or takes too long."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        # The end of a connection is not enough to go by, because a fork of the process may keep it open.
        while not (ready := wait(sources, 0.1)):
            if self._child.poll() is not None:
                raise self._ending() from None
            if time.monotonic() > deadline:
                for pid in self._pids or [self._child.pid]:
                    os.kill(pid, signal.SIGABRT)  # This makes faulthandler print where it is stuck.
                self._child.wait(60)
                raise self._failure(f"was still running after {TIMEOUT_SECONDS} seconds")
        return ready

    def _ending(self):
        status = self._child.returncode
        if status < 0:
            return self._failure(f"was killed by {signal.Signals(-status).name}")
        return self._failure(f"ended with status {status}")

    def _failure(self, how):
        return AssertionError(f"{self._output.read()}\nThe process {how}.")

    def _discard(self):
        if self in _running:
            _running.remove(self)
            self._cleanup.close()


def stop_workers():
    with contextlib.ExitStack() as stack:
        for worker in _running:
            stack.callback(worker.stop)


def _main(folder, processes):
    if processes == 1:
        _serve(folder, 0)
    else:
        from kit.pytorch import launch

        if sys.platform == "linux":
            # The processes outnumber the cores, and their collectives use less CPU time under this policy.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        device = "auto" if "SECOND_DEVICE" in os.environ else "cpu"
        launch(functools.partial(_serve_launched, folder), processes, device=device, precision="fp32")
    gc.freeze()


def _serve_launched(folder, acc):
    # `launch` relays output with a delay, after which it would be shown with the next case.
    with Path(folder, "output").open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    faulthandler.enable()
    _serve(folder, int(os.environ["RANK"]), acc)


def _serve(folder, rank, *first_arguments):
    with Client(f"{folder}/socket") as connection, contextlib.suppress(EOFError):
        connection.send(os.getpid())
        while True:
            case, arguments = connection.recv()
            try:
                connection.send((rank, case(*first_arguments, *arguments), None))
            except BaseException:
                connection.send((rank, None, traceback.format_exc()))
    gc.freeze()  # Otherwise the garbage collector would spend a second on the frameworks' objects at exit.


class _Failures:
    def __init__(self, modules, worker):
        self._cases, self._worker = {case.__name__: case for case in cases(*modules)}, worker

    def __getitem__(self, name):
        self._worker.run(self._cases[name])


def run_isolated(*modules, **environment):
    """Return an object that runs the case `name` in a Worker when it is indexed with `name`."""
    return _Failures(modules, Worker(**environment))
