import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from kit.pytorch import Accelerator

X = torch.arange(22.0).reshape(11, 2)
DATA = TensorDataset(X, torch.arange(11))


@pytest.fixture
def acc():
    return Accelerator("cpu")


def test_lists_strings_and_arrays_give_a_row_per_input(acc):
    def describe(x):
        firsts = [int(value) for value in x[:, 0]]
        return {
            "text": [f"row {first}" for first in firsts],
            "array": x.numpy(),
            "found": [{"boxes": torch.ones(first % 3, 4)} for first in firsts],
            "padded": torch.ones(len(x), max(firsts)),
            "name": "constant",
            "cache": object(),
        }

    for batch_size in (1, 2, 4, 11):
        result = acc.predict(describe, X, batch_size)
        assert result["text"] == [f"row {2 * row}" for row in range(11)]
        np.testing.assert_array_equal(result["array"], X.numpy())
        assert [len(each["boxes"]) for each in result["found"]] == [2 * row % 3 for row in range(11)]
        assert (len(result["padded"]), result["name"], result["cache"]) == (11, "constant", None)


def test_as_many_heads_as_rows_are_told_from_a_list_of_rows(acc):
    heads, rows = acc.predict(lambda x: [x, -x], X, 2), acc.predict(lambda x: [*x], X, 2)
    torch.testing.assert_close((heads, rows), ([X, -X], list(X)))


@pytest.mark.parametrize("function", [lambda x: str(x), lambda x: [1, 2], lambda x: x.sum(), lambda x: None])
def test_output_without_rows_is_refused(acc, function):
    with pytest.raises(ValueError, match="a row of output for each input"):
        acc.predict(function, X, 4)


class Shuffles(Sampler):
    def __iter__(self):
        return iter(random.sample(range(1, 11), 10))


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, range(11)),
        ({"batch_size": 4, "sampler": SubsetRandomSampler([7, 2, 9, 4, 0])}, [7, 2, 9, 4, 0]),
        ({"batch_size": 4, "sampler": [7, 2, 9]}, [7, 2, 9]),
        ({"batch_size": 4, "sampler": WeightedRandomSampler([1.0] * 11, 5)}, range(11)),
        ({"batch_size": 4, "sampler": Shuffles()}, range(1, 11)),
        ({"batch_sampler": BatchSampler(RandomSampler(DATA), 4, True)}, range(11)),
        ({"batch_sampler": [[5, 1], [3]]}, [5, 1, 3]),
        ({"batch_size": None, "sampler": BatchSampler(RandomSampler(DATA), 4, True)}, range(11)),
    ],
)
def test_a_loader_is_read_in_a_known_order_and_disturbs_no_generator(acc, options, order):
    before = random.getstate(), torch.get_rng_state().tolist()
    assert torch.equal(acc.predict(nn.Identity(), DataLoader(DATA, **options)), X[list(order)])
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_a_loader_keeps_its_batch_size_unless_one_is_given(acc):
    def sizes(inputs, *size):
        return set(acc.predict(lambda x: [len(x)] * len(x), inputs, *size))

    loader = DataLoader(DATA, 8)
    assert sizes(loader) == sizes(acc.prepare(loader)) == sizes(acc.batches(DATA, 8, shuffle=True)) == {8}
    assert (sizes(loader, 3), sizes(loader, 1024), sizes(X)) == ({3}, {11}, {11})


def test_labels_are_left_out_of_what_the_model_cannot_take(acc):
    model, y = nn.Sequential(nn.Identity()), torch.arange(11)
    for inputs in (
        (X, y),
        {"image": X, "label": y, "id": y},
        DataLoader([{"pixels": x, "y": 0} for x in X], 4),
    ):
        assert torch.equal(acc.predict(model, inputs), X)
    assert torch.equal(acc.predict(lambda a, b: a + b, DataLoader(TensorDataset(X, X, y), 4)), 2 * X)
    assert torch.equal(acc.predict(lambda x: x, {"x": X, "mask": X}), X)
    with pytest.raises(TypeError, match=r"no parameter 'mask'.*no field 'attention_mask'"):
        acc.predict(lambda x, attention_mask=None: x, {"x": X, "mask": X})


def test_a_detection_loader_gives_the_model_its_tuple_of_images(acc):
    examples = [(torch.ones(3, row + 1, 2), {"boxes": torch.ones(row, 4)}) for row in range(7)]
    loader = DataLoader(examples, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    assert acc.predict(lambda images, targets=None: [i.shape[1] for i in images], loader) == [*range(1, 8)]


def test_the_models_behind_a_function_are_evaluated(acc):
    model = nn.Dropout(0.9)
    for function in (model.forward, lambda x: model(x), functools.partial(lambda m, x: m(x), model)):
        assert torch.equal(Accelerator("cpu").predict(function, X), X)
        assert model.training


def test_batches_of_a_stream_keep_their_collate_fn(acc):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.ones(5, 2))

    batches = acc.batches(Stream(), 2, collate_fn=lambda rows: 3 * torch.stack(rows))
    assert acc.predict(torch.nn.Identity(), batches).tolist() == [[3, 3]] * 5
