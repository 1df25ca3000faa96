"""Processes that wait for each other in different calls."""

import time

import pytest
import torch

from kit.errors import KitError
from kit.pytorch import launch
from kit.pytorch.launching import ledger
from tests.isolated import Worker

TWO_PROCESSES = Worker(processes=2)
OTHER_CALLS = {
    "mean": lambda acc, model, path: acc.mean(1.0),
    "predict": lambda acc, model, path: acc.predict(model, torch.ones(4, 2)),
    "state_dict": lambda acc, model, path: acc.state_dict(),
    "broadcast": lambda acc, model, path: acc.broadcast(1),
    "save": lambda acc, model, path: acc.save({}, path),
}


def step(acc, model):
    acc.backward(model(torch.ones(1, 2)).sum())


def diverge(acc, name, path):
    model, error = acc.prepare(torch.nn.Linear(2, 1)), None
    if not acc.is_main:
        # The main process must arrive first, so that this one gets the error and can catch up.
        while not acc._strategy.group._ledger.main_has_moved_on():
            time.sleep(0.01)
        with pytest.raises(KitError) as caught:
            OTHER_CALLS[name](acc, model, path)
        error = str(caught.value)
    step(acc, model)
    return acc._strategy.group.gather_objects(error)[1]


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_error_names_who_waits_where(name, tmp_path):
    _, main, other, _ = TWO_PROCESSES.run(diverge, name, tmp_path / "file.pt").splitlines()
    assert main.startswith("  Process 0 waits in `acc.backward`")
    assert main.endswith(": acc.backward(model(torch.ones(1, 2)).sum())")
    assert other.startswith(f"  Process 1 waits in `acc.{name}`")
    assert "test_waiting.py, line" in other
    assert f"path: acc.{name}(" in other


def a_model_that_one_process_has_collected_does_not_change_the_step(acc, folder):
    model = acc.prepare(torch.nn.Linear(2, 1))
    discarded = acc.prepare(torch.nn.BatchNorm1d(2))
    if acc.is_main:
        del discarded
    step(acc, model)
    acc.step(torch.optim.SGD(model.parameters(), 0.1))


def the_main_process_works_and_saves_alone_and_the_lines_differ(acc, folder):
    if acc.is_main:
        time.sleep(0.5)
        acc.save({}, folder / "alone.pt")
        acc.mean(1.0)
        time.sleep(0.5)
    else:
        acc.mean(2.0)
    acc.save({}, folder / "together.pt")
    assert (folder / "together.pt").exists()


@pytest.mark.parametrize(
    "case",
    [
        a_model_that_one_process_has_collected_does_not_change_the_step,
        the_main_process_works_and_saves_alone_and_the_lines_differ,
    ],
)
def test_what_is_not_a_fault(case, tmp_path):
    TWO_PROCESSES.run(case, tmp_path)


def test_one_step_more_ends_the_launch():
    def train(acc):
        model = acc.prepare(torch.nn.Linear(2, 1))
        for _ in range(3 if acc.is_main else 4):
            step(acc, model)

    with pytest.raises(KitError, match=r"0 had already returned.\n  Process 1 waits in `acc.backward`"):
        launch(train, 2, device="cpu")


def test_a_host_may_run_ahead_of_its_collectives(tmp_path, monkeypatch):
    """As under NCCL, and round the file several times."""
    monkeypatch.setattr(ledger, "_ROWS", 8)
    ahead, behind = (ledger.Ledger(tmp_path / "ledger", rank, 2) for rank in range(2))
    for turn in range(5):
        for process in (ahead, behind):
            for number in range(6):
                process.enter(f"call {turn}.{number}")
    ahead.enter("a sum")
    ahead.enter("gradients")
    with pytest.raises(KitError, match=r"0 waits in .*a sum.*\n.*1 waits in .*gradients"):
        behind.enter("gradients")
