"""A plain loop that uses every kind of state, and ways to cut it off."""

import os
import signal

import torch
from torch.utils.data import DataLoader, IterableDataset

import kit
from kit.pytorch import Accelerator
from tests.trainer.programs import Augmented, Classifier, Cut, points, seed_all

DATA = points(23)


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented(DATA)[index] for index in torch.randperm(23).tolist())


SOURCES = {
    "arrays": lambda: (DATA.tensors, 5, True),
    "dataset": lambda: (Augmented(DATA), 5, True),
    "loader": lambda: (DataLoader(Augmented(DATA), 5, shuffle=True),),
    "workers": lambda: (DataLoader(Augmented(DATA), 5, shuffle=True, num_workers=2),),
    "persistent": lambda: (DataLoader(Augmented(DATA), 5, True, num_workers=1, persistent_workers=True),),
    "stream": lambda: (Stream(), 5),
}


def cut(at, how=None):
    """A hook that ends the run inside iteration `at`: with an exception, or with that signal."""

    def hook(run):
        if run.iteration == at:
            if how is None:
                raise Cut
            os.kill(os.getpid(), how)

    return hook


def kill(at):
    return cut(at, signal.SIGKILL)


def train(
    folder,
    source="arrays",
    hook=None,
    *,
    seed=0,
    epochs=3,
    lr=0.05,
    gamma=0.8,
    acc=None,
    plain=False,
    **options,
):
    """`plain` leaves out what differs between devices: dropout and BatchNorm."""
    acc = Accelerator(acc.device if acc else "auto", acc.precision if acc else "fp32")
    seed_all(seed)
    acc._strategy.randomness.shuffler.manual_seed(seed)
    if acc.accelerated or acc.device.type == "xla":
        acc._strategy.backend.seed(seed)
    # A process's share of the last batch is one row, too few for BatchNorm.
    model = Classifier(dropout=0.3 * (not plain), norm=not plain and acc.process_count == 1)
    model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters(), lr))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    checkpoints = kit.Checkpoints(folder, **{"every": (2, "iteration"), **options})
    run = acc.resume(checkpoints, model=model, optimizer=optimizer, scheduler=scheduler)
    losses, arguments = (
        run.values.setdefault("losses", []),
        SOURCES[source]() if isinstance(source, str) else source,
    )
    for epoch in run.epochs(epochs):
        if epoch:
            scheduler.step()  # Before the batches, where a resumed epoch runs it a second time.
        total = run.values["total"] = torch.zeros((), device=acc.device)
        for x, y in run.batches(*arguments):
            optimizer.zero_grad()
            with acc.autocast():
                loss = model(x, y)
            acc.backward(loss)
            total += loss.detach()
            if hook:
                hook(run)
            acc.step(optimizer)
        losses.append(total.item())
        run.save_best(model.state_dict(), -losses[-1])
    run.model, run.optimizer = model, optimizer
    return run


def outcome(run):
    weights = {name: tensor.cpu() for name, tensor in run.model.state_dict().items()}
    best = torch.load(run.best_path)
    return weights, best, run.values["losses"], run.iteration, run.optimizer.param_groups[0]["lr"]


def assert_same(first, second):
    torch.testing.assert_close(outcome(first), outcome(second), rtol=0, atol=0)


def cut_off(folder, source, at, **options):
    try:
        train(folder, source, cut(at), **options)
    except Cut:
        return
    raise AssertionError(f"The run ended before iteration {at}.")
