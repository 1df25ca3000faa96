"""`acc.compile` and the one-operation update, against torch's own step on the same device."""

import copy
import random
import tempfile
import time
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import kit
from kit.pytorch import Accelerator
from kit.pytorch.nested import to_cpu
from tests.pytorch.problem import difference, take_step
from tests.trainer.programs import Classifier, Cut, points, run, seed_all, simple, weights
from tests.trainer.xla_cases import evaluated, log_of

DATA = points(37).tensors
FACTOR = 1.0


def start(way, make_optimizer=lambda weights: optim.Adam(weights, 0.01), precision="fp32"):
    acc = Accelerator(precision=precision, seed=0)
    if way == "torch":
        acc._strategy._fused = None
    layers = [nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2)]
    model = nn.Sequential(*layers)
    return acc, *acc.prepare(model, make_optimizer(model.parameters()))


def as_asked(way, acc, step):
    return acc.compile(step) if way == "compile" else step


def usual_step(acc, model, optimizer, clip_norm=None):
    return lambda x, y: take_step(acc, model, optimizer, x, y, clip_norm)


def assert_equal_ways(train, tolerance=1e-5, ways=("compile",)):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.filterwarnings("ignore", "XLA keeps compiling")
        expected = to_cpu(train("torch"))
        for way in ways:
            torch.testing.assert_close(to_cpu(train(way)), expected, atol=tolerance, rtol=0)


def case_fifty_steps_equal_torchs_with_clipping_a_schedule_dropout_and_a_short_batch():
    optimizers = [
        (lambda weights: optim.SGD(weights, 0.1, 0.9, nesterov=True, weight_decay=0.01), None),
        (lambda weights: optim.SGD(weights, 0.1, 0.9, dampening=0.1), 0.3),
        (lambda weights: optim.Adam(weights, weight_decay=0.01), None),
        (
            lambda weights: optim.AdamW(
                [{"params": [next(weights)], "weight_decay": 0}, {"params": weights}]
            ),
            0.3,
        ),
        (lambda weights: optim.RMSprop(weights, weight_decay=0.01), None),
    ]
    # The arithmetic is the same on several cores, where compiling takes longer.
    for make, clip_norm in optimizers if Accelerator().device_count == 1 else optimizers[3:4]:

        def train(way, make=make, clip_norm=clip_norm):
            acc, model, optimizer = start(way, make)
            cycles = not isinstance(optimizer, optim.RMSprop)
            schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 50, cycle_momentum=cycles)
            step, losses = as_asked(way, acc, usual_step(acc, model, optimizer, clip_norm)), []
            for _ in range(10):
                for x, y in acc.batches(DATA, 8, shuffle=True):
                    losses.append(step(x, y).detach())
                    schedule.step()
            assert way != "compile" or step._replays > 30  # Each of the ten epochs begins with a trace.
            return model.state_dict(), optimizer.state_dict()["state"], losses, model[0].weight.grad

        assert_equal_ways(train, ways=("step", "compile"))


def case_a_replay_traces_nothing_and_is_one_execution_without_a_wait():
    from kit.pytorch.xla.backend import counters

    acc, model, optimizer = start("compile", precision="bf16")
    step, batch = acc.compile(usual_step(acc, model, optimizer)), acc.shard(DATA)
    for _ in range(4):
        step(*batch)
    acc._strategy.backend.wait()
    before = counters()
    replays, losses = step._replays, [step(*batch) for _ in range(5)]
    assert step._replays == replays + 5
    acc._strategy.backend.wait()  # `acc.wait` would read the label check.
    assert tuple(now - then for now, then in zip(counters(), before, strict=True)) == (0, 5, 0), (
        counters(),
        before,
    )
    assert len({loss.item() for loss in losses}) == 5
    with acc.profile() as report:
        for _ in range(6):
            step(*batch)
    assert (report.steps, report.findings) == (6, [])


def case_accumulation_bf16_and_a_running_total():
    def train(way):
        acc, model, optimizer = start(way, lambda weights: optim.SGD(weights, 0.1), "bf16")
        total = torch.zeros((), device=acc.device)

        def step(x, y, ends):
            with acc.autocast():
                loss = F.cross_entropy(model(x), y)
            acc.backward(loss / 3)
            total.add_(loss.detach())
            if ends:
                acc.step(optimizer)
                optimizer.zero_grad()

        step = as_asked(way, acc, step)
        for _ in range(5):
            for number, (x, y) in enumerate(acc.batches(points(24).tensors, 8)):
                step(x, y, ends=number == 2)
        assert way != "compile" or step._replays >= 5
        return model.state_dict(), total

    assert_equal_ways(train)


