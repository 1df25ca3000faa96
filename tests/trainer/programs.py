"""A small run that uses every source of state, and ways to compare two runs."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from kit.trainer import iterators, report, training
from kit.trainer.training import extensions, triggers


class Classifier(nn.Module):
    def __init__(self, width=8, dropout=0.0, norm=False):
        super().__init__()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.net = nn.Sequential(
            nn.Linear(4, width), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 2)
        )

    def forward(self, x, y):
        scores = self.net(x)
        loss = F.cross_entropy(scores, y)
        accuracy = (scores.argmax(1) == y).float().mean()
        report({"loss": loss, "accuracy": accuracy, "prediction": scores[:, 1] - scores[:, 0]}, self)
        return loss


def points(rows, seed=0):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] * x[:, 2] > 0).long())


class Augmented:
    """Draws from all three generators for each example."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        x, y = self.dataset[index]
        return x + 0.1 * (torch.randn(4) + np.random.rand() + random.random()), y


def seed_all(seed):
    """Give each generator a state that depends on `seed`. A resumed run must not depend on it."""
    random.seed(seed)
    np.random.seed(seed)
    # torch's seed is part of a run's identity, so its generator is moved to another state instead.
    torch.manual_seed(0)
    torch.rand(seed)


def auc(scores, labels):
    scores, labels = scores.numpy(), labels.numpy()
    return float((scores[labels == 1, None] > scores[labels == 0]).mean())


def in_order(dataset, batch_size):
    return iterators.SerialIterator(dataset, batch_size, repeat=False, shuffle=False)


def simple(out, stop=(2, "epoch"), *, rows=20, batch_size=5, model=None, seed=0, **updater_options):
    seed_all(seed)
    model = Classifier() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    iterator = iterators.SerialIterator(points(rows), batch_size)
    return training.Trainer(
        training.StandardUpdater(iterator, optimizer, model, **updater_options), stop, out
    )


def own_generator():
    return torch.Generator().manual_seed(torch.initial_seed())


SOURCES = {
    "serial": lambda data: iterators.SerialIterator(data, 5),
    "augmented": lambda data: iterators.SerialIterator(Augmented(data), 5),
    "own sampler": lambda data: iterators.SerialIterator(
        data, 5, order_sampler=iterators.ShuffleOrderSampler(np.random.RandomState(torch.initial_seed()))
    ),
    "threads": lambda data: iterators.MultithreadIterator(data, 5, n_threads=2),
    "loader": lambda data: DataLoader(Augmented(data), 5, shuffle=True),
    "loader with generator": lambda data: DataLoader(data, 5, shuffle=True, generator=own_generator()),
}
WORKER_SOURCES = {
    "processes": lambda data: iterators.MultiprocessIterator(Augmented(data), 5, n_processes=2, n_prefetch=2),
    "workers": lambda data: DataLoader(Augmented(data), 5, shuffle=True, num_workers=2),
    "persistent": lambda data: DataLoader(Augmented(data), 5, True, num_workers=1, persistent_workers=True),
}


def rich(out, source="serial", *, seed=0, epochs=5, every=3, device=None, snapshot=None, **updater_options):
    """23 examples in batches of 5, so that epochs, log intervals and snapshots all fall out of step."""
    seed_all(seed)
    model = Classifier(dropout=0.3, norm=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    iterator = {**SOURCES, **WORKER_SOURCES}[source](points(23))
    updater = training.StandardUpdater(iterator, optimizer, model, device=device, **updater_options)
    stop = triggers.EarlyStoppingTrigger(
        monitor="validation/main/loss", patience=50, max_trigger=(epochs, "epoch")
    )
    trainer = training.Trainer(updater, stop, out)
    trainer.extend(extensions.Evaluator(iterators.SerialIterator(points(7, 1), 4, repeat=False), model))
    trainer.extend(extensions.MicroAverage("main/accuracy", "main/loss", "ratio", (4, "iteration")))
    trainer.extend(extensions.observe_lr(), trigger=(1, "iteration"))
    trainer.extend(extensions.LinearShift("weight_decay", (0.0, 0.01), (2, 9)))
    trainer.extend(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), trigger=(0.7, "epoch"))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
    trainer.extend(extensions.LRScheduler(plateau, monitor="main/loss"), trigger=(4, "iteration"))
    trainer.extend(extensions.LogReport())
    trainer.extend(
        extensions.snapshot(**{"autoload": True, **(snapshot or {})}), trigger=(every, "iteration")
    )
    best = triggers.MinValueTrigger("validation/main/loss")
    trainer.extend(extensions.snapshot_object(model, "best"), trigger=best)
    return trainer


class Cut(BaseException):
    """Ends a run as a kill would: without `on_error` or a last snapshot."""


def cut_at(trainer, iteration, priority=1000):
    def cut(trainer):
        if trainer.updater.iteration == iteration:
            raise Cut

    trainer.extend(cut, priority=priority)
    try:
        trainer.run()
    except Cut:
        return trainer
    raise AssertionError(f"The run ended before iteration {iteration}.")


def signal_at(trainer, iteration, number=signal.SIGINT):
    trainer.extend(
        lambda _: os.kill(os.getpid(), number),
        "signal",
        triggers.ManualScheduleTrigger(iteration, "iteration"),
    )


def pass_time(trainer, seconds):
    trainer._clock.earlier += seconds


def run(trainer):
    trainer.run()
    return trainer


def weights(trainer):
    model = trainer.updater.get_all_models()["main"]
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def timeless(log):
    return [{key: value for key, value in row.items() if key != "elapsed_time"} for row in log]


def outcome(trainer):
    """All that a finished `rich` run leaves behind."""
    out = Path(trainer.out)
    log = timeless(json.loads((out / "log").read_text()))
    assert log == timeless(trainer.get_extension("LogReport").log)
    stop = getattr(trainer.stop_trigger, "max_trigger", trainer.stop_trigger)
    return {
        "weights": weights(trainer),
        "best": torch.load(out / "best"),
        "log": log,
        "stop": (stop.best, stop.count),
    }


def assert_same(first, second):
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["best"], second["best"], rtol=0, atol=0)
    assert first["log"] == second["log"]
    assert first["stop"] == second["stop"]


def files(folder):
    """The names in a folder, apart from the records that runs keep."""
    return sorted(
        path.name for path in Path(folder).iterdir() if path.name not in ("kit-run.json", "kit-status.json")
    )
