"""Every way of a batch through the kit. Each route takes an Accelerator and a kind, and asserts."""

import tempfile

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from kit.pytorch import Accelerator
from kit.trainer import iterators, training
from kit.trainer.dataset import concat_examples
from kit.trainer.training import extensions
from tests.routes.kinds import BATCH, KINDS, ROWS, X, sgd, trained_plainly


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def loader(kind, dataset=None, **options):
    return DataLoader(dataset or kind.examples, BATCH, collate_fn=kind.collate, **options)


def converter(kind):
    return (lambda examples, device: kind.collate(examples)) if kind.needs_collate else concat_examples


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=1e-6, check_device=False)


def model_of(acc, kind):
    model = kind.model()
    model.gather = acc.gather
    return model


def assert_trained(kind, model, losses, size=BATCH):
    weights, expected_losses = trained_plainly(kind, size)
    assert_close(model.state_dict(), weights)
    if kind.has_exact_logs:
        assert_close([float(loss) for loss in losses], expected_losses)


def plain_loop(source):
    def route(acc, kind):
        model = model_of(acc, kind)
        model, optimizer = acc.prepare(model, sgd(model))
        losses = []
        for batch in source(acc, kind):
            optimizer.zero_grad()
            loss, weight = kind.loss(model, batch), kind.weight and kind.weight(*batch)
            acc.backward(loss, weight=weight)
            losses.append(acc.mean(loss, weight=weight))
            acc.step(optimizer)
        assert_trained(kind, model, losses)

    return route


def trainer(source, *, converts=False, accumulate=1):
    def route(acc, kind):
        model, losses = model_of(acc, kind), []
        updater = training.StandardUpdater(
            source(acc, kind),
            sgd(model),
            model,
            converter(kind) if converts else concat_examples,
            acc,
            accumulate=accumulate,
            loss_weight=kind.weight,
        )
        with tempfile.TemporaryDirectory() as out:
            keep = [lambda trainer: losses.append(trainer.observation["main/loss"])]
            training.Trainer(updater, (1, "epoch"), out, keep).run()
        assert_trained(kind, model, losses, BATCH * accumulate)

    return route


def evaluator(source, *, converts=False):
    def route(acc, kind):
        model = kind.model()
        expected = kind.loss(model, kind.collate(kind.examples)).item()
        convert = converter(kind) if converts else concat_examples
        result = extensions.Evaluator(source(acc, kind), model, convert, acc, loss_weight=kind.weight)()
        assert result == pytest.approx({"main/loss": expected}, abs=1e-6)

    return route


def predict(source):
    def route(acc, kind):
        model = kind.model()
        expected = model.linear(kind.collate(kind.examples)[0] if kind.routes else X).detach()
        scores = acc.predict(model, source(acc, kind), BATCH)
        assert_close(scores["logits"] if isinstance(scores, dict) else scores, expected)

    return route


def gather(acc, kind):
    for batch, expected in zip(acc.prepare(loader(kind)), kind.batches(), strict=True):
        whole = acc.gather(batch)
        assert type(whole) is type(expected)
        assert_same(whole, expected)


def assert_same(got, expected):
    if isinstance(expected, str):
        assert got == expected
    elif isinstance(expected, torch.Tensor):
        assert_close(got.cpu(), expected)
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        fields = [dict(each) if hasattr(each, "keys") else vars(each) for each in (got, expected)]
        assert_same(*(sorted(each.items()) for each in fields))


def from_arrays(acc, kind):
    return acc.batches(kind.arrays, BATCH)


def from_examples(acc, kind):
    return acc.batches(kind.examples, BATCH)


def from_loader(acc, kind):
    return loader(kind)


def from_stream(acc, kind):
    return loader(kind, Stream(kind.examples))


def from_whole_batches(acc, kind):
    return DataLoader(Stream(kind.batches()), batch_size=None)


def from_iterator(acc, kind):
    return iterators.SerialIterator(kind.examples, BATCH, repeat=False, shuffle=False)


def from_threads(acc, kind):
    return iterators.MultithreadIterator(kind.examples, BATCH, repeat=False, shuffle=False, n_threads=2)


def prepared(source):
    return lambda acc, kind: acc.prepare(source(acc, kind))


def always(kind):
    return True


def never(kind):
    return False


def has_arrays(kind):
    return kind.arrays is not None


def stacks(kind):
    return not kind.needs_collate


def rows_first(kind):
    return kind.rows_first


ROUTES = {
    "batches of arrays": (plain_loop(from_arrays), has_arrays),
    "batches of examples": (plain_loop(from_examples), stacks),
    "batches with a collate function": (
        plain_loop(lambda acc, kind: acc.batches(kind.examples, BATCH, collate_fn=kind.collate)),
        never,
    ),
    "prepared loader": (plain_loop(prepared(from_loader)), always),
    "prepared stream": (plain_loop(prepared(from_stream)), always),
    "prepared whole batches": (plain_loop(prepared(from_whole_batches)), rows_first),
    "shard": (plain_loop(lambda acc, kind: map(acc.shard, kind.batches())), rows_first),
    "batches drawn ahead": (plain_loop(lambda acc, kind: list(acc.prepare(loader(kind)))), always),
    "gather": (gather, rows_first),
    "Trainer, iterator": (trainer(from_iterator, converts=True), always),
    "Trainer, threads": (trainer(from_threads, converts=True), always),
    "Trainer, loader": (trainer(from_loader), always),
    "Trainer, stream": (trainer(from_stream), always),
    "Trainer, loader of lists": (
        trainer(lambda acc, kind: DataLoader(kind.examples, BATCH, collate_fn=list), converts=True),
        always,
    ),
    "Trainer, batches of arrays": (trainer(from_arrays), has_arrays),
    "Trainer, accumulating": (trainer(from_loader, accumulate=-(-ROWS // BATCH)), always),
    "Evaluator, iterator": (evaluator(from_iterator, converts=True), always),
    "Evaluator, loader": (evaluator(from_loader), always),
    "predict, examples": (predict(lambda acc, kind: kind.examples), stacks),
    "predict, batches": (predict(from_arrays), has_arrays),
    "predict, shuffling loader": (predict(lambda acc, kind: loader(kind, shuffle=True)), rows_first),
    "predict, loader": (predict(from_loader), never),
    "predict, stream": (predict(from_stream), rows_first),
}
CASES = [
    (route, name)
    for route, (_, fits) in ROUTES.items()
    for name, kind in KINDS.items()
    if (route in kind.routes if kind.routes else fits(kind))
]


def run(acc, route, kind):
    ROUTES[route][0](acc, KINDS[kind])


def run_on_xla(route, kind):
    run(Accelerator("xla", "fp32"), route, kind)
