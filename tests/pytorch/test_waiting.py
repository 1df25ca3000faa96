"""Processes that wait for each other in different calls."""

import time

import pytest
import torch

from kit.errors import KitError
from kit.pytorch import launch
from kit.pytorch.launching import ledger

OTHER_CALLS = {
    "mean": lambda acc, model, path: acc.mean(1.0),
    "predict": lambda acc, model, path: acc.predict(model, torch.ones(4, 2)),
    "state_dict": lambda acc, model, path: acc.state_dict(),
    "broadcast": lambda acc, model, path: acc.broadcast(1),
    "save": lambda acc, model, path: acc.save({}, path),
}


def step(acc, model):
    acc.backward(model(torch.ones(1, 2)).sum())


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    path = tmp_path_factory.mktemp("waiting") / "file.pt"

    def diverge(acc):
        model, found = acc.prepare(torch.nn.Linear(2, 1)), {}
        for name, call in OTHER_CALLS.items():
            if not acc.is_main:
                # The main process must arrive first, so that this one gets the error and can catch up.
                while not acc._strategy.group._ledger.main_has_moved_on():
                    time.sleep(0.01)
                with pytest.raises(KitError) as caught:
                    call(acc, model, path)
                found[name] = str(caught.value)
            step(acc, model)
        # A model that only one process has collected yet must not change what `step` exchanges.
        discarded = acc.prepare(torch.nn.BatchNorm1d(2))
        if acc.is_main:
            del discarded
        step(acc, model)
        acc.step(torch.optim.SGD(model.parameters(), 0.1))
        # None of this is a fault: the main process works and saves alone, and the lines differ.
        if acc.is_main:
            time.sleep(0.5)
            acc.save({}, path.with_name("alone.pt"))
            acc.mean(1.0)
            time.sleep(0.5)
        else:
            acc.mean(2.0)
        acc.save({}, path.with_name("together.pt"))
        assert path.with_name("together.pt").exists()
        return acc._strategy.group.gather_objects(found)[1]

    return launch(diverge, 2, device="cpu")


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_error_names_who_waits_where(errors, name):
    _, main, other, _ = errors[name].splitlines()
    assert main.startswith("  Process 0 waits in `acc.backward`")
    assert main.endswith(": acc.backward(model(torch.ones(1, 2)).sum())")
    assert other.startswith(f"  Process 1 waits in `acc.{name}`")
    assert "test_waiting.py, line" in other
    assert f"path: acc.{name}(" in other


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
