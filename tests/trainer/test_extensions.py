import io
import json
import math

import pytest
import torch
from torch.optim import lr_scheduler

from kit.display import frontend
from kit.trainer import report, training
from kit.trainer.training import extensions, triggers
from kit.trainer.training.extensions import log_report
from tests.trainer.programs import cut_at, files, in_order, points, run, simple


def counting(out, *more, stop=(2, "epoch")):
    """Four iterations an epoch, which report their number as "n"."""
    trainer = simple(out, stop)
    trainer.extend(lambda t: report({"n": t.updater.iteration, "one": 1}), priority=training.PRIORITY_WRITER)
    for extension in more:
        trainer.extend(extension)
    return trainer


def test_the_log_holds_interval_means_and_is_valid_json_after_each_row(tmp_path):
    log = extensions.LogReport(["n"], (3, "iteration"), lambda row: row.update(twice=2 * row["n"]))
    trainer, lengths = counting(tmp_path, log, stop=(9, "iteration")), []
    trainer.extend(
        lambda _: lengths.append(len(json.loads((tmp_path / "log").read_text()))), trigger=(3, "iteration")
    )
    trainer.run()
    assert lengths == [1, 2, 3]
    assert json.loads((tmp_path / "log").read_text()) == log.log
    assert log.log[1] == {
        "n": 5,
        "twice": 10,
        "epoch": 1,
        "iteration": 6,
        "elapsed_time": log.log[1]["elapsed_time"],
    }


def test_the_log_is_written_whole_only_at_first_or_if_someone_changed_it(tmp_path, monkeypatch):
    writes, write_text = [], log_report.write_text
    monkeypatch.setattr(log_report, "write_text", lambda *args: writes.append(write_text(*args)))
    log = extensions.LogReport(trigger=(1, "iteration"))
    trainer = counting(tmp_path, log, stop=(30, "iteration"))
    trainer.extend(
        lambda _: (tmp_path / "log").write_text("x"), trigger=triggers.ManualScheduleTrigger(9, "iteration")
    )
    trainer.run()
    assert len(writes) == 2
    assert json.loads((tmp_path / "log").read_text()) == log.log


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"filename": None}, []), ({"log_name": None}, []), ({"log_name": "a{epoch}"}, ["a1", "a2"])],
)
def test_log_names(tmp_path, options, expected):
    run(counting(tmp_path, extensions.LogReport(**options)))
    assert files(tmp_path) == expected


def test_a_row_before_training(tmp_path):
    trainer, log = simple(tmp_path), extensions.LogReport()
    model = trainer.updater.get_all_models()["main"]
    for extension in (log, extensions.Evaluator(in_order(points(4), 4), model)):
        trainer.extend(extension, call_before_training=True)
    trainer.run()
    assert [(row["iteration"], "validation/main/loss" in row) for row in log.log] == [(0, 1), (4, 1), (8, 1)]


@pytest.mark.parametrize(("given", "extended"), [(False, True), (True, False), (True, True)])
def test_print_report(tmp_path, given, extended):
    out, log = io.StringIO(), extensions.LogReport()
    table = extensions.PrintReport(["epoch", "missing", "n"], log if given else "LogReport", out)
    run(counting(tmp_path, *[log] * extended, table))
    rows = [line.split() for line in out.getvalue().splitlines()]
    assert rows == [["epoch", "missing", "n"], ["1", "2.5000"], ["2", "6.5000"]]


def test_progress_is_plain_lines_outside_a_notebook(tmp_path, capsys):
    out = io.StringIO()
    run(counting(tmp_path, extensions.ProgressBar(), extensions.ProgressBar((2.6, "epoch"), 1, 10, out)))
    assert "done after 8 steps" in capsys.readouterr().out
    assert "done after 8 of 11 steps" in out.getvalue()
    assert not set(out.getvalue()) & set("\r\x1b")
    cut_at(counting(tmp_path, extensions.ProgressBar(), stop=None), 3)
    assert "stopped after 3 steps" in capsys.readouterr().out


