"""One problem in every form that a batch can take, and what plain PyTorch makes of it on whole batches."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from kit.trainer import report

# Three processes get uneven shares, and then a batch that leaves one of them without a row. That last
# batch also has as many rows as most batches have fields, and a full one as many as an example has features.
ROWS, BATCH, CLASSES = 16, 7, 3
_generator = torch.Generator().manual_seed(1)
X = torch.randn(ROWS, BATCH, generator=_generator)
Y = torch.randint(CLASSES, (ROWS,), generator=_generator)
# The second process's share of the first batch is ignored altogether.
IGNORED = Y.masked_fill(torch.isin(torch.arange(ROWS), torch.tensor([0, 3, 4, 8, 9, 15])), -100)
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])
NAMES = [f"{row}.png" for row in range(ROWS)]
BOXES = [torch.full((row % 3, 4), float(row)) for row in range(ROWS)]

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Encoding(collections.UserDict):
    """A mapping that is no dict, like a tokenizer's output."""


class Net(nn.Module):
    """Returns scores without labels, and reports and returns the loss with them."""

    def __init__(self, class_weights=None):
        super().__init__()
        torch.manual_seed(2)
        self.linear = nn.Linear(BATCH, CLASSES)
        self.register_buffer("class_weights", class_weights)

    def forward(self, x, y=None):
        scores = self.linear(x)
        if y is None:
            return scores
        loss = F.cross_entropy(scores, y, self.class_weights)
        report({"loss": loss}, self)
        return loss


class TakesTheBatch(Net):
    def forward(self, batch):
        scores = self.linear(batch.x)
        return {"loss": F.cross_entropy(scores, batch.y), "logits": scores}


class ReturnsAMapping(Net):
    def forward(self, x, labels=None, **_):
        scores = self.linear(x)
        return {"loss": None if labels is None else F.cross_entropy(scores, labels), "logits": scores}


class ChecksItsLists(Net):
    def forward(self, x, y=None, names=None, boxes=None):
        if names is not None:
            rows = [NAMES.index(name) for name in names]
            assert [len(each) for each in boxes] == [len(BOXES[row]) for row in rows]
            assert len(rows) == len(x)
            assert x.is_xla or torch.equal(x.cpu(), X[rows])
        return super().forward(x, y)


class TakesViews(Net):
    def forward(self, views, y=None):
        return super().forward(views[0] - views[1], y)


class TimeFirst(Net):
    def forward(self, x, y=None):
        return super().forward(x.T, y)


class Reconstructs(Net):
    def forward(self, x):
        scores = self.linear(x)
        return {"loss": (scores - x[:, :CLASSES]).square().mean(), "logits": scores}


class Smooths(Net):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(self.linear(x), y, self.class_weights, label_smoothing=0.2) / 2}


class HasSeveralTerms(Net):
    def forward(self, x, y, other):
        scores = self.linear(x)
        terms = F.cross_entropy(scores, y) + 0.3 * F.cross_entropy(-scores, other, self.class_weights)
        return {"loss": terms + 0.1 * scores.square().mean()}


class Normalises(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, track_running_stats=False)

    def forward(self, x, y):
        return super().forward(self.norm(self.linear(x).repeat(1, 3)[:, None, :BATCH])[:, 0] + x, y)


class Gathers(Net):
    """A contrastive loss and a Dice loss over the whole batch, beside an ordinary mean."""

    gather = staticmethod(lambda rows: rows)

    def forward(self, x, y):
        scores = self.linear(x)
        left, right, labels = self.gather((scores, self.linear(x.flip(1)), F.one_hot(y, CLASSES)))
        pairs = F.cross_entropy(left @ right.T, torch.arange(len(left), device=x.device))
        dice = (left.softmax(1) * labels).sum() / (left.softmax(1).square().sum() + labels.sum())
        return {"loss": 0.2 * pairs - dice + 0.1 * scores.square().mean()}


def _without_damaged(examples):
    return tuple(default_collate([example for example in examples if example is not None]))


def _without_two(examples):
    return tuple(default_collate([(x, y) for x, y in examples if x[0] not in (X[1, 0], X[10, 0])]))


def _with_lists(examples):
    x, y, names, boxes = zip(*examples, strict=True)
    return torch.stack(x), torch.stack(y), list(names), list(boxes)


def _time_first(examples):
    x, y = default_collate(examples)
    return x.T, y


def _spread(model, batch):
    return model(*batch)


def _by_keyword(model, batch):
    return model(**batch)


def _whole(model, batch):
    return model(batch)


