import math
import threading

import numpy as np
import pytest
import torch

import kit.trainer
from kit.trainer import DictSummary, Reporter, Summary, get_current_reporter, report, report_scope
from kit.trainer import summary as summary_module


def test_values_are_named_after_their_observer_and_detached():
    reporter, observer, observation = Reporter(), object(), {}
    reporter.add_observers("main/", [("part", observer)])
    loss = torch.ones(1, requires_grad=True).sum()
    with reporter.scope(observation):
        assert get_current_reporter() is reporter
        report({"loss": loss, "pair": (loss, 2)}, observer)
        kit.trainer.reporter.report({"free": 3})
    assert observation == {"main/part/loss": 1, "main/part/pair": (1, 2), "free": 3}
    assert not observation["main/part/loss"].requires_grad
    assert not observation["main/part/pair"][0].requires_grad
    assert reporter.observation == {}


def test_report_outside_a_scope_does_nothing():
    report({"loss": 1}, object())
    with pytest.raises(IndexError, match="No reporter"):
        get_current_reporter()


def test_scopes_nest_and_unwind_after_an_error():
    inner = {}

    def fail():
        with report_scope(inner):
            report({"a": 1})
            report({"b": 1}, object())

    with Reporter() as reporter:
        with pytest.raises(KeyError, match="not registered"):
            fail()
        report({"c": 2})
    assert (inner, reporter.observation) == ({"a": 1}, {"c": 2})


def test_another_thread_does_not_report_here():
    with Reporter() as reporter:
        thread = threading.Thread(target=report, args=({"a": 1},))
        thread.start()
        thread.join()
    assert reporter.observation == {}


def test_weighted_mean_and_deviation():
    summary = Summary()
    for value, weight in [(1, 1), (torch.tensor(2.0), 2), (np.float32(4), torch.tensor(1)), (math.nan, 0)]:
        summary.add(value, weight)
    assert summary.compute_mean().item() == 2.25
    assert summary.make_statistics() == pytest.approx((2.25, np.std([1, 2, 2, 4])))
    assert math.isnan(Summary().compute_mean())


def test_a_sum_of_bf16_values_keeps_growing():
    summary = Summary()
    for _ in range(5000):
        summary.add(torch.tensor(1.0, dtype=torch.bfloat16))
    assert summary.compute_mean() == 1


def test_dict_summary_takes_pairs_and_skips_what_is_no_scalar():
    summary = DictSummary()
    summary.add({"a": (1.0, 3), "b": 2, "rows": torch.ones(1), "text": "x", "list": [1], "none": None})
    summary.add({"a": (5.0, 1), "b": np.array(4.0), "array": np.ones(2)})
    assert summary.compute_mean() == {"a": 2, "b": 3}
    assert summary.make_statistics() == pytest.approx({"a": 2, "a.std": 3**0.5, "b": 3, "b.std": 1})
    with pytest.raises(ValueError, match="weight of 'a'"):
        summary.add({"a": (1.0, [1, 2])})


def test_values_on_a_device_are_held_in_bounded_memory_and_sum_alike(monkeypatch):
    values = torch.rand(2500, generator=torch.Generator().manual_seed(0))
    direct, held = Summary(), Summary()
    for value in values:
        direct.add(value)
    monkeypatch.setattr(summary_module, "_on_device", torch.is_tensor)
    for value in values:
        held.add(value, 1.0)
        assert len(held._unread) < 1024
    assert held._unread
    values.zero_()
    assert held.state_dict() == direct.state_dict()
