import pytest

import kit

torch = pytest.importorskip("torch")
from kit.trainer import iterators, training  # noqa: E402
from kit.trainer.training import extensions  # noqa: E402


def train(folder, *more):
    model = torch.nn.Linear(1, 1)
    optimizer, batches = (
        torch.optim.SGD(model.parameters(), 0.1),
        iterators.SerialIterator(torch.ones(8, 1), 2),
    )
    updater = training.StandardUpdater(
        batches, optimizer, model, device="cpu", loss_func=lambda x: model(x).sum()
    )
    trainer = training.Trainer(updater, (2, "epoch"), out=kit.Checkpoints(folder))
    count = extensions.observe_value("n", lambda trainer: trainer.updater.iteration)
    trainer.extend(count, trigger=(1, "iteration"))
    for extension in (
        extensions.LogReport(),
        extensions.PrintReport(["n"]),
        extensions.PlotReport("n"),
        *more,
    ):
        trainer.extend(extension)
    trainer.run()


def test_the_plot_moves_at_every_step_and_keeps_only_whole_intervals(cell, clock, tmp_path):
    previews = []

    def watch(trainer):
        clock.now += 1
        previews.append(cell.outputs[1]["text/html"])

    train(tmp_path, watch)
    assert [preview.count("<circle") for preview in previews] == [1, 1, 1, 1, 2, 2, 2, 2]
    assert len(set(previews)) == 8
    assert cell.curves() == [[[[4, 2.5], [8, 6.5]]]]


def test_a_finished_run_shows_its_table_and_plot_again(cell, tmp_path):
    train(tmp_path)
    first, cell.outputs = cell.outputs, []
    train(tmp_path)
    assert sorted(map(str, cell.outputs)) == sorted(map(str, first))
    assert "6.5000" in cell.of_type("text/html")[0]
    assert len(cell.of_type("image/png")) == 1
