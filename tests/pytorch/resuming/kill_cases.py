"""Real kills of real processes, which are forks of this one."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch

from kit.errors import KitError
from tests.pytorch.resuming.loop import SOURCES, assert_same, cut, kill, train
from tests.trainer.programs import files


def start(work):
    pid = os.fork()
    if not pid:
        try:
            os.setpgid(0, 0)
            work()
        except KeyboardInterrupt:
            os._exit(130)
        finally:
            os._exit(1)
    return pid


def ending(work):
    pid = start(work)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    end_its_workers(pid)
    return status


def end_its_workers(pid):
    """A DataLoader's worker that starts just as its parent is killed never notices."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def case_a_kill_at_any_step_resumes_bit_for_bit():
    for source in SOURCES:
        with tempfile.TemporaryDirectory() as name:
            expected = train(Path(name, "whole"), source)
            for at in range(15) if source == "arrays" else (5, 8):
                folder = Path(name, str(at))
                assert ending(lambda: train(folder, source, kill(at), every=(1, "iteration"))) == -9  # noqa: B023
                assert_same(train(folder, source, seed=9 * (at > 0)), expected)


def case_a_kill_while_writing_leaves_the_checkpoint_before():
    def dies_writing():
        def save(state, file):
            if state.get("iteration") == 8:
                file.write(b"PK")
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            whole(state, file)

        whole, torch.save = torch.save, save
        train(folder)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "cut")
        assert ending(dies_writing) == -9
        resumed = train(folder, seed=9)
        assert resumed.resumed_from.name == "checkpoint-6.pt"
        assert_same(resumed, train(Path(name, "whole")))
        assert files(folder) == ["best.json", "best.pt", "checkpoint-14.pt", "checkpoint-15.pt"]


def case_an_interrupt_or_sigterm_ends_the_step_and_saves():
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, -15)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, "cut")
            assert ending(lambda: train(folder, "workers", cut(6, number), every=(1, "hour"))) == status  # noqa: B023
            resumed = train(folder, "workers", seed=9)
            assert resumed.resumed_from.name == "checkpoint-7.pt"
            assert_same(resumed, train(Path(name, "whole"), "workers"))


def case_a_live_run_keeps_its_folder_and_a_dead_one_does_not():
    def waits(run):
        if run.iteration == 3:
            os.write(writer, b"!")
            time.sleep(600)

    with tempfile.TemporaryDirectory() as folder:
        reader, writer = os.pipe()
        # Its workers outlive it.
        pid = start(lambda: train(folder, "persistent", waits))
        try:
            os.read(reader, 1)
            with pytest.raises(KitError, match="Another run is writing"):
                train(folder, "persistent")
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        try:
            assert train(folder, "persistent").iteration == 15
        finally:
            end_its_workers(pid)
