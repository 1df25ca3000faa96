"""A finished plain loop never reaches `run.batches`, and must still notice other data."""

import pytest
import torch
from torch.utils.data import DataLoader

import kit
from kit.errors import KitError
from kit.pytorch import Accelerator
from tests.lifecycle.drivers import run_cell
from tests.trainer.programs import Classifier, points

START = """
acc, model = Accelerator("cpu"), Classifier()
run = acc.resume(checkpoints, model=model)
seen = []
def one_epoch(run, loader):
    seen.extend(run.batches(loader))
"""
LOOPS = {
    "inside": "for _ in run.epochs(2):\n  seen += run.batches(data, 5)",
    "sliced": "for _ in run.epochs(2):\n  seen += run.batches((data.tensors[0][2:], data.tensors[1][2:]), 5)",
    "before": "batches = run.batches(data, 5)\nfor _ in run.epochs(2):\n  seen += batches",
    "new loader": "for _ in run.epochs(2):\n  loader = DataLoader(data, 5)\n  seen += run.batches(loader)",
    "method": "class Fit:\n  def epoch(self): seen.extend(run.batches(self.data, 5))\n"
    "fit = Fit(); fit.data = data\nfor _ in run.epochs(2):\n  fit.epoch()",
    "helper": "loader = DataLoader(data, 5)\nfor _ in enumerate(run.epochs(2)):\n  one_epoch(run, loader)",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def trains(loop, checkpoints, seed=0):
    variables = {**globals(), "DataLoader": DataLoader, "checkpoints": checkpoints, "data": points(10, seed)}
    run_cell(START, variables)
    run_cell(loop, variables)
    return bool(variables["seen"])


@pytest.mark.parametrize("loop", LOOPS)
def test_other_data_is_an_error_with_a_path_and_a_new_experiment_with_a_name(loop):
    assert [trains(LOOPS[loop], kit.Checkpoints("a")) for _ in range(2)] == [True, False]
    with pytest.raises(KitError, match="has other contents"):
        trains(LOOPS[loop], kit.Checkpoints("a"), seed=1)
    trained = [trains(LOOPS[loop], kit.Checkpoints.named("a"), seed) for seed in (0, 1, 0, 1)]
    assert trained == [True, True, False, False]


def test_another_slice_of_the_same_variable_is_noticed():
    trains(LOOPS["sliced"], kit.Checkpoints("a"))
    with pytest.raises(KitError, match=r"arguments for run\.batches was"):
        trains(LOOPS["sliced"].replace("2:", "3:"), kit.Checkpoints("a"))


def test_where_the_data_cannot_be_found_the_run_says_so(capsys):
    for _ in range(2):
        trains(
            "epochs = run.epochs(2)\nfor _ in epochs:\n  seen += run.batches(data, 5)", kit.Checkpoints("a")
        )
    assert "Not compared with the saved run: the data" in capsys.readouterr().out


def test_a_program_may_train_in_two_stages():
    second = "\nfor _ in run.epochs(4):\n  seen += run.batches(data.tensors[0][:4], 2)"
    assert [trains(LOOPS["inside"] + second, kit.Checkpoints("a")) for _ in range(2)] == [True, False]


def test_a_named_run_does_not_move_once_the_program_has_copied_a_loaded_value():
    loop = 'best = run.values.setdefault("best", 0)\n' + LOOPS["inside"]
    trains(loop, kit.Checkpoints.named("a"))
    with pytest.raises(KitError, match="has other contents"):
        trains(loop, kit.Checkpoints.named("a"), seed=1)


def test_running_the_cell_again_on_trained_objects_continues_but_an_edit_in_place_is_noticed():
    acc, model, data = Accelerator("cpu"), Classifier(dropout=0.1), points(10)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def cell(epochs):
        run = acc.resume(kit.Checkpoints("a"), model=model, optimizer=optimizer)
        for _ in run.epochs(epochs):
            list(run.batches(data, 5))
            optimizer.param_groups[0]["lr"] /= 2
        return optimizer.param_groups[0]["lr"]

    assert [cell(epochs) for epochs in (1, 2, 2)] == [0.05, 0.025, 0.025]
    model.net[3].p = 0.2
    with pytest.raises(KitError, match=r"p was 0\.1 and is now 0\.2"):
        cell(3)


def two_stages(first_rate):
    acc, model = Accelerator("cpu"), Classifier()
    trained = []
    for name, rate in (("head", first_rate), ("all", 0.01)):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        trained.append(
            bool([*acc.resume(kit.Checkpoints.named(name), model=model, optimizer=optimizer).epochs(1)])
        )
    return trained


def test_editing_a_first_stage_trains_the_second_stage_again():
    assert [two_stages(rate) for rate in (0.1, 0.2, 0.1)] == [[True, True], [True, True], [False, False]]


def test_a_new_experiment_does_not_start_from_the_weights_of_the_last_one():
    acc, model = Accelerator("cpu"), Classifier()

    def cell(rate):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        return list(acc.resume(kit.Checkpoints.named("a"), model=model, optimizer=optimizer).epochs(1))

    cell(0.1)
    with pytest.raises(KitError, match="Run the cells that create it again"):
        cell(0.2)


def test_a_cache_that_a_helper_fills_is_learnt_to_be_one():
    loop = """
def remember(store, key): store[key] = key
class Cached:
    def __init__(self): self.store = {}
    def __len__(self): return 4
    def __getitem__(self, index): remember(self.store, index); return index
cached = Cached()
PEEK
for _ in run.epochs(2):
    seen += run.batches(cached, 2)
"""
    assert [trains(loop.replace("PEEK", peek), kit.Checkpoints.named("a")) for peek in ("", "cached[1]")] == [
        True,
        False,
    ]
