import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from kit.pytorch import Accelerator
from kit.trainer import dataset, iterators, report, training
from kit.trainer.training import extensions
from tests.routes.kinds import KINDS
from tests.trainer.programs import Classifier, points, run, seed_all, simple, weights


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def exactly(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("device", [None, "cpu", torch.device("cpu"), -1])
@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_a_plain_device_gives_the_weights_of_a_hand_written_loop(tmp_path, device, clip_norm):
    seed_all(5)
    model = Classifier(dropout=0.5)
    trained = run(simple(tmp_path, model=copy.deepcopy(model), seed=7, device=device, clip_norm=clip_norm))
    seed_all(7)
    optimizer, (x, y) = sgd(model), points(20).tensors
    for _ in range(2):
        for rows in np.random.permutation(20).reshape(4, 5):
            optimizer.zero_grad()
            model(x[rows], y[rows]).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
    exactly(weights(trained), model.state_dict())


@pytest.mark.parametrize("prepared", [False, True])
def test_a_loader_gives_the_weights_of_a_hand_written_loop(tmp_path, prepared):
    model, loader = Classifier(dropout=0.5), DataLoader(points(11), 4, shuffle=True)
    twin = copy.deepcopy(model)
    source = Accelerator("cpu").prepare(loader) if prepared else loader
    seed_all(0)
    training.Trainer(training.StandardUpdater(source, sgd(twin), twin), (3, "epoch"), tmp_path).run()
    seed_all(0)
    optimizer = sgd(model)
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
    exactly(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_an_accelerator_brings_its_precision(tmp_path, precision, dtype):
    trainer = run(simple(tmp_path, device=Accelerator("cpu", precision)))
    assert trainer.observation["main/prediction"].dtype == dtype
    assert trainer.updater.device == torch.device("cpu")


def test_accumulation_equals_one_larger_batch_even_if_the_parts_are_uneven(tmp_path):
    def train(batch_size, accumulate):
        seed_all(0)
        model, new_epochs = Classifier(), []

        def loss_func(x, y):
            report({"positive": (x[y == 1].mean(), (y == 1).sum())})
            return model(x, y)

        loader = DataLoader(points(11), batch_size)
        updater = training.StandardUpdater(
            loader, sgd(model), model, loss_func=loss_func, accumulate=accumulate
        )
        trainer = training.Trainer(updater, (3, "epoch"), tmp_path, [extensions.LogReport()])
        trainer.extend(lambda _: new_epochs.append((updater.is_new_epoch, updater.previous_epoch_detail)))
        trainer.run()
        log = [[row["main/loss"], row["positive"]] for row in trainer.get_extension("LogReport").log]
        return weights(trainer), log, new_epochs

    torch.testing.assert_close(train(5, 3), train(11, 1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("example", "expected"), [((1.0, 2.0), (2, [])), ({"a": 1.0, "b": 2.0}, (0, ["a", "b"])), (1.0, (1, []))]
)
@pytest.mark.parametrize("make", [iterators.SerialIterator, DataLoader])
def test_tuples_are_arguments_and_dicts_are_keywords(make, example, expected):
    model, calls = nn.Linear(1, 1).eval(), []

    def loss_func(*args, **kwargs):
        calls.append((len(args), list(kwargs)))
        return model.weight.sum()

    training.StandardUpdater(make([example] * 3, 3), sgd(model), model, loss_func=loss_func).update()
    assert calls == [expected]
    assert model.training


@pytest.mark.parametrize("make", [iterators.SerialIterator, DataLoader])
def test_a_subclass_with_two_models_and_its_own_step(tmp_path, make):
    class Both(training.updaters.StandardUpdater):
        def update_core(self):
            batch = self.converter(self.get_iterator("main").next(), self.device)
            for name, model in self.get_all_models().items():
                self.get_optimizer(name).zero_grad()
                model(*batch).backward()
                self.get_optimizer(name).step()

    models = {"generator": Classifier(), "critic": Classifier()}
    before = copy.deepcopy(models["critic"].net[0].weight)
    updater = Both({"main": make(points(8), 4)}, {name: sgd(m) for name, m in models.items()}, models)
    trainer = run(training.Trainer(updater, (2, "epoch"), tmp_path))
    assert (updater.iteration, updater.epoch, updater.is_new_epoch, updater.device) == (4, 2, True, None)
    assert {"generator/loss", "critic/loss"} <= set(trainer.observation)
    assert not torch.equal(before, models["critic"].net[0].weight)


def test_an_iterator_and_a_converter_of_ones_own(tmp_path):
    class Endless(dataset.Iterator):
        epoch = epoch_detail = 0

        def __next__(self):
            return [0, 1, 2]

    model, told = Classifier(), []

    def convert(rows, device):
        told.append(device)
        return points(3)[rows]

    updater = training.StandardUpdater(Endless(), sgd(model), model, convert, "cpu")
    training.Trainer(updater, (2, "iteration"), tmp_path).run()
    assert told == [torch.device("cpu")] * 2


def test_a_model_that_defines_call_gets_keywords_too():
    class Calls(nn.Linear):
        def __call__(self, a, b):
            return (self.weight * (a - b).sum()).sum()

    model = Calls(1, 1)
    training.StandardUpdater(iterators.SerialIterator([{"b": 1.0, "a": 3.0}], 1), sgd(model), model).update()
    assert model.weight.grad.item() == 2


def test_mistakes_are_explained():
    model, data = nn.Linear(4, 2), points(4)
    iterator = iterators.SerialIterator(data.tensors[0], 2)
    with pytest.raises(TypeError, match="comes before the model"):
        training.StandardUpdater(iterator, model, sgd(model))
    with pytest.raises(TypeError, match="Wrap a data set"):
        training.StandardUpdater(data, sgd(model), model)
    with pytest.raises(KeyError, match="no iterator named 'main'"):
        training.StandardUpdater({"train": iterator}, sgd(model), model)
    with pytest.raises(TypeError, match=r"one number, but returned shape \(2, 2\)"):
        training.StandardUpdater(iterator, sgd(model), model).update()


def test_a_step_that_runs_its_batches_twice_updates_the_buffers_once():
    class Counts(KINDS["several terms"].model.func):
        def forward(self, *batch):
            self.calls += 1
            return super().forward(*batch)

    model = Counts(torch.ones(3))
    model.register_buffer("calls", torch.zeros(()))
    loader = DataLoader(KINDS["several terms"].examples, 4)
    with mock.patch.object(model.linear, "forward", wraps=model.linear.forward) as forward:
        training.StandardUpdater(loader, sgd(model), model, accumulate=3).update()
    assert (forward.call_count, model.calls) == (6, 3)


@pytest.mark.parametrize("part", ["", "net", "net.3"])
def test_every_step_has_the_modes_that_training_began_with(tmp_path, part):
    model, seen = Classifier(dropout=0.5, norm=True), set()
    model.register_forward_pre_hook(lambda *_: seen.add((model.net[1].training, model.net[3].training)))
    trainer = simple(tmp_path, model=model)
    model.net[1].eval()
    switch = model.get_submodule(part).eval
    extension = training.make_extension(initializer=lambda _: switch())(lambda _: switch())
    trainer.extend(extension, call_before_training=True)
    trainer.run()
    assert seen == {(False, True)}
    assert model.net[3].training


def test_a_snapshot_holds_the_modes_of_training_and_not_those_of_an_extension(tmp_path):
    def train(out, epochs):
        seed_all(0)
        trainer = simple(out, (epochs, "epoch"), model=(model := Classifier(dropout=0.5)))
        trainer.extend(lambda _: model.net.eval())
        trainer.extend(extensions.snapshot(autoload=True))
        return weights(run(trainer))

    train(tmp_path / "cut", 1)
    torch.testing.assert_close(train(tmp_path / "cut", 2), train(tmp_path / "whole", 2), rtol=0, atol=0)


def test_a_converter_class_and_auto_new_epoch(tmp_path):
    class Stacking(dataset.Converter):
        def __call__(self, batch, device):
            return dataset.concat_examples(batch, device)

    own = run(simple(tmp_path, converter=Stacking(), auto_new_epoch=False))
    torch.testing.assert_close(weights(own), weights(run(simple(tmp_path))), rtol=0, atol=0)