def test_plot_report(tmp_path):
    drawn = []

    def postprocess(figure, axes, summary):
        drawn.append((axes.lines[0].get_xydata().tolist(), summary.compute_mean()))

    assert extensions.PlotReport.available()
    run(
        counting(
            tmp_path,
            extensions.PlotReport(["n", "missing"], "epoch", postprocess=postprocess, file_name="n.png"),
        )
    )
    assert drawn[-1] == ([[1, 2.5], [2, 6.5]], {"n": 6.5})
    assert (tmp_path / "n.png").read_bytes().startswith(b"\x89PNG")


def test_in_a_notebook_each_view_is_one_output_that_is_replaced(tmp_path, monkeypatch, capsys):
    slots = {}
    monkeypatch.setattr(frontend, "in_kernel", lambda: True)
    monkeypatch.setattr(frontend, "is_live", lambda: True)
    monkeypatch.setattr(frontend.Slot, "show", lambda slot, data, metadata=None: slots.update({slot: data}))
    views = extensions.ProgressBar(), extensions.PrintReport(["n"]), extensions.PlotReport("n", filename=None)
    run(counting(tmp_path, extensions.LogReport(), *views))
    bar, table, plot = (data for data in slots.values() if data["text/plain"])
    assert "done after 8 steps" in bar["text/html"]
    assert "6.5000" in table["text/html"]
    assert "image/png" in plot
    assert capsys.readouterr().out == ""


def test_micro_average_and_observers(tmp_path):
    log = extensions.LogReport()
    observers = extensions.observe_lr(), extensions.observe_value("at", lambda t: t.updater.iteration)
    run(counting(tmp_path, log, extensions.MicroAverage("one", "n", "ratio"), *observers))
    assert [(row["ratio"], row["lr"], row["at"]) for row in log.log] == [(4 / 10, 0.1, 4), (4 / 26, 0.1, 8)]
    with pytest.raises(KeyError, match="'m' was not reported"):
        run(counting(tmp_path, extensions.MicroAverage("one", "m", "ratio")))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_fail_on_non_number(tmp_path, value):
    trainer = simple(tmp_path)
    bias = trainer.updater.get_all_models()["main"].net[4].bias
    trainer.extend(lambda _: bias.data.fill_(value), trigger=(3, "iteration"))
    trainer.extend(extensions.FailOnNonNumber())
    with pytest.raises(RuntimeError, match=r"main/net\.4\.bias holds NaN or infinity after iteration 3"):
        trainer.run()


def rates(trainer):
    """Each group's learning rate before the first iteration, and after each."""
    groups, seen = trainer.updater.get_optimizer("main"), []
    trainer.extend(
        lambda _: seen.append({g["lr"] for g in groups.param_groups}), priority=0, call_before_training=True
    )
    trainer.run()
    return [rate for (rate,) in seen]


SHIFTS = [
    (lambda: extensions.ExponentialShift("lr", 0.5), [0.1, 0.05, 0.025, 0.0125, 0.00625]),
    (lambda: extensions.ExponentialShift("lr", 0.5, 1, 0.2), [1, 0.5, 0.25, 0.2, 0.2]),
    (lambda: extensions.ExponentialShift("lr", 1e200, 0.1, 0.3), [0.1, 0.3, 0.3, 0.3, 0.3]),
    (lambda: extensions.InverseShift("lr", 1, 2, 1, 0.05), [1, 1 / 4, 1 / 9, 1 / 16, 0.05]),
    (lambda: extensions.InverseShift("lr", 1, -1, 0.1, 0.35), [0.1, 0.2, 0.3, 0.35, 0.35]),
    (lambda: extensions.StepShift("lr", 0.1, 2, 1), [1, 1, 0.1, 0.1, 0.01]),
    (lambda: extensions.PolynomialShift("lr", 2, 3, 0.9), [0.9, 0.4, 0.1, 0, 0]),
    (lambda: extensions.PolynomialShift("lr", 1, 4, 1, 0.3), [1, 0.75, 0.5, 0.3, 0.3]),
    (lambda: extensions.MultistepShift("lr", 0.5, [1, 3], 1), [1, 0.5, 0.5, 0.25, 0.25]),
    (lambda: extensions.LinearShift("lr", (1, 0), (1, 3)), [1, 1, 0.5, 0, 0]),
    (lambda: extensions.WarmupShift("lr", 0.2, 2, 1), [0.2, 0.6, 1, 1, 1]),
]


