"""A small problem with prime sizes, trained by the kit and by plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, BATCH = 127, 61


def make_data(rows=ROWS):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(rows, 1, 6, 6, generator=generator), torch.randint(3, (rows,), generator=generator)


def make_model(middle=nn.Identity):
    torch.manual_seed(2)
    return nn.Sequential(nn.Conv2d(1, 4, 3), middle(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def in_order(data, batch_size=BATCH):
    return list(zip(*(part.split(batch_size) for part in data), strict=True))


def train_plainly(model, batches, epochs=2, clip_norm=None):
    optimizer = make_optimizer(model)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
    return model


def take_step(acc, model, optimizer, x, y, clip_norm=None):
    optimizer.zero_grad()
    with acc.autocast():
        loss = F.cross_entropy(model(x), y)
    acc.backward(loss)
    acc.step(optimizer, clip_norm)
    return loss


def train(acc, model, batches, epochs=2, clip_norm=None):
    model, optimizer = acc.prepare(model, make_optimizer(model))
    for _ in range(epochs):
        for x, y in batches:
            take_step(acc, model, optimizer, x, y, clip_norm)
    return model


def difference(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return max((a.cpu().float() - b.cpu().float()).abs().max().item() for a, b in pairs)
