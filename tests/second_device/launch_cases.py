"""What must hold in each of two processes with a GPU each. A case takes the launched Accelerator."""

import gc
import tempfile

import pytest
import torch
from torch import nn

import kit
from kit.pytorch import check_fit
from tests.pytorch.problem import make_data, make_model, take_step
from tests.second_device.gpu_cases import waits
from tests.second_device.plugin import counting, counts


def case_a_checkpointed_step_neither_waits_nor_sends_python_objects(acc):
    gc.collect()  # The models of earlier cases would count as unused parameters.
    model, group = make_model(nn.BatchNorm2d), acc._strategy.group
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
    seen, sent, gather_objects = [], [], group.gather_objects
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "gather_objects", lambda value: sent.append(1) or gather_objects(value))
        run = acc.resume(
            kit.Checkpoints(acc.broadcast(folder), (1, "hour")), model=model, optimizer=optimizer
        )
        for _ in run.epochs(1):
            for x, y in run.batches(make_data(64), 8, shuffle=True):
                acc.mean(take_step(acc, model, optimizer, x, y, clip_norm=1.0))
                acc.gather(y)
                seen.append((waits(counts()), len(sent)))
        acc.broadcast(None)
    assert len(set(seen[1:])) == 1, seen


def case_gradients_are_held_once_and_check_fit_counts_them(acc):
    gc.collect()
    before, x = counts().bytes, torch.ones(512, 256)
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(256, 256), nn.Tanh())))
    model, optimizer = acc.prepare(model, torch.optim.AdamW(model.parameters()))
    need = check_fit(model, optimizer, x, lambda x: model(x).mean(), precision="fp32")["2 × T4"].need
    gc.collect()
    with counting():
        for _ in range(3):
            optimizer.zero_grad()
            acc.backward(model(acc.shard(x)).mean())
            acc.step(optimizer)
    assert counts().bytes - before == pytest.approx(4 * need.weights, rel=0.03), need
    assert sum(need) == pytest.approx(counts().peak_bytes - before, rel=0.05)


def case_a_gradient_that_the_program_keeps_is_not_overwritten(acc):
    model, places = acc.prepare(nn.Linear(1, 1)), set()
    model.ballast = nn.Parameter(torch.zeros(2**16, device=acc.device))

    def gradient(factor):
        model.zero_grad()
        acc.backward(model(acc.shard(torch.ones(2, 1))).mean() * factor)
        return model.weight.grad

    for keep in (lambda kept: kept, torch.Tensor.detach, torch.Tensor.flatten, lambda kept: kept.data):
        assert [each.item() for each in [keep(gradient(factor)) for factor in (1, 2, 3)]] == [1, 2, 3]
    gc.disable()
    try:
        for _ in range(5):
            held = gradient(1)
            places.add(counts().bytes // 2**16)
    finally:
        gc.enable()
    assert len(places) == 1, "The buckets that were replaced must be freed at once."
    del held
    gate = acc._strategy.replicas._gates[model]
    for factor in (1, 2):
        gradient(factor)
    assert acc._strategy.replicas._gates[model] is gate
