import itertools
import pathlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.pytorch.backend import pinned
from kit.pytorch.batching.rows import Layout, join_rows
from kit.pytorch.launching.group import Group
from kit.trainer import training
from tests.pytorch.batching import positions


@pytest.fixture
def acc():
    return Accelerator("cpu", "fp32")


@pytest.mark.parametrize("source", positions.SOURCES)
@pytest.mark.parametrize("cut", [2, 4, 7])
def test_a_saved_position_gives_the_remaining_batches(acc, source, cut, tmp_path):
    positions.check(acc, source, cut, tmp_path)


@pytest.mark.parametrize("source", ["dataset", "loader"])
def test_skipping_to_a_position_loads_no_skipped_row(acc, source):
    first, second = positions.Noisy(), positions.Noisy()
    batches, resumed = (positions.SOURCES[source](acc, data) for data in (first, second))
    list(itertools.islice(batches, 3))
    resumed.load_state_dict(batches.state_dict())
    list(resumed)
    assert sorted(first.loaded + second.loaded) == list(range(len(first)))


def test_a_position_in_other_data_is_refused(acc):
    batches = acc.batches(torch.arange(9), 3)
    next(iter(batches))
    with pytest.raises(KitError, match="3 batches, but this one has 5"):
        acc.batches(torch.arange(9), 2).load_state_dict(batches.state_dict())
    with pytest.raises(KitError, match="not a state of batches"):
        batches.load_state_dict(acc.state_dict())


class Eager:
    def __iter__(self):
        return iter(torch.randperm(10).view(5, 2).tolist())

    def __len__(self):
        return 5


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(positions.Noisy(), 3, shuffle=True),
        lambda: DataLoader(positions.Noisy(), 3, shuffle=True, num_workers=1),
        lambda: DataLoader(positions.Noisy(), 3, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(positions.Noisy(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(positions.Noisy(), batch_sampler=Eager()),
        lambda: DataLoader(positions.Noisy(), batch_sampler=Eager(), num_workers=1),
        lambda: DataLoader(Subset(TensorDataset(torch.arange(9)), [8, -2, 1]), 2, shuffle=True),
        lambda: Doubling(range(9), 2, shuffle=True),
    ],
)
def test_a_prepared_loader_draws_what_a_plain_loop_draws(make):
    def two_epochs(wrap):
        loader = wrap(Accelerator("cpu"), make())
        return [[(batch, torch.rand(())) for batch in loader] for _ in range(2)]

    torch.testing.assert_close(two_epochs(Accelerator.prepare), two_epochs(lambda _, it: it), atol=0, rtol=0)


def test_a_list_of_arrays_is_examples_unless_it_is_fields(acc):
    x = np.arange(24.0).reshape(6, 4)
    assert torch.equal(next(iter(acc.batches(list(x), 5))), torch.tensor(x[:5]).float())
    assert [tuple(part.shape) for part in next(iter(acc.batches([x, x[:, :1]], 5)))] == [(5, 4), (5, 1)]
    for ambiguous in ([x, x], list(x[:3])):
        with pytest.raises(ValueError, match=r"is ambiguous.*as a tuple.*stack them"):
            acc.batches(ambiguous, 5)


def test_images_of_one_height_are_examples(acc):
    assert acc.predict(
        lambda x: x.sum((1, 2)), [np.ones((4, width)) for width in range(1, 11)], 1
    ).tolist() == [4 * width for width in range(1, 11)]


def test_as_many_fields_as_rows_are_still_fields():
    second = Group()
    second.rank, second.size = 1, 2
    x, y = torch.arange(6.0).view(2, 3), torch.arange(2)
    torch.testing.assert_close(
        Layout().cut([[x, y], [x, -x]], second).data, [[x[1:], y[1:]], [x[1:], -x[1:]]]
    )
    joined = join_rows([[x, x[:, :1]], [-x, x[:, 1:2]]], [2, 2], [(0, slice(2)), (1, slice(2))])
    assert [tuple(field.shape) for field in joined] == [(4, 3), (4, 1)]


def test_values_that_torch_cannot_collate_stay_lists(acc):
    examples = [{"x": torch.ones(2), "file": pathlib.Path(name), "note": None} for name in "ab"]
    (batch,) = acc.batches(examples, 2)
    assert (batch["x"].shape, batch["file"], batch["note"]) == (
        (2, 2),
        [e["file"] for e in examples],
        [None] * 2,
    )


def test_a_detection_batch_is_split_by_image_although_it_has_as_many_as_channels():
    second = Group()
    second.rank, second.size = 1, 2
    images = tuple(torch.ones(3, 4, width) for width in (5, 6, 7))
    targets = tuple({"boxes": torch.ones(count, 4)} for count in (3, 1, 3))
    (mine, boxes), rows = Layout().cut((images, targets), second)
    assert (rows.total, rows.own, type(mine)) == (3, 1, tuple)
    assert (mine[0] is images[2], boxes[0] is targets[2]) == (True, True)


IMAGES = TensorDataset(torch.full((4, 5, 5, 3), 51, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (lambda acc: acc.batches(IMAGES, 4), ((4, 3, 5, 5), 0.2)),
        (lambda acc: acc.batches(IMAGES, 4, scale_images=False), ((4, 5, 5, 3), 51)),
        (lambda acc: acc.prepare(DataLoader(IMAGES, 4)), ((4, 5, 5, 3), 51)),
        (lambda acc: acc.prepare(DataLoader(IMAGES, 4), scale_images=True), ((4, 3, 5, 5), 0.2)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_source_decides_about_images_and_never_the_route(acc, source, expected):
    model, batches = nn.Linear(1, 1), source(acc)
    updater = training.StandardUpdater(batches, torch.optim.SGD(model.parameters()), model, device=acc)
    for x in (next(iter(batches))[0], acc.predict(nn.Identity(), batches), updater.next_batch()[0]):
        assert (tuple(x.shape), x.max().item()) == (expected[0], pytest.approx(expected[1]))


def test_images_served_in_both_forms_get_one_warning(acc):
    list(acc.prepare(DataLoader(IMAGES, 4)))
    with pytest.warns(UserWarning, match="both as they are and as floats") as caught:
        results = [acc.predict(nn.Identity(), IMAGES) for _ in range(2)]
    assert (len(caught), results[0].max()) == (1, pytest.approx(0.2))


def test_an_expanded_tensor_can_be_pinned(monkeypatch):
    # No CPU can pin, so only the allocation is stood in for.
    allocate = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: allocate(tensor))
    expanded = torch.arange(3).expand(2, 3)
    assert torch.equal(pinned(expanded), expanded)
    channels_last = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert pinned(channels_last).stride() == channels_last.stride()
