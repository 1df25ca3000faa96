"""Runs that really die. Each is a fork, so that torch is imported only once."""

import itertools
import multiprocessing.connection
import os
import random
import select
import signal
import sys
import tempfile
import traceback
from functools import cache, partial
from pathlib import Path

import torch

from kit.pytorch import launch
from kit.trainer.training import triggers
from kit.trainer.training.extensions import snapshot_writers
from tests.trainer.programs import assert_same, files, outcome, rich, run, signal_at, simple


def exit_code(work, *args):
    pid = os.fork()
    if pid == 0:
        try:
            work(*args)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@cache
def uncut(source):
    with tempfile.TemporaryDirectory() as out:
        return outcome(run(rich(out, source, every=1000)))


def finish(out, source="serial", **snapshot):
    result = outcome(run(rich(out, source, seed=seed_for(out), snapshot=snapshot)))
    assert not [name for name in files(out) if name.startswith(".")]
    return result


def seed_for(out):
    """Once there is a snapshot, the seed must no longer matter."""
    return 99 if any(Path(out).glob("snapshot_iter_*")) else 0


def die_at_call(out, source, writer, number):
    trainer = rich(out, source, seed=seed_for(out), snapshot={"n_retains": 1, "writer": writer()})
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls) == number and die())
    trainer.run()


def case_sigkill_at_random_moments():
    moments, kills = random.Random(0), 0
    for source, writer in [
        ("serial", snapshot_writers.SimpleWriter),
        ("loader", snapshot_writers.ThreadWriter),
    ]:
        expected = uncut(source)
        with tempfile.TemporaryDirectory() as out:
            for _ in range(12):
                code = exit_code(die_at_call, out, source, writer, moments.randrange(60_000))
                assert code in (0, -signal.SIGKILL)
                kills += code != 0
            assert_same(finish(out, source), expected)
    assert kills >= 12


def die_while_writing(out, moment):
    def save(state, path):
        torch.save(state, path)
        if state["updater"]["iteration"] == 12:
            if moment == "half written":
                os.truncate(path, 1000)
            if moment == "renamed":
                Path.unlink = lambda *_, **__: die()
            else:
                die()

    rich(out, snapshot={"savefun": save, "n_retains": 1}).run()


def case_sigkill_while_writing():
    expected = uncut("serial")
    for moment, survivors in [("half written", [9]), ("written", [9]), ("renamed", [12, 9])]:
        with tempfile.TemporaryDirectory() as out:
            assert exit_code(die_while_writing, out, moment) == -signal.SIGKILL
            assert [name for name in files(out) if name[0] == "s"] == [
                f"snapshot_iter_{n}" for n in survivors
            ]
            assert_same(finish(out, n_retains=1), expected)
            assert files(out) == ["best", "log", "snapshot_iter_21"]


def terminate_within_an_iteration(out, source):
    trainer = rich(out, source, every=1000, snapshot={"writer": snapshot_writers.ThreadWriter()})
    model = trainer.updater.get_all_models()["main"]
    os.setsid()

    def terminate_own_group(*_):
        if trainer.updater.iteration == 6:
            workers = multiprocessing.active_children()
            os.killpg(os.getpid(), signal.SIGTERM)
            for worker in workers:
                multiprocessing.connection.wait([worker.sentinel], 60)

    # A hook on the model itself would make it another model.
    torch.nn.modules.module.register_module_forward_hook(
        lambda layer, *_: terminate_own_group() if layer is model else None
    )
    trainer.run()


def case_sigterm_saves_at_the_end_of_the_iteration_and_still_terminates():
    for source in ("serial", "workers", "processes"):
        with tempfile.TemporaryDirectory() as out:
            assert exit_code(terminate_within_an_iteration, out, source) == -signal.SIGTERM
            assert files(out) == ["best", "log", "snapshot_iter_7"]
            assert_same(finish(out, source), uncut(source))


def train_until_the_launcher_is_terminated(acc, out):
    trainer = simple(out, None, device=acc)
    if acc.is_main:
        trainer.extend(lambda _: os.kill(os.getppid(), signal.SIGTERM), trigger=triggers.OnceTrigger())
    trainer.run()


def case_sigterm_to_launch_reaches_the_trainer():
    with tempfile.TemporaryDirectory() as out:
        train = partial(train_until_the_launcher_is_terminated, out=out)
        assert exit_code(partial(launch, train, 2, device="cpu")) == -signal.SIGTERM
        (name,) = files(out)
        assert name == f"snapshot_iter_{torch.load(Path(out, name))['updater']['iteration']}"


def die_with_workers(out):
    trainer = rich(out, "processes")
    signal_at(trainer, 2, signal.SIGKILL)
    trainer.run()


def case_workers_do_not_outlive_a_killed_run():
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as out:
        assert exit_code(die_with_workers, out) == -signal.SIGKILL
    os.close(writer)
    # The workers inherited the pipe, so it ends when the last of them does.
    assert select.select([reader], [], [], 60)[0]