@pytest.mark.parametrize(("make", "expected"), SHIFTS)
def test_shifts_set_every_group_and_resume(tmp_path, make, expected):
    def build(iterations):
        trainer = simple(tmp_path, (iterations, "iteration"))
        trainer.updater.get_optimizer("main").add_param_group({"params": torch.zeros(1), "lr": 7})
        trainer.extend(make())
        return trainer

    first, second = build(2), build(4)
    before = rates(first)
    second.load_state_dict(first.state_dict())
    assert before + rates(second) == pytest.approx(expected)


def test_warmup_hands_off_and_a_resume_keeps_the_last_writers_value(tmp_path):
    def build(iterations):
        shifts = extensions.WarmupShift("lr", 0, 2, 1), extensions.LinearShift("lr", (0.5, 0.5), (0, 1))
        trainer = simple(tmp_path, (iterations, "iteration"))
        trainer.extend(shifts[1], trigger=(4, "iteration"))
        trainer.extend(shifts[0])
        return trainer

    assert rates(build(5)) == [0, 0.5, 1, 1, 0.5, 0.5]
    resumed = build(3)
    resumed.load_state_dict(run(build(3)).state_dict())
    assert run(resumed).updater.get_optimizer("main").param_groups[0]["lr"] == 1


def test_a_shift_of_an_unknown_setting_lists_the_known(tmp_path):
    with pytest.raises(KeyError, match=r"SGD has no setting 'alpha', only \['lr'"):
        run(counting(tmp_path, extensions.ExponentialShift("alpha", 0.5)))


@pytest.mark.parametrize(
    ("trigger", "expected"), [((1, "iteration"), [1, 0.5, 0.25]), ((2, "iteration"), [1, 1, 0.5])]
)
def test_a_torch_scheduler_is_an_extension(tmp_path, trigger, expected):
    trainer = simple(tmp_path, (2, "iteration"))
    trainer.extend(lr_scheduler.ExponentialLR(trainer.updater.get_optimizer("main"), 0.5), trigger=trigger)
    assert rates(trainer) == pytest.approx([0.1 * factor for factor in expected])


def test_a_scheduler_needs_its_unit_unless_torch_defines_it(tmp_path):
    trainer = simple(tmp_path)
    optimizer = trainer.updater.get_optimizer("main")
    for scheduler in (lr_scheduler.StepLR(optimizer, 1), lr_scheduler.LambdaLR(optimizer, lambda _: 1)):
        for extension in (scheduler, extensions.LRScheduler(scheduler)):
            with pytest.raises(ValueError, match=r'counts epochs or iterations.*trigger=\(1, "epoch"\)'):
                trainer.extend(extension)
    trainer.extend(cycle := lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8))
    trainer.run()
    assert cycle.last_epoch == 8


def plateau(trainer, **options):
    return lr_scheduler.ReduceLROnPlateau(trainer.updater.get_optimizer("main"), patience=0, **options)


@pytest.mark.parametrize("key", ["main/loss", "validation/main/loss"])
def test_plateau_watches_the_validation_loss_if_there_is_one(tmp_path, key):
    trainer, log = simple(tmp_path, (1, "epoch")), extensions.LogReport()
    scheduler = plateau(trainer)
    trainer.extend(scheduler)
    trainer.extend(log)
    if key != "main/loss":
        trainer.extend(extensions.Evaluator(in_order(points(4, 1), 4), trainer.updater.get_all_models()))
    trainer.run()
    assert scheduler.best == log.log[0][key]


def test_plateau_with_a_monitor(tmp_path):
    trainer = counting(tmp_path)
    trainer.extend(extensions.LRScheduler(plateau(trainer), monitor="n"), trigger=(3, "iteration"))
    assert rates(trainer) == pytest.approx([0.1] * 6 + [0.01] * 3)
    with pytest.raises(ValueError, match="name the value"):
        trainer.extend(plateau(trainer, mode="max"))
    with pytest.raises(ValueError, match='Create it with mode="max"'):
        extensions.LRScheduler(plateau(trainer), monitor="validation/main/accuracy")
    mistyped = simple(tmp_path)
    mistyped.extend(extensions.LRScheduler(plateau(mistyped), monitor="main/los"))
    with pytest.raises(KeyError, match="'main/los' was not reported"):
        mistyped.run()
