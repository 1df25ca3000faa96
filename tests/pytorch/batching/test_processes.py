"""Streams, loading ahead and gathering in three processes."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kit
from kit.errors import KitError
from kit.pytorch.batching import ahead
from kit.pytorch.launching.group import DistributedGroup
from tests.isolated import Worker
from tests.pytorch.batching import streaming
from tests.pytorch.batching.test_loading_ahead import Noisy

THREE_PROCESSES = Worker(processes=3)


def test_streams_that_differ_between_processes(tmp_path):
    THREE_PROCESSES.run(streaming.in_own_part_each_row_is_trained_on_once, tmp_path)
    with pytest.raises(KitError, match="Finish that epoch with 3 processes"):
        streaming.session(tmp_path / "for one", (streaming.Numbers(range(23)), streaming.BATCH))


def test_streams_that_only_seem_to_differ():
    THREE_PROCESSES.run(streaming.the_same_rows_are_not_taken_for_different_ones)


def one_process_loads_ahead(acc):
    def epoch(seconds):
        acc.manual_seed(0)
        with (
            mock.patch.object(ahead, "_timed", lambda load, number, count: (load(number), seconds)),
            mock.patch.object(ahead, "_receive", side_effect=ahead._receive) as received,
        ):
            return [acc.gather(batch) for batch in acc.batches(Noisy(), 3, workers=None)], received.call_count

    (expected, _), (got, received) = epoch(0), epoch(60 * acc.is_main)
    torch.testing.assert_close(got, expected, atol=0, rtol=0)
    assert received == 5 * acc.is_main


def test_only_one_process_may_find_its_dataset_slow():
    THREE_PROCESSES.run(one_process_loads_ahead)


def tensors_are_not_pickled(acc, folder):
    def objects_sent(rows):
        data, checkpoints = (np.ones((rows, 2)), np.zeros(rows, int)), kit.Checkpoints(folder / str(rows))
        with mock.patch.object(DistributedGroup, "announce", side_effect=group.announce) as announced:
            options = {"batch_size": 7, "validation": data, "checkpoints": checkpoints, "verbose": False}
            acc.fit(torch.nn.Linear(2, 2), data, loss=F.cross_entropy, **options)
        return sum(call.args[0].endswith("process's value") for call in announced.call_args_list)

    group = acc._strategy.group
    _, few, many = map(objects_sent, (7, 14, 70))
    assert few == many > 0
    whole = {"flags": torch.arange(7) % 2 == 0, "pair": (torch.arange(7) + 2**60, torch.rand(7, 2).half())}
    with mock.patch.object(DistributedGroup, "gather_objects", side_effect=AssertionError):
        torch.testing.assert_close(acc.gather(acc.shard(whole)), whole, atol=0, rtol=0)
    ragged = acc.gather(torch.ones(len(acc.shard(torch.ones(4))), group.rank + 1))
    assert [len(row) for row in ragged] == [1, 1, 2, 3]


def test_fit_sends_no_objects_at_each_step(tmp_path):
    THREE_PROCESSES.run(tensors_are_not_pickled, tmp_path)
