"""Whatever a program changes between two calls of a compiled step, the result equals tracing every call."""

import collections
import functools
import itertools
import os
import random
import sys
import types
import warnings
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim

from kit.pytorch import Accelerator
from kit.pytorch.nested import to_cpu
from tests.trainer.programs import points

DATA = points(8).tensors
HELPERS = """
import users_config as config
def scaled(loss):
    return config.ALPHA * loss
"""


def module(name, source, **variables):
    made = types.ModuleType(name)
    vars(made).update(variables, __file__=f"/home/user/{name}.py")
    exec(compile(source, made.__file__, "exec"), vars(made))
    return made


def trained(make_step, compiles, steps=8):
    """`make_step` returns the step, and a function that calls it with the step's number and the batch."""
    acc = Accelerator(precision="fp32", seed=0)
    model = nn.Sequential(nn.Linear(4, 2), nn.Dropout(0.1))
    model, optimizer = acc.prepare(model, optim.SGD(model.parameters(), 0.1, momentum=0.9))
    step, call = make_step(acc, model, optimizer)
    step, batch = acc.compile(step) if compiles else step, acc.shard(DATA)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(traced at every call|keeps compiling)")
        seen = [call(step, number, *batch) for number in range(steps)]
    return to_cpu(
        (model.state_dict(), optimizer.state_dict()["state"], [each for each in seen if each is not None])
    ), step


def assert_sound(make_step, steps=8):
    (expected, _), (found, step) = trained(make_step, False, steps), trained(make_step, True, steps)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    return step


def factor(start, read, change):
    """Multiply the loss by what `read` finds in the result of `start`. That changes after four steps."""

    def make_step(acc, model, optimizer):
        state = start()

        def step(x, y):
            optimizer.zero_grad()
            acc.backward(read(state) * F.cross_entropy(model(x), y))
            acc.step(optimizer)

        def call(step, number, x, y):
            if number == 4:
                change(state, model)
            step(x, y)

        return step, call

    return make_step


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0


class Weights(dict):
    extra = 1.0


def case_a_change_of_any_watchable_kind_is_traced_again_and_then_replayed():
    def config_and_helpers():
        sys.modules["users_config"] = module("users_config", "ALPHA = BETA = 1.0")
        return sys.modules["users_config"], module("helpers", HELPERS)

    def hooked(state, model):
        model[0].weight.register_hook(lambda gradient: gradient * 0)

    habits = [
        (config_and_helpers, lambda s: s[1].scaled(s[0].BETA), lambda s, _: setattr(s[0], "ALPHA", 3.0)),
        (dict, lambda s: 1.0, hooked),
        (dict, lambda s: 1.0, lambda s, model: model[0].bias.register_post_accumulate_grad_hook(_triple)),
        (dict, lambda s: 1.0, lambda s, model: model[0].register_forward_hook(lambda _, x, y: 3 * y)),
        (Slotted, lambda s: s.value, lambda s, _: setattr(s, "value", 3.0)),
        (Weights, lambda s: s.extra, lambda s, _: setattr(s, "extra", 3.0)),
        (lambda: {"a": 1.0}, lambda s: s.get("a", 3.0), lambda s, _: s.update(b=s.pop("a"))),
        (lambda: {"a": 1.0}.get, lambda get: get("a"), lambda get, _: get.__self__.update(a=3.0)),
        (lambda: torch.ones(()), lambda s: s.item(), lambda s, _: s.numpy().fill(3)),
        (lambda: os.environ.pop("FACTOR", None), lambda s: float(os.environ.get("FACTOR", 1)), _set_variable),
        (lambda: lambda a=1.0: a, lambda s: s(), lambda s, _: setattr(s, "__defaults__", (3.0,))),
        (
            lambda: types.SimpleNamespace(w1=1.0),
            lambda s: getattr(s, f"w{len('a')}"),
            lambda s, _: setattr(s, "w1", 3.0),
        ),
    ]
    with mock.patch.dict(os.environ):
        for number, habit in enumerate(habits):
            step = assert_sound(factor(*habit))
            assert step.why_not is None, (number, step.why_not)
            assert step._replays >= 2, number


def _triple(weight):
    weight.grad.mul_(3)


def _set_variable(state, model):
    os.environ["FACTOR"] = "3"


def case_what_cannot_be_watched_is_never_replayed():
    for start, read, change, kind in [
        (
            lambda: itertools.chain([1.0] * 4, itertools.repeat(3.0)),
            lambda s: next(s),
            lambda *_: None,
            "a chain",
        ),
        (lambda: np.ones(1 << 18), lambda s: float(s[-1]), lambda s, _: s.fill(3), "over 1 MiB"),
        (lambda: bytearray([1]), lambda s: float(s[0]), lambda s, _: s.__setitem__(0, 3), "a bytearray"),
        (lambda: [1.0] * 20_000, lambda s: s[-1], lambda s, _: s.append(3.0), "over 10,000 items"),
    ]:
        step = assert_sound(factor(start, read, change))
        assert kind in step.why_not
        assert not step._replays


def case_what_cannot_be_watched_does_no_harm_where_the_step_does_not_use_it():
    def start():
        return types.SimpleNamespace(value=1.0, unrelated=[iter(()), np.ones(1 << 18), sys.stdout])

    assert assert_sound(factor(start, lambda s: s.value, lambda *_: None))._replays >= 4


