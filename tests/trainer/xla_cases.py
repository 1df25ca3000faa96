"""The Trainer on eight XLA cores, in a process of its own."""

import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from kit.pytorch import Accelerator
from kit.trainer import iterators, report, training
from kit.trainer.training import extensions, triggers
from tests.trainer.programs import (
    Classifier,
    assert_same,
    auc,
    cut_at,
    in_order,
    outcome,
    points,
    run,
    seed_all,
    signal_at,
    simple,
    timeless,
    weights,
)


def counters():
    from kit.pytorch.xla import backend as xla

    # Not `acc.wait()`, which would also run what an iteration had wrongly left for the next.
    xla.xm.wait_device_ops()
    return xla.counters()


def evaluated(out, device, *, dropout=0.0, seed=0, epochs=3, loader=False, **options):
    seed_all(seed)
    model = Classifier(dropout=dropout)
    trainer = simple(
        out, (epochs, "epoch"), rows=40, batch_size=12, model=model, seed=seed, device=device, **options
    )
    source = DataLoader(points(29, 1), 16) if loader else in_order(points(29, 1), 16)
    trainer.extend(extensions.Evaluator(source, model, metrics={"auc": auc} if loader else None))
    trainer.extend(extensions.LogReport())
    return trainer


def log_of(trainer):
    return timeless(trainer.get_extension("LogReport").log)


def case_a_steady_iteration_is_one_execution_with_no_compile_and_no_wait():
    with tempfile.TemporaryDirectory() as out:
        acc, counts = Accelerator("xla", "bf16"), []
        assert acc.device_count == 8
        trainer = evaluated(out, acc, dropout=0.2, epochs=6, clip_norm=1.0)
        trainer.extend(extensions.ProgressBar())
        trainer.extend(extensions.PrintReport(["main/loss"]))
        trainer.extend(extensions.ExponentialShift("lr", 0.97))
        trainer.extend(extensions.snapshot())
        trainer.extend(lambda t: counts.append((t.updater.is_new_epoch, counters())), priority=-200)
        start = counters()
        trainer.run()
    changes = [
        (new_epoch, tuple(b - a for a, b in zip(before, after, strict=True)))
        for (_, before), (new_epoch, after) in pairwise(counts[6:])
    ]
    # At an epoch's end: two evaluation batches, and unpacking the gradients and the optimizer's state. There
    # is one read each for the evaluation, the log and the snapshot, and the label check is read twice.
    assert set(changes) == {(False, (0, 1, 0)), (True, (0, 5, 5))}, counts
    # Two for the step, two for the evaluation, and two that unpack the gradients and the optimizer's state.
    assert counts[-1][1].compiles - start.compiles <= 6, counts


def case_a_label_out_of_range_in_the_last_iteration_is_an_error():
    x, y = points(32).tensors
    y[23] = 2
    model = Classifier()
    updater = training.StandardUpdater(
        DataLoader(TensorDataset(x, y), 8), torch.optim.SGD(model.parameters(), 0.1), model, device="xla"
    )
    with tempfile.TemporaryDirectory() as out, pytest.raises(IndexError, match="A label is 2"):
        training.Trainer(updater, (3, "iteration"), out).run()


def case_results_equal_those_of_the_cpu():
    for options in ({"loader": True}, {"accumulate": 2, "clip_norm": 0.1}):
        with tempfile.TemporaryDirectory() as out:
            cpu, xla = (run(evaluated(out, device, **options)) for device in ("cpu", "xla"))
        assert next(xla.updater.get_all_models()["main"].parameters()).is_xla
        torch.testing.assert_close(weights(xla), weights(cpu))
        torch.testing.assert_close(log_of(xla), log_of(cpu), rtol=1e-5, atol=1e-6)


def case_repeated_metrics_compile_nothing():
    with tempfile.TemporaryDirectory() as out:
        evaluator = run(evaluated(out, "xla", loader=True)).get_extension("validation")
    before = counters().compiles
    evaluator()
    assert counters().compiles == before


def resumable(out, seed=0, device="xla"):
    trainer = evaluated(out, Accelerator(device, "fp32", seed), dropout=0.3, seed=seed)
    trainer.stop_trigger = triggers.EarlyStoppingTrigger(patience=9, max_trigger=(3, "epoch"))
    model = trainer.updater.get_all_models()["main"]
    trainer.extend(extensions.snapshot_object(model, "best"), trigger=triggers.MinValueTrigger("main/loss"))
    trainer.extend(extensions.snapshot(autoload=True), trigger=(5, "iteration"))
    return trainer


def case_dropout_resumes_bit_for_bit_after_a_cut_and_after_an_interrupt():
    with tempfile.TemporaryDirectory() as out:
        whole, cut, interrupted = (Path(out, name) for name in "abc")
        expected = outcome(run(resumable(whole)))
        cut_at(resumable(cut), 7)
        trainer = resumable(interrupted)
        signal_at(trainer, 3)
        with pytest.raises(KeyboardInterrupt):
            trainer.run()
        for folder in (cut, interrupted):
            assert_same(outcome(run(resumable(folder, seed=99))), expected)


def case_a_snapshot_moves_between_xla_and_the_cpu():
    for first, second in (("xla", "cpu"), ("cpu", "xla")):
        with tempfile.TemporaryDirectory() as out:
            expected = weights(run(evaluated(out, first)))
            resumed = evaluated(out, second, seed=99)
            resumed.load_state_dict(run(evaluated(out, first, epochs=1)).state_dict())
            torch.testing.assert_close(weights(run(resumed)), expected)


def case_a_snapshot_names_neither_the_kit_nor_xla():
    with tempfile.TemporaryDirectory() as out:
        run(resumable(out))
        path, places = Path(out, "snapshot_iter_5"), set()
        assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == []
        torch.load(path, map_location=lambda storage, place: places.add(place) or storage)
        assert places == {"cpu"}
        assert b"torch_xla" not in path.read_bytes()


def case_a_subclass_with_a_bare_step_and_a_reported_parameter():
    class Bare(training.StandardUpdater):
        def update_core(self):
            optimizer = self.get_optimizer("main")
            optimizer.zero_grad()
            bias = model.net[0].bias[0]
            report({"bias": bias if bias.is_xla else bias.item()})
            model(*self.converter(self.get_iterator("main").next(), self.device)).backward()
            optimizer.step()

    logs = []
    for device in ("cpu", "xla"):
        seed_all(0)
        model, compiles = Classifier(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tempfile.TemporaryDirectory() as out:
            updater = Bare(iterators.SerialIterator(points(24), 8), optimizer, model, device=device)
            trainer = training.Trainer(updater, (2, "epoch"), out, [extensions.LogReport()])
            trainer.extend(extensions.FailOnNonNumber(), trigger=(2, "iteration"))
            trainer.extend(lambda _, compiles=compiles: compiles.append(counters().compiles))
            logs.append(log_of(run(trainer)))
    torch.testing.assert_close(logs[0], logs[1], rtol=1e-5, atol=1e-6)
    assert compiles[-1] == compiles[2], compiles
