"""The programs that wrote the files in stored/. They stand for a user's, so they never change."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from kit.pytorch import Accelerator
from kit.trainer import iterators, report, training
from kit.trainer.training import extensions, triggers

# With 23 examples in batches of 5, this is in the middle of the second epoch.
SNAPSHOT_AT = 7


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 2))

    def forward(self, x, y):
        loss = F.cross_entropy(self.net(x), y)
        report({"loss": loss}, self)
        return loss


class Points:
    def __init__(self, rows, noise=0.0):
        self.x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
        self.y, self.noise = (self.x[:, 0] > 0).long(), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        shift = torch.randn(4) + np.random.rand() + random.random() if self.noise else 0
        return self.x[index] + self.noise * shift, self.y[index]


SOURCES = {
    "serial": lambda: iterators.SerialIterator(Points(23, 0.1), 5),
    "worker": lambda: DataLoader(Points(23, 0.1), 5, shuffle=True, num_workers=1),
    "multiprocess": lambda: iterators.MultiprocessIterator(Points(23, 0.1), 5, n_processes=2),
    "launch": lambda: iterators.SerialIterator(Points(23), 5),
}


def train(acc, source, out, resume_from=None):
    """The weights and the log after three epochs. A resumed run starts from other seeds."""
    seed = 99 if resume_from else 0
    random.seed(seed)
    np.random.seed(seed)
    acc.manual_seed(seed)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    updater = training.StandardUpdater(SOURCES[source](), optimizer, model, device=acc)
    stop = triggers.EarlyStoppingTrigger(monitor="validation/main/loss", patience=9, max_trigger=(3, "epoch"))
    trainer = training.Trainer(updater, stop, out)
    trainer.extend(extensions.Evaluator(iterators.SerialIterator(Points(7), 4, repeat=False), model))
    trainer.extend(extensions.observe_lr(), trigger=(1, "iteration"))
    trainer.extend(extensions.LinearShift("weight_decay", (0.0, 0.01), (2, 9)))
    trainer.extend(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), trigger=(4, "iteration"))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.snapshot(resume_from=resume_from), trigger=(SNAPSHOT_AT, "iteration"))
    trainer.run()
    log = trainer.get_extension("LogReport").log
    return {
        "weights": nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "log": [{key: value for key, value in row.items() if key != "elapsed_time"} for row in log],
    }


def own_loop(checkpoint, *, resume):
    """An fp16 epoch, a checkpoint and another epoch; or only the last, from the checkpoint."""
    acc = Accelerator("cpu", "fp16", seed=99 if resume else 0)
    model, data = Classifier(), Points(23)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": acc.prepare(model), "optimizer": acc.prepare(optimizer), "acc": acc}

    def epoch(overflow=1.0):
        for x, y in acc.batches((data.x, data.y), 5, shuffle=True):
            optimizer.zero_grad()
            with acc.autocast():
                loss = model(x, y)
            acc.backward(loss * overflow)
            acc.step(optimizer)
            overflow = 1.0

    if resume:
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    else:
        epoch(overflow=1e9)  # so that the stored scale is not the initial one
        acc.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    epoch()
    return {
        "weights": nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "scaler": acc.state_dict()["scaler"],
        "draws": [random.random(), np.random.rand(), torch.rand(()).item()],
    }
