"""The programs that wrote stored/161f84c. They stand for a user's, so they never change.

Each takes a folder and the iteration at which its session is cut off, and returns where training ended.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import kit
from kit.pytorch import Accelerator
from kit.trainer import training
from kit.trainer.training import extensions
from tests.released.programs import Classifier, Points

DATA = Points(23)
PIXELS = np.arange(240, dtype=np.uint8).reshape(60, 2, 2)


class Cut(BaseException):
    pass


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def train(checkpoints, rows, cut, lr=0.05):
    acc = Accelerator("cpu", "fp32")
    model = Classifier()
    model.net[0].bias.requires_grad_(False)
    model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters(), lr))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    run = acc.resume(checkpoints, model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in run.epochs(3):
        for x, y in run.batches((DATA.x[rows], DATA.y[rows]), 5, shuffle=True):
            if run.iteration == cut:
                raise Cut
            optimizer.zero_grad()
            acc.backward(model(x, y))
            acc.step(optimizer)
        scheduler.step()
        run.values.setdefault("log", []).append(epoch)
        run.save_best(model.state_dict(), -epoch)
    return acc, model, run


def loop(folder, cut=None, lr=0.05, rows=slice(None)):
    folder = kit.notebook.run_folder(folder, batch=5, data=PIXELS)
    checkpoints = kit.Checkpoints(folder, (1, "iteration"), keep=1, settings={"fold": 1, "x": DATA.x})
    _, model, run = train(checkpoints, rows, cut, lr)
    return [*flat(model), *run.values["log"], *torch.load(run.best_path)["net.3.bias"].tolist()]


def folds(folder, cut=None):
    def train_fold(fold):
        acc, model, _ = train(fold.checkpoints, fold.train, cut if fold.number == 2 else None)
        return acc.predict(model.net, DATA.x[fold.validation]), acc.predict(model.net, DATA.x[:3])

    checkpoints = kit.Checkpoints(folder, (1, "iteration"), keep=1, settings={"width": 6})
    result = kit.data.cross_validate(train_fold, DATA.y, 2, folder=checkpoints)
    return [*result.out_of_fold.ravel().tolist(), *result.test.ravel().tolist()]


def _run_trainer(loader, out, stop, cut, lr=0.05, snapshots=()):
    acc = Accelerator("cpu", "fp32")
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    trainer = training.Trainer(training.StandardUpdater(loader, optimizer, model, device=acc), stop, out)
    trainer.extend(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), trigger=(1, "epoch"))
    for snapshot in snapshots:
        trainer.extend(snapshot, trigger=(1, "iteration"))

    def end(trainer):
        if trainer.updater.iteration == cut:
            raise Cut

    trainer.extend(end, priority=-200)
    trainer.run()
    return flat(model)


def trainer(folder, cut=None, lr=0.05):
    checkpoints = kit.Checkpoints(folder, (1, "iteration"), keep=1)
    return _run_trainer(DataLoader(DATA, 5, shuffle=True), checkpoints, (3, "epoch"), cut, lr)


def distributed_sampler(folder, cut=None):
    """This one was run by 4dcb11f, where such a sampler gave half of the data: four batches to an epoch."""
    loader = DataLoader(DATA, 3, sampler=DistributedSampler(DATA, 2, 0))
    snapshot = extensions.snapshot(autoload=True, n_retains=1)
    return _run_trainer(loader, folder, (2, "epoch"), cut, snapshots=[snapshot])


def position(folder, cut=None):
    batches, path = Accelerator("cpu").batches(torch.arange(23), 5, shuffle=True), folder / "position.pt"
    rows = []
    if path.exists():
        rows, state = torch.load(path)
        batches.load_state_dict(state)
    for number, batch in enumerate(batches, 1):
        rows += batch.tolist()
        if number == cut:
            torch.save((rows, batches.state_dict()), path)
            raise Cut
    return rows