def case_whatever_happens_between_steps_counts():
    def train(way):
        global FACTOR
        acc, model, optimizer = start(way)
        FACTOR, options, table = 1.0, types.SimpleNamespace(smoothing=0.0), np.ones(2, np.float32)
        bias, live, kept = {"shift": torch.zeros(2, device=acc.device)}, model.state_dict(), []

        def step(x, y):
            optimizer.zero_grad()
            scores = model(x) * torch.from_numpy(table).to(acc.device) + bias["shift"]
            acc.backward(FACTOR * F.cross_entropy(scores, y, label_smoothing=options.smoothing))
            acc.step(optimizer)

        step, batch = as_asked(way, acc, step), acc.shard(points(8).tensors)
        for event in (
            lambda: None,
            lambda: kept.append(copy.deepcopy((model.state_dict(), optimizer.state_dict()))),
            lambda: kept.append(acc.predict(model, DATA[0], 40)),
            lambda: globals().update(FACTOR=3.0),
            lambda: setattr(options, "smoothing", 0.3),
            lambda: setattr(model[3], "p", 0.6),
            lambda: table.fill(2),
            lambda: bias["shift"].add_(torch.tensor([0.0, 1.0]).to(acc.device)),
            lambda: bias.update(shift=torch.tensor([2.0, 0.0]).to(acc.device)),
            lambda: model[4].weight.data[0].zero_(),
            lambda: model.load_state_dict(kept[0][0]),
            lambda: optimizer.load_state_dict(copy.deepcopy(kept[0][1])),
            lambda: optimizer.param_groups[0].update(lr=0.05),
            model[3].eval,
            lambda: model[0].requires_grad_(False),
        ):
            event()
            for _ in range(4):
                step(*batch)
        assert way != "compile" or step._replays > 30
        return model.state_dict(), live, kept[0][0], kept[1]

    assert_equal_ways(train)


def case_a_large_step_reuses_the_weights_memory_and_spoils_no_copy():
    from kit.pytorch.xla.replay import recording

    def train(way):
        acc, model, optimizer = start(way)
        step, batch = as_asked(way, acc, usual_step(acc, model, optimizer)), acc.shard(DATA)
        weight, twin, kept = model[0].weight, copy.deepcopy(model), []
        for keep in (
            lambda: None,
            weight.detach().clone,
            lambda: weight.detach() * 2,
            lambda: torch.empty_like(weight).copy_(weight.data),
            lambda: copy.deepcopy(optimizer.state_dict()["state"]),
            lambda: weight.detach().to(copy=True),
            lambda: twin.load_state_dict(model.state_dict()) and None,
            lambda: model.load_state_dict(twin.state_dict()) and None,
        ):
            kept.append(keep())
            step(*batch), step(*batch)
        if way == "compile" and acc.device_count == 1:  # On several, reading deleted memory is not safe.
            old = acc._strategy.programs.inputs([weight])[1][0]
            step(*batch)
            acc.wait()
            with pytest.raises(RuntimeError, match="HasValue"):
                old.cpu()
        else:
            step(*batch)
        return model.state_dict(), twin.state_dict(), [each for each in kept if each is not None]

    with mock.patch.object(recording, "LEAST_BYTES_DONATED", 1):
        assert_equal_ways(train)


def case_what_the_loop_traces_between_replays_does_not_pile_up():
    from kit.pytorch.xla.backend import counters

    acc, model, optimizer = start("compile")
    step, batch = acc.compile(usual_step(acc, model, optimizer)), acc.shard(DATA)
    total, compiles = acc.shard(torch.zeros(())), []
    for steps in (6, 7, 8):
        for _ in range(steps):
            total += step(*batch)
        assert total.item() > 0
        compiles.append(counters().compiles)
    assert compiles[1] == compiles[2]


