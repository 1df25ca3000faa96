"""State that no `state_dict()` of a named part holds, and files that a run must not write again and again."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import kit
from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.trainer import training
from tests.pytorch.resuming.loop import DATA, train
from tests.trainer.programs import Classifier, Cut, files, points


@pytest.fixture(autouse=True)
def in_an_empty_folder_on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("KIT_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


def staged(driver, checkpoints, cut=None, width=8, decay=0.5):
    """Fine-tuning in stages, with an average and a temperature that are never named to the kit."""
    acc = Accelerator(precision="fp32")
    model, temperature = Classifier(width, dropout=0.1), nn.Parameter(torch.ones(()))
    first, last = model.net[0].requires_grad_(False), model.net[4]
    optimizer = torch.optim.Adam([*last.parameters(), temperature], 0.05)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    acc.prepare(model, optimizer, average)

    def after_step(iteration):
        average.update_parameters(model)
        if iteration == 6:
            optimizer.add_param_group({"params": first.requires_grad_(True).parameters(), "lr": 0.01})
            model.net[3].p = 0.4

    def loss(x, y):
        return model(x * temperature, y)

    def end(iteration):
        if iteration == cut:
            raise Cut

    if driver == "loop":
        run = acc.resume(checkpoints, model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            for batch in run.batches(DATA, 5):
                end(run.iteration)
                optimizer.zero_grad()
                acc.backward(loss(*batch))
                acc.step(optimizer)
                after_step(run.iteration + 1)
    else:
        updater = training.StandardUpdater(DataLoader(DATA, 5), optimizer, model, device=acc, loss_func=loss)
        trainer = training.Trainer(updater, (3, "epoch"), checkpoints)
        trainer.extend(lambda trainer: after_step(trainer.updater.iteration), "stages")
        trainer.extend(lambda trainer: end(trainer.updater.iteration), "end", priority=-200)
        trainer.run()
    return model.state_dict(), average.state_dict(), temperature.detach()


def often(folder, **options):
    return kit.Checkpoints(folder, (1, "iteration"), **options)


@pytest.mark.parametrize("driver", ["loop", "Trainer"])
@pytest.mark.parametrize("cut", [3, 8, 10])
def test_unfreezing_new_groups_attributes_an_average_and_a_loose_weight_resume(driver, cut):
    whole = staged(driver, often("whole"))
    with pytest.raises(Cut):
        staged(driver, often("cut"), cut)
    for _ in range(2):
        torch.testing.assert_close(staged(driver, often("cut")), whole, rtol=0, atol=0)


@pytest.mark.parametrize("driver", ["loop", "Trainer"])
def test_another_decay_of_an_unnamed_average_is_noticed(driver):
    staged(driver, often("a"))
    with pytest.raises(KitError, match=r"decay was 0\.5 and is now 0\.9"):
        staged(driver, often("a"), decay=0.9)


def test_a_prepared_model_that_the_run_never_changes_is_left_alone():
    for width in (3, 4):
        acc = Accelerator()
        other, model = acc.prepare(nn.Linear(width, 1), nn.Linear(2, 1))
        before = other.weight.clone()
        list(acc.resume(often("a"), model=model).epochs(width))
        assert torch.equal(other.weight, before)


def with_frozen_layer(driver, folder, epochs):
    acc = Accelerator(precision="fp32")
    model = Classifier(width=100_000)
    model.net[0].requires_grad_(False)
    model.net[4].weight.requires_grad_(False)
    optimizer = torch.optim.SGD([model.net[4].bias], 0.1)
    if driver == "loop":
        run = acc.resume(often(folder), model=model, optimizer=optimizer)
        for _ in run.epochs(epochs):
            for batch in run.batches(DATA, 12):
                optimizer.zero_grad()
                acc.backward(model(*batch))
                acc.step(optimizer)
    else:
        training.Trainer(
            training.StandardUpdater(DataLoader(DATA, 12), optimizer, model), (epochs, "epoch"), often(folder)
        ).run()
    return model.state_dict()


@pytest.mark.parametrize("driver", ["loop", "Trainer"])
def test_frozen_weights_are_written_once(tmp_path, driver):
    with_frozen_layer(driver, "a", 1)
    (frozen,) = tmp_path.glob("a/frozen-*")
    written = frozen.stat().st_mtime_ns
    torch.testing.assert_close(
        with_frozen_layer(driver, "a", 2), with_frozen_layer(driver, "b", 2), rtol=0, atol=0
    )
    assert frozen.stat().st_mtime_ns == written
    assert (
        max(path.stat().st_size for path in tmp_path.glob("a/*") if path != frozen)
        < frozen.stat().st_size / 20
    )
    frozen.unlink()
    with (
        pytest.raises(KitError, match="No snapshot"),
        pytest.warns(UserWarning, match="needs the frozen weights"),
    ):
        with_frozen_layer(driver, "a", 3)


def test_the_best_model_exists_even_if_time_runs_out_in_the_first_epoch(clock):
    first = train("a", hook=lambda run: clock(1200), hours=1)
    assert (first.out_of_time, first.epoch, files("a")[0]) == (True, 0, "best.pt")
    torch.testing.assert_close(torch.load(first.best_path), first.model.state_dict())
    torch.testing.assert_close(*(torch.load(train(name).best_path) for name in "ab"), rtol=0, atol=0)


def test_a_damaged_score_of_the_best_model_is_named(tmp_path):
    train("a", epochs=1)
    (tmp_path / "a/best.json").write_text("")
    with pytest.raises(KitError, match=r"best\.json is damaged"):
        train("a")


def test_a_new_test_set_is_predicted_without_training_and_a_new_loss_is_refused():
    x, y = DATA.tensors
    steps = []

    def submit(test, weight=1.0, folder="folds"):
        def train_fold(fold):
            acc, model = Accelerator(seed=fold.number), Classifier()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            run = acc.resume(fold.checkpoints, model=model, optimizer=optimizer)
            for _ in run.epochs(2):
                for batch in run.batches((x[fold.train], y[fold.train]), 6):
                    acc.backward(weight * model(*batch))
                    acc.step(optimizer)
                    steps.append(fold.number)
            return acc.predict(model.net, x[fold.validation]), acc.predict(model.net, test)

        steps.clear()
        return kit.data.cross_validate(train_fold, y, 2, folder=often(folder)).test

    submit(points(3, 1).tensors[0])
    assert files("folds/fold-1") == ["checkpoint-4.pt", "predictions.npz"]
    for rows in (3, 40):
        test = points(rows, 2).tensors[0]
        expected = submit(test, folder=f"whole {rows}")
        np.testing.assert_array_equal(submit(test), expected)
        assert not steps
    with pytest.raises(KitError, match=r"weight was 1\.0 and is now 2\.0"):
        submit(points(3, 1).tensors[0], weight=2.0)


def test_a_train_fold_that_failed_before_it_stored_anything_can_be_fixed():
    with pytest.raises(ZeroDivisionError):
        kit.data.cross_validate(lambda fold: 1 / 0, [0, 1, 0, 1], 2, folder="a")
    assert len(kit.data.cross_validate(lambda fold: fold.validation, [0, 1, 0, 1], 2, folder="a").folds) == 2


def test_a_replaced_value_stays_alive_so_that_no_data_can_get_its_id():
    run = Accelerator().resume(often("a"), model=Classifier())
    run.values["total"] = torch.zeros(())
    first = weakref.ref(run.values["total"])
    for _ in run.epochs(1):
        run.values["total"] = torch.zeros(())
        known = run._cycle.comparison.identity.known
        assert first() is not None
        assert known[id(first())] == "run.values"