def case_a_numpy_scalar_argument_counts_by_its_value():
    def make_step(acc, model, optimizer):
        def step(x, y, weight):
            optimizer.zero_grad()
            acc.backward(weight * F.cross_entropy(model(x), y))
            acc.step(optimizer)

        return step, lambda step, number, x, y: step(x, y, np.array([1, 3], np.float32)[number // 5])

    assert assert_sound(make_step, 10)._replays >= 2


def case_a_schedule_counts_with_the_optimizers_own_step():
    def make_step(acc, model, optimizer):
        schedule = optim.lr_scheduler.StepLR(optimizer, 6, 0.1)

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        return step, lambda step, number, x, y: (step(x, y), acc.sync(), schedule.step())[0]

    assert assert_sound(make_step, 11)._replays >= 2


def case_adams_own_step_counts_its_steps():
    def make_step(acc, model, _):
        optimizer = optim.Adam(model.parameters(), 0.1)

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        return step, lambda step, number, x, y: (step(x, y), acc.sync())[0]

    assert "changes `optimizer" in assert_sound(make_step).why_not


def case_a_step_may_fill_a_dict_that_it_is_given():
    def make_step(acc, model, optimizer):
        def step(x, y, found):
            found["loss"] = F.cross_entropy(model(x), y).detach()
            return x + 1

        def call(step, number, x, y):
            step(x * number, y, found := {"loss": x.sum()})
            return found["loss"]

        return step, call

    assert "an argument" in assert_sound(make_step).why_not


def case_gradients_and_state_can_be_read_kept_and_changed_between_steps():
    for look in (
        lambda weight, state: weight.grad.norm() + state["momentum_buffer"].sum(),
        lambda weight, state: weight.grad,
        lambda weight, state: weight.grad.detach()[0],
        lambda weight, state: state["momentum_buffer"].mul_(0.5) * 1,
    ):

        def make_step(acc, model, optimizer, look=look):
            def step(x, y):
                optimizer.zero_grad()
                acc.backward(F.cross_entropy(model(x), y))
                acc.step(optimizer)

            def call(step, number, x, y):
                step(x, y)
                return look(model[0].weight, optimizer.state[model[0].weight]) if number > 2 else None

            return step, call

        assert assert_sound(make_step, 9)._replays >= 2


def case_an_ordinary_top_level_loop_is_replayed():
    program = """
import types, torch, torch.nn.functional as F
class Model(torch.nn.Embedding):
    def forward(self, x):
        return types.SimpleNamespace(loss=F.cross_entropy(super().forward(x), x))
model = Model(5, 5)
model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
@acc.compile
def train_step(x):
    optimizer.zero_grad()
    loss = model(x).loss
    acc.backward(loss)
    acc.step(optimizer)
    return loss
for x in torch.randint(5, (9, 4)):
    loss = train_step(x.to(acc.device))
"""
    assert module("notebook", program, acc=Accelerator()).train_step._replays >= 6


def _nest(draw, depth):
    """Return a random structure that holds a 1.0, a function that reads that, and one that replaces it."""
    inner, read, write = _nest(draw, depth - 1) if depth else (1.0, lambda value: value, None)
    cell = [inner]

    def closure(*new):
        nonlocal inner
        inner = new[0] if new else inner
        return inner

    slotted = Slotted()
    slotted.value = inner
    item, attribute = (
        (lambda s: s[0], lambda s, v: s.__setitem__(0, v)),
        (lambda s: s.value, lambda s, v: setattr(s, "value", v)),
    )
    holder, get, put = draw.choice(
        [
            (cell, *item),
            ({0: inner}, *item),
            (collections.deque([inner]), *item),
            (collections.UserDict({0: inner}), *item),
            (slotted, *attribute),
            (types.SimpleNamespace(value=inner), *attribute),
            (type("Config", (), {"value": staticmethod(inner) if callable(inner) else inner}), *attribute),
            (module("settings", "", value=inner), *attribute),
            (closure, lambda s: s(), lambda s, v: s(v)),
            (
                functools.partial(dict, value=inner),
                lambda s: s()["value"],
                lambda s, v: s.keywords.update(value=v),
            ),
            *(
                [(np.ones(1), lambda s: float(s[0]), item[1]), (torch.ones(1), lambda s: s.item(), item[1])]
                if not depth
                else []
            ),
        ]
    )
    return holder, lambda s: read(get(s)), lambda s, v: write(get(s), v) if write else put(s, v)


def case_random_changes_to_random_structures_give_the_uncompiled_result():
    acc = Accelerator()
    x, replays = acc.shard(torch.ones(4)), 0
    for seed in range(25):
        draw = random.Random(seed)
        state, read, write = _nest(draw, draw.randrange(4))

        def scale(x, state=state, read=read):
            return x * read(state)

        step = acc.compile(scale)
        for _ in range(14):
            if draw.random() < 0.2:
                write(state, float(draw.randint(2, 9)))
            assert step(x)[0].item() == read(state), seed
        assert step.why_not is None, (seed, step.why_not)
        replays += step._replays
    assert replays > 100