def case_a_new_model_of_the_same_shape_compiles_nothing():
    compiles, kept = [], []
    for _ in range(3):
        acc, model, optimizer = start("compile")
        step = acc.compile(usual_step(acc, model, optimizer))
        for _ in range(4):
            step(*acc.shard(DATA))
        acc.wait()
        kept.append(step)  # The next model's tensors then have other addresses.
        compiles.append(acc._strategy.backend.compiles())
    assert compiles[0] == compiles[2]


def case_a_batch_that_is_moved_by_hand_costs_no_sync():
    acc, model, optimizer = start("compile")
    step = acc.compile(usual_step(acc, model, optimizer))
    for _ in range(4):
        step(*(part.to(acc.device) for part in DATA))
    with mock.patch.object(acc._strategy.backend, "sync", wraps=acc._strategy.backend.sync) as sync:
        step(*(part.to(acc.device) for part in DATA))
        assert sync.call_count == 0
        step(DATA[0].to(acc.device) * 2, DATA[1].to(acc.device))
        assert sync.call_count == 1


def case_an_object_that_hides_tensors_is_never_returned_stale():
    class Box:
        def __init__(self, value):
            self.value = value

        def __repr__(self):
            return "Box"

    acc = Accelerator()
    step = acc.compile(lambda x: (x + 1, Box(x * 2)))
    with pytest.warns(RuntimeWarning, match="returns a Box"):
        assert [step(acc.shard(torch.tensor(n)))[1].value.item() for n in range(6)] == [0, 2, 4, 6, 8, 10]


def case_predict_and_the_trainer_replay_with_equal_results():
    acc, model, _ = start("compile")
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        scores = acc.predict(model, DATA[0], 4)
    assert linear.call_count == 2 * 2
    torch.testing.assert_close(scores, to_cpu(model).eval()(DATA[0]).detach())

    for options in ({}, {"accumulate": 2}):
        results = {}
        for replays in (None, False):
            with (
                tempfile.TemporaryDirectory() as out,
                mock.patch.object(F, "linear", wraps=F.linear) as linear,
            ):
                trainer = run(
                    evaluated(out, Accelerator(), dropout=0.2, epochs=12, compile=replays, **options)
                )
            results[replays] = linear.call_count, weights(trainer), log_of(trainer)
        # The epochs are only a few steps long, and each begins with a trace.
        assert results[None][0] <= results[False][0] / 2, (options, results[None][0], results[False][0])
        torch.testing.assert_close(results[None][1:], results[False][1:], rtol=0, atol=1e-5)


def case_the_trainers_loss_may_depend_on_its_epoch_and_its_data_set():
    def train(replays, read):
        data, model = points(16), Classifier()
        data.factor = 1.0

        def loss_func(x, y):
            return model(x, y) * read(trainer, data)

        with tempfile.TemporaryDirectory() as out:
            model.load_state_dict(first.state_dict())
            options = {"device": "xla", "loss_func": loss_func, "compile": replays}
            trainer = simple(out, (3, "epoch"), rows=24, batch_size=4, model=model, **options)
            trainer.extend(lambda _: setattr(data, "factor", data.factor / 2), trigger=(1, "epoch"))
            return weights(run(trainer))

    first = Classifier()
    for read in (
        lambda trainer, data: trainer.updater.epoch + 2,
        lambda trainer, data: trainer.updater.get_iterator("main").epoch + 2,
        lambda trainer, data: data.factor / 2,
    ):
        torch.testing.assert_close(train(None, read), train(False, read), rtol=0, atol=1e-5)


def case_a_step_that_cannot_be_replayed_says_why_and_stays_right():
    class Counter:
        calls = 0

    for effect, reason in [
        (lambda loss, _: loss.item(), r"reads a tensor's value.*loss\.item\(\)"),
        (lambda loss, _: print("step"), r"prints.*print\("),
        (lambda loss, _: time.time(), "reads the clock"),
        (lambda loss, _: random.random(), "random numbers on the host"),
        (lambda loss, _: setattr(Counter, "calls", Counter.calls + 1), "changes `Counter.calls`"),
        (lambda loss, schedule: schedule.step(), "changes `schedule"),
    ]:

        def train(way, effect=effect):
            acc, model, optimizer = start(way)
            schedule, inner = (
                optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
                usual_step(acc, model, optimizer),
            )

            def step(x, y):
                effect(inner(x, y), schedule)

            step = as_asked(way, acc, step)
            for _ in range(7):
                step(*acc.shard(points(8).tensors))
            return model

        with pytest.warns(RuntimeWarning, match=rf"`step` \(replay_cases.py, line.*{reason}"):
            compiled = train("compile")
        assert difference(compiled, train("step")) < 1e-6


