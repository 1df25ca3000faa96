"""Cases that run in both processes of one `launch`."""

import os
import signal
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from kit.errors import KitError
from kit.trainer import iterators, report, training
from kit.trainer.training import extensions, triggers
from tests import isolated
from tests.trainer.programs import (
    Classifier,
    assert_same,
    auc,
    cut_at,
    in_order,
    outcome,
    pass_time,
    points,
    rich,
    run,
    seed_all,
    simple,
    timeless,
    weights,
)


class Weighted(Classifier):
    def forward(self, x, y):
        report({"positive": (x[y == 1].mean(), (y == 1).sum())}, self)
        return super().forward(x, y)


def train_on_uneven_batches(acc, out):
    """The last batches have one example, so that the second process gets none."""
    results = []
    for loader, accumulate in [(False, 1), (True, 1), (True, 2)]:
        seed_all(0)
        model = Weighted()
        source = (
            DataLoader(points(21), 5, shuffle=True) if loader else iterators.SerialIterator(points(21), 5)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        updater = training.StandardUpdater(
            source, optimizer, model, device=acc, accumulate=accumulate, clip_norm=0.3
        )
        trainer = training.Trainer(updater, (2, "epoch"), out, [extensions.LogReport()])
        trainer.extend(extensions.Evaluator(in_order(points(22, 1), 7), model, metrics={"auc": auc}))
        trainer.extend(extensions.PrintReport(["main/accuracy"]))
        trainer.run()
        results.append((weights(trainer), timeless(trainer.get_extension("LogReport").log)))
    torch.testing.assert_close(results, acc.broadcast(results), rtol=0, atol=0)
    return results


def finished(acc, trainer):
    trainer.run()
    acc.broadcast(None)  # The main process has written its files.
    result = outcome(trainer)
    acc.broadcast(None)
    return result


def case_resume_with_dropout_and_batch_norm(acc, out):
    def build(name, seed=0):
        return rich(out / name, "augmented", seed=seed, epochs=3, device=acc)

    expected = finished(acc, build("whole"))
    cut_at(build("cut"), 8)
    acc.broadcast(None)
    assert_same(finished(acc, build("cut", 99)), expected)


def case_each_process_has_its_own_dropout_masks(acc, out):
    model, masks = Classifier(width=64, dropout=0.5), []
    model.net[3].register_forward_hook(lambda layer, _, output: masks.append((output == 0).tolist()))
    run(simple(out, (2, "iteration"), batch_size=4, model=model, device=acc))
    assert masks[0] != masks[1]
    assert (masks == acc.broadcast(masks)) == acc.is_main


def case_an_interrupt_of_one_process_stops_all_at_one_iteration(acc, out):
    trainer = simple(out, device=acc)
    if not acc.is_main:
        trainer.extend(lambda _: os.kill(os.getpid(), signal.SIGINT), trigger=(3, "iteration"))
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert torch.load(out / "snapshot_iter_3")["updater"]["iteration"] == trainer.updater.iteration


def case_the_main_clock_decides_for_all(acc, out):
    trainer = simple(
        out, triggers.TimeBudgetTrigger((50, "iteration"), hours=1, margin_minutes=15), device=acc
    )
    trainer.extend(lambda t: pass_time(t, 600 * acc.is_main))
    assert run(trainer).updater.iteration == 4
    assert (out / "snapshot_iter_4").is_file()


def case_what_would_hang_is_refused(acc, out):
    trainer = simple(out, device=acc)
    if acc.is_main:
        trainer.extend(extensions.snapshot())
    with pytest.raises(KitError, match="in every process"):
        trainer.run()


def case_each_process_loads_only_its_share_with_its_own_augmentation(acc, out):
    class Noting:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            loaded.append((index, torch.rand(()).item()))
            return points(10)[index]

    for source in (
        iterators.SerialIterator(Noting(), 5),
        iterators.MultithreadIterator(Noting(), 5, repeat=False),
        DataLoader(Noting(), 5, shuffle=True),
        DataLoader(Noting(), 5, sampler=DistributedSampler(Noting())),
        acc.batches(Noting(), 5, shuffle=True),
    ):
        loaded, model = [], Classifier()
        updater = training.StandardUpdater(
            source, torch.optim.SGD(model.parameters(), 0.1), model, device=acc
        )
        training.Trainer(updater, (1, "epoch"), out).run()
        assert len(loaded) == (6 if acc.is_main else 4)
        everyones = [None, None]
        torch.distributed.all_gather_object(everyones, loaded)
        indices, draws = zip(*everyones[0], *everyones[1], strict=True)
        assert sorted(indices) == list(range(10))
        assert len(set(draws)) == 10 or isinstance(source, iterators.MultithreadIterator)


def case_a_subclass_that_shares_the_work(acc, out):
    class Own(training.StandardUpdater):
        def update_core(self):
            self.get_optimizer("main").zero_grad()
            self.accelerator.backward(self.get_all_models()["main"](*self.next_batch()))
            self.accelerator.step(self.get_optimizer("main"))

    standard, own = run(simple(out, device=acc)), simple(out, device=acc)
    own.updater.__class__ = Own
    torch.testing.assert_close(weights(run(own)), weights(standard), rtol=0, atol=0)
    assert own.observation["main/loss"] == standard.observation["main/loss"]


def run_all(acc, out):
    # A failure ends the launch, because the other process may be waiting in a collective.
    for name in isolated.case_names(sys.modules[__name__]):
        globals()[name](acc, out / name)
    return train_on_uneven_batches(acc, out)
