import copy
import pickle
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from kit.errors import KitError
from kit.trainer import training
from kit.trainer.dataset import concat_examples
from kit.trainer.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator
from kit.trainer.iterators.adapters import LoaderIterator
from tests.trainer.programs import Augmented, points, seed_all

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
sizes = st.integers(1, 12)


def trace(iterator, batches):
    """The batches with the iterator's position, and the global generator's, after each."""
    steps = []
    with iterator:
        for _, batch in zip(range(batches), iterator, strict=False):
            place = (iterator.epoch, iterator.epoch_detail, iterator.previous_epoch_detail)
            steps.append((batch, place, iterator.is_new_epoch, iterator.current_position, np.random.rand()))
    return steps


@seeded
@given(sizes, sizes, st.booleans())
def test_repeating_gives_full_batches_and_each_example_once_an_epoch(rows, batch_size, shuffle):
    iterator, seen = SerialIterator(list(range(rows)), batch_size, shuffle=shuffle), []
    assert iterator.previous_epoch_detail is None
    for _ in range(3 * rows):
        before, batch = len(seen), iterator.next()
        seen += batch
        assert type(batch) is list
        assert len(batch) == batch_size
        assert (iterator.epoch, iterator.current_position) == divmod(len(seen), rows)
        assert iterator.epoch_detail == pytest.approx(len(seen) / rows)
        assert iterator.previous_epoch_detail == pytest.approx(before / rows)
        assert iterator.is_new_epoch == (before // rows != len(seen) // rows)
    for start in range(0, len(seen), rows):
        epoch = seen[start : start + rows]
        assert (sorted(epoch) if shuffle else epoch) == list(range(rows))


@seeded
@given(st.integers(0, 12), sizes)
def test_without_repeat_the_last_batch_is_short_and_reset_starts_again(rows, batch_size):
    data = list(range(rows))
    iterator = SerialIterator(data, batch_size, repeat=False, shuffle=False)
    for _ in range(2):
        assert list(iterator) == [data[start : start + batch_size] for start in range(0, rows, batch_size)]
        assert iterator.epoch_detail == min(rows, 1)
        iterator.reset()


@seeded
@given(
    sizes, sizes, st.booleans(), st.integers(0, 10), st.sampled_from([SerialIterator, MultithreadIterator])
)
def test_a_loaded_iterator_goes_on_as_the_saved_one(rows, batch_size, repeat, taken, kind):
    first, second = (kind(list(range(rows)), batch_size, repeat) for _ in range(2))
    trace(first, taken)
    next(second)
    second.load_state_dict(first.state_dict())
    seed_all(1)
    expected = trace(first, 10)
    seed_all(1)
    assert trace(second, 10) == expected


def assert_same_as_serial(kind, rows, batch_size, repeat, **options):
    seed_all(0)
    expected = trace(SerialIterator(list(range(rows)), batch_size, repeat), 12)
    seed_all(0)
    assert trace(kind(list(range(rows)), batch_size, repeat, **options), 12) == expected


@seeded
@given(sizes, sizes, st.booleans())
def test_threads_give_the_serial_batches(rows, batch_size, repeat):
    assert_same_as_serial(MultithreadIterator, rows, batch_size, repeat, n_threads=3)


@pytest.mark.parametrize(
    ("rows", "batch_size", "repeat", "tasks"), [(11, 2, True, 5), (11, 3, False, None), (2, 5, True, None)]
)
def test_processes_give_the_serial_batches(rows, batch_size, repeat, tasks):
    options = {"n_processes": 2, "n_prefetch": 3, "maxtasksperchild": tasks}
    assert_same_as_serial(MultiprocessIterator, rows, batch_size, repeat, **options)


def test_augmentation_differs_between_epochs_but_not_between_process_counts():
    def two_epochs(processes):
        seed_all(0)
        with MultiprocessIterator(Augmented(points(4)), 4, shuffle=False, n_processes=processes) as iterator:
            return torch.stack([concat_examples(next(iterator))[0] for _ in range(2)])

    one = two_epochs(1)
    assert torch.equal(one, two_epochs(3))
    assert len((one - points(4).tensors[0]).unique()) == one.numel()


class Troubled:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            raise OSError("unreadable picture")
        time.sleep(0.2)
        return index


def test_a_worker_that_is_slow_warns_and_one_that_fails_raises():
    with MultiprocessIterator(Troubled(), 1, shuffle=False, n_processes=1, dataset_timeout=0.001) as iterator:
        with pytest.warns(MultiprocessIterator.TimeoutWarning, match="dataset_timeout"):
            assert next(iterator) == [0]
        iterator.dataset_timeout = None
        with pytest.raises(OSError, match="unreadable picture"):
            next(iterator)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("make", [MultithreadIterator, lambda *args: MultiprocessIterator(*args, 1)])
def test_a_copy_of_a_started_iterator_goes_on_by_itself(make, duplicate):
    with make(range(9), 2, True, True) as iterator:
        next(iterator)
        with duplicate(iterator) as other:
            batches = [next(other), next(other)]
        assert [next(iterator), next(iterator)] == batches


def test_the_default_order_is_numpys_permutation():
    np.random.seed(3)
    expected = [np.random.permutation(6).tolist() for _ in range(2)]
    np.random.seed(3)
    iterator = SerialIterator(range(6), 6)
    assert [next(iterator), next(iterator)] == expected


def test_an_order_sampler_decides_the_order_and_the_length_of_an_epoch():
    iterator = SerialIterator("abcd", 2, order_sampler=lambda order, position: [3, 3, 0])
    assert [next(iterator), next(iterator)] == [["d", "d"], ["a", "d"]]
    assert iterator.epoch_detail == pytest.approx(4 / 3)
    shrinking = SerialIterator("abcd", 4, order_sampler=lambda order, position: order[1:])
    with pytest.raises(ValueError, match="3 indices at first"):
        next(shrinking)


@pytest.mark.parametrize("kind", [SerialIterator, MultithreadIterator, MultiprocessIterator])
def test_bad_arguments(kind):
    with pytest.raises(ValueError, match="not both"):
        kind([1], 1, shuffle=False, order_sampler=lambda order, position: order)
    with pytest.raises(ValueError, match="batch_size"):
        kind([1], 0)
    with pytest.raises(ValueError, match="empty"):
        kind([], 1)
    with pytest.raises(TypeError, match="DataLoader directly"):
        kind(DataLoader([1]), 1)


def updater_of(iterator):
    return training.StandardUpdater(iterator, None, None)


@pytest.mark.parametrize("dataset", [points(9), Subset(Subset(points(9), [8, 1, 5, 3]), range(1, 4))])
def test_sliced_batches_equal_stacked_examples(dataset, monkeypatch):
    seed_all(0)
    iterator = SerialIterator(dataset, 2)
    expected = [concat_examples(next(iterator)) for _ in range(8)]
    monkeypatch.delattr(TensorDataset, "__getitem__")  # Reading single examples would now fail.
    seed_all(0)
    updater = updater_of(SerialIterator(dataset, 2))
    torch.testing.assert_close([updater.next_batch() for _ in range(8)], expected)


def test_subclasses_are_never_sliced():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return (2 * self.tensors[0][index],)

    class Repeating(SerialIterator):
        def next(self):
            return 2 * super().next()

    assert updater_of(SerialIterator(Doubled(torch.ones(2)), 1)).next_batch()[0].tolist() == [2]
    assert updater_of(Repeating(TensorDataset(torch.ones(2)), 1)).next_batch()[0].tolist() == [1, 1]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(7))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(7), 3, shuffle=True),
        lambda: DataLoader(range(7), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(Stream(), 3),
    ],
)
def test_a_loader_gives_the_batches_of_a_plain_loop(make):
    seed_all(0)
    loader = make()
    expected = [(batch.tolist(), len(batch) == 1) for _ in range(3) for batch in loader]
    seed_all(0)
    iterator, seen = LoaderIterator(make(), repeat=True), []
    for _ in range(9):
        seen.append((next(iterator).tolist(), iterator.is_new_epoch))
        iterator.finalize()
    assert seen == expected
    assert iterator.epoch_detail == 3


def test_loader_batches_pass_through_concat_examples():
    data = points(2)
    for collate in (None, list):
        batch = next(LoaderIterator(DataLoader(data, 2, collate_fn=collate), repeat=True))
        torch.testing.assert_close(concat_examples(batch), data.tensors)


def test_a_loader_that_runs_dry_is_an_error_and_no_endless_loop():
    class Once(IterableDataset):
        examples = iter(range(2))

        def __iter__(self):
            return self.examples

    iterator = LoaderIterator(DataLoader(Once(), 2), repeat=True)
    next(iterator)
    with pytest.raises(KitError, match="from the beginning each time"):
        next(iterator)
    with pytest.raises(ValueError, match="no batches"):
        LoaderIterator(DataLoader([1], 2, drop_last=True), repeat=True)