@dataclasses.dataclass
class Kind:
    examples: list
    model: Callable = Net
    collate: Callable = default_collate
    call: Callable = _spread
    arrays: object = None  # The same data as columns.
    weight: Callable | None = None  # What the loss's mean is divided by.
    needs_collate: bool = False  # Only `collate` can make its batches.
    rows_first: bool = True
    routes: tuple = ()  # If given, only these routes apply.
    has_exact_logs: bool = True  # Whether the reported loss equals that of the whole batch too.

    def batches(self, size=BATCH):
        return [self.collate(self.examples[start : start + size]) for start in range(0, ROWS, size)]

    def loss(self, model, batch):
        output = self.call(model, batch)
        return output["loss"] if isinstance(output, dict) else output


def _rows(make, *columns):
    return [make(*row) for row in zip(*columns, strict=True)]


def _pairs(*columns):
    return list(zip(*columns, strict=True))


KINDS = {
    "tuple": Kind(_pairs(X, Y), arrays=(X, Y)),
    "numpy": Kind(_pairs(X.numpy(), Y.numpy()), arrays=[X.double().numpy(), Y.int().numpy()]),
    "list": Kind(_rows(lambda *row: list(row), X, Y)),
    "dict": Kind(
        _rows(lambda x, y, name: {"y": y, "x": x, "name": name}, X, Y, NAMES),
        call=lambda model, batch: model(batch["x"], batch["y"]),
        arrays={"y": Y, "x": X, "name": np.array(NAMES)},
    ),
    "namedtuple": Kind(_rows(Pair, X, Y), TakesTheBatch, call=_whole, arrays=Pair(X, Y)),
    "dataclass": Kind(
        _rows(Record, X, Y),
        TakesTheBatch,
        lambda examples: Record(*default_collate([(each.x, each.y) for each in examples])),
        _whole,
        Record(X, Y),
    ),
    "mapping with a loss": Kind(
        _rows(lambda x, y: Encoding(x=x, labels=y), X, Y), ReturnsAMapping, call=_by_keyword
    ),
    "arrays without labels": Kind(list(X.numpy()), Reconstructs, call=_whole, arrays=X),
    "nested": Kind(_pairs(_pairs(2 * X, X), Y), TakesViews, arrays=((2 * X, X), Y)),
    "names and boxes": Kind(
        _pairs(X, Y, NAMES, BOXES),
        ChecksItsLists,
        _with_lists,
        arrays=(X, Y, NAMES, BOXES),
        needs_collate=True,
    ),
    "time first": Kind(_pairs(X, Y), TimeFirst, _time_first, needs_collate=True, rows_first=False),
    "ignored labels": Kind(_pairs(X, IGNORED), arrays=(X, IGNORED), weight=lambda x, y: (y != -100).sum()),
    "class weights": Kind(
        _pairs(X, Y),
        functools.partial(Net, CLASS_WEIGHTS),
        arrays=(X, Y),
        weight=lambda x, y: CLASS_WEIGHTS.to(y.device)[y].sum(),
    ),
}


LOOPS = ("prepared loader", "prepared stream", "batches drawn ahead", "Trainer, iterator", "Trainer, loader")
TRAINING = (*LOOPS, "Trainer, accumulating")
COUNTING = (*TRAINING, "batches with a collate function", "gather", "predict, loader")
_weighted = functools.partial(Net, CLASS_WEIGHTS)
# The second process's share of the first batch is damaged altogether, and so is the example that the third
# process would borrow from the last batch.
_damaged = [None if row in (0, 3, 4, 9, 14) else pair for row, pair in enumerate(_pairs(X, Y))]
KINDS |= {
    "ignored labels, no weight": Kind(_pairs(X, IGNORED), routes=TRAINING),
    "class weights, no weight": Kind(_pairs(X, Y), _weighted, routes=TRAINING),
    "label smoothing": Kind(_pairs(X, IGNORED), functools.partial(Smooths, CLASS_WEIGHTS), routes=TRAINING),
    "several terms": Kind(
        _pairs(X, IGNORED, Y),
        functools.partial(HasSeveralTerms, CLASS_WEIGHTS),
        routes=TRAINING,
        has_exact_logs=False,
    ),
    "batch norm": Kind(_pairs(X, Y), Normalises, routes=LOOPS),
    "gathered": Kind(_pairs(X, Y), Gathers, routes=LOOPS),
    "damaged examples": Kind(_damaged, collate=_without_damaged, needs_collate=True, routes=COUNTING),
    "filtered examples": Kind(_pairs(X, Y), collate=_without_two, needs_collate=True, routes=COUNTING),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1.0)


def trained_plainly(kind, size=BATCH):
    """The weights after one epoch, and each step's loss."""
    model, losses = kind.model(), []
    optimizer = sgd(model)
    for batch in kind.batches(size):
        optimizer.zero_grad()
        with mock.patch.object(F, "batch_norm", inspect.unwrap(F.batch_norm)):  # In a worker, it is patched.
            losses.append(kind.loss(model, batch))
        losses[-1].backward()
        optimizer.step()
    return model.state_dict(), [loss.item() for loss in losses]
