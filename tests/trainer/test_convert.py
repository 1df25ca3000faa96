import numpy as np
import pytest
import torch

from kit.pytorch import Accelerator
from kit.trainer.dataset import concat_examples, convert, converter, to_device


@pytest.mark.parametrize(
    ("examples", "expected"),
    [
        ([torch.tensor([1, 2]), torch.tensor([3, 4])], torch.tensor([[1, 2], [3, 4]])),
        ([np.ones(2, np.float32)[::-1], np.zeros(2, np.float32)], torch.tensor([[1.0, 1], [0, 0]])),
        ([1, 2], torch.tensor([1, 2])),
        ([1, 2.5], torch.tensor([1, 2.5])),
        ([True, False], torch.tensor([True, False])),
        ([np.int32(1), np.int32(2)], torch.tensor([1, 2], dtype=torch.int32)),
        ([[1, 2.0], [3, 4.0]], (torch.tensor([1, 3]), torch.tensor([2.0, 4]))),
        ([[np.ones(1, int), np.zeros(1, int)]], (torch.tensor([[1]]), torch.tensor([[0]]))),
        ([([1, 2], 0), ([3, 4], 1)], (torch.tensor([[1, 2], [3, 4]]), torch.tensor([0, 1]))),
        ([(torch.ones(1), 0), (torch.zeros(1), 1)], (torch.tensor([[1.0], [0]]), torch.tensor([0, 1]))),
        ([{"x": 1.0, "y": 0}, {"x": 2.0, "y": 1}], {"x": torch.tensor([1.0, 2]), "y": torch.tensor([0, 1])}),
    ],
)
def test_concat_examples(examples, expected):
    batch = concat_examples(examples)
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected)


def test_padding_for_all_for_each_place_and_for_each_key():
    short, long = torch.ones(1, 2), torch.ones(2, 1)
    assert concat_examples([short, long], padding=0).tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert concat_examples([[1], [2, 2]], padding=0).tolist() == [[1, 0], [2, 2]]
    first, second = concat_examples([([1], [1]), ([2, 2], [2, 2])], padding=(0, -1))
    assert (first.tolist(), second.tolist()) == ([[1, 0], [2, 2]], [[1, -1], [2, 2]])
    assert concat_examples([{"a": [1]}, {"a": [2, 2]}], None, {"a": 9})["a"].tolist() == [[1, 9], [2, 2]]


@pytest.mark.parametrize(
    ("examples", "message"), [([], "empty"), ([[1], [1, 2]], "padding=0"), ([(1, 2), (1,)], "2 parts")]
)
def test_bad_batches_are_explained(examples, message):
    with pytest.raises(ValueError, match=message):
        concat_examples(examples)


def test_devices():
    array = np.ones(2)
    assert to_device(None, array) is array
    assert to_device("meta", {"a": (array, "name")})["a"][0].is_meta
    assert concat_examples([(1, "a"), (2, "b")], torch.device("meta"))[1] == ["a", "b"]
    told = converter()(lambda batch, device: device)
    assert [told([], device) for device in ("cpu", -1, Accelerator("cpu"))] == [torch.device("cpu")] * 3
    assert told([], None) is None
    assert convert.concat_examples is concat_examples
