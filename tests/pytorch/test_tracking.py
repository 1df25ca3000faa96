from types import SimpleNamespace

import pytest
import torch

from kit.pytorch import Tracker
from kit.trainer.training import extensions
from tests.trainer.programs import run, simple


def scalars_in(folder, name):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [
        (event.step, event.value) for event in reader.EventAccumulator(str(folder)).Reload().Scalars(name)
    ]


def test_metrics_reach_tensorboard_and_a_tracker_and_a_resume_hides_what_it_repeats(tmp_path):
    pytest.importorskip("tensorboard")
    rows = []
    for steps, value in (((1, 2, 3), 0.5), ((3, 4), 0.25)):
        with Tracker(tmp_path, SimpleNamespace(log=rows.append)) as tracker:
            for step in steps:
                tracker.log({"loss": torch.tensor(value, requires_grad=True)}, step)
    assert rows[0] == {"loss": 0.5, "step": 1}
    assert scalars_in(tmp_path, "loss") == [(1, 0.5), (2, 0.5), (3, 0.25), (4, 0.25)]
    with pytest.raises(TypeError, match="'loss' must be one number"):
        tracker.log({"loss": torch.ones(2)}, 5)
    with pytest.raises(TypeError, match="wandb"):
        Tracker(7)


def test_the_trainer_sends_the_means_of_its_log(tmp_path):
    rows, trainer, log = [], simple(tmp_path), extensions.LogReport()
    trainer.extend(log)
    trainer.extend(extensions.TrackReport(SimpleNamespace(log=rows.append)))
    run(trainer)
    assert [(row["step"], row["main/loss"]) for row in rows] == [
        (r["iteration"], r["main/loss"]) for r in log.log
    ]
    assert len(rows) == 2