def case_another_optimizer_is_right_too():
    def train(way):
        acc, model, optimizer = start(way, lambda weights: optim.Adagrad(weights, 0.1, lr_decay=0.5))
        step = as_asked(way, acc, usual_step(acc, model, optimizer))
        for _ in range(7):
            step(*acc.shard(points(8).tensors))
        return model

    with pytest.warns(RuntimeWarning, match="changes `optimizer.state"):
        assert difference(train("compile"), train("torch")) < 1e-6


def case_a_change_that_no_guard_sees_is_found_by_the_next_check():
    acc = Accelerator()
    x = acc.shard(torch.ones(4))
    for calls, between in ((9, lambda: None), (1, lambda: list(acc.batches(DATA, 37)))):
        step = acc.compile(lambda x: x * np.get_printoptions()["precision"])
        assert [step(x).sum().item() for _ in range(4)] == [32] * 4
        between()
        with np.printoptions(precision=3), pytest.raises(RuntimeError, match="no longer matches"):
            [step(x) for _ in range(calls)]


def case_one_tensor_given_twice_is_not_mistaken_for_two():
    acc = Accelerator()
    step, (a, b) = acc.compile(lambda a, b: (a - 2 * b, a)), acc.shard((torch.ones(4), torch.zeros(4)))
    results = [step(*pair) for pair in [(a, a)] * 4 + [(a, b), (b, a)] * 3]
    assert [(first[0].item(), second[0].item()) for first, second in to_cpu(results)][3:6] == [
        (-1, 1),
        (1, 1),
        (-2, 0),
    ]


def case_a_bad_label_is_found_among_replays():
    acc, model, optimizer = start("compile")
    step, (x, y) = acc.compile(usual_step(acc, model, optimizer)), points(64).tensors
    with pytest.raises(IndexError, match="A label is 2"):
        [step(*batch) for batch in acc.batches((x, torch.cat([y[:-1], torch.tensor([2])])), 8)]
    assert step._replays > 3


def case_a_compiled_run_resumes_bit_for_bit():
    data = points(48).tensors

    def session(folder, cut=None, disturbed=False):
        acc, model, optimizer = start("compile")
        if disturbed:
            # Another seed would make it another experiment, so the weights and generators are moved instead.
            model[0].weight.data.add_(1)
            seed_all(9)
            acc._strategy.randomness.shuffler.manual_seed(9)
            acc._strategy.backend.seed(9)
        run = acc.resume(kit.Checkpoints(folder, (3, "iteration")), model=model, optimizer=optimizer)
        inner = usual_step(acc, model, optimizer)

        @acc.compile
        def step(x, y):
            run.values["total"].add_(inner(x, y).detach())

        for _ in run.epochs(3):
            run.values["total"] = torch.zeros((), device=acc.device)
            for batch in run.batches(data, 8, shuffle=True):
                if run.iteration == cut:
                    raise Cut
                step(*batch)
        assert step._replays > 3
        return to_cpu((model.state_dict(), run.values["total"], run.iteration))

    with tempfile.TemporaryDirectory() as cut, tempfile.TemporaryDirectory() as whole:
        with pytest.raises(Cut):
            session(cut, 10)
        torch.testing.assert_close(session(cut, disturbed=True), session(whole), atol=0, rtol=0)


def case_an_unknown_torch_xla_runs_uncompiled_and_says_so():
    with mock.patch("torch_xla.__version__", "3.1.0"):
        acc, model, optimizer = start("compile")
    with pytest.warns(UserWarning, match="only on torch_xla 2.8 and 2.9"):
        step = acc.compile(usual_step(acc, model, optimizer))
    assert step(*acc.shard(DATA)).item() > 0


def case_replays_in_a_row_do_not_block_the_threads_that_free_uploaded_tensors():
    acc = Accelerator()
    total = acc.compile(lambda *parts: sum(part.sum() for part in parts))
    for _ in range(12):
        batch = acc.shard(tuple(torch.ones(4, 1 << 17) for _ in range(16)))
        totals = [total(*batch) for _ in range(3)]
        assert to_cpu(totals) == [1 << 23] * 3
