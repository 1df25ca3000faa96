"""A slow Dataset is loaded in other processes, but only while that gives the same batches."""

import functools
import multiprocessing
import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import kit
from kit.pytorch import Accelerator
from kit.pytorch.batching import ahead

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a fork that is safe")
ROWS, BATCH = 16, 2
SETTINGS = {"offset": 0}


class Noisy:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index, self.read(index) + torch.rand(()) + np.random.rand() + random.random()

    def read(self, index):
        return SETTINGS["offset"]


@pytest.fixture
def loaded_here(monkeypatch):
    """Make every Dataset count as slow, and list the numbers of the batches that this process loads."""
    numbers, load_ahead = [], ahead.load_ahead

    def noting(read, request, count, watched):
        return load_ahead(read, lambda number: numbers.append(number) or request(number), count, watched)

    monkeypatch.setattr("kit.pytorch.batching.sources.load_ahead", noting)
    monkeypatch.setattr(ahead, "_timed", lambda load, number, count: (load(number), 60))
    monkeypatch.setitem(SETTINGS, "offset", 0)
    return numbers


def two_epochs(data, between=None, within=None):
    SETTINGS["offset"], seen = 0, []
    batches = Accelerator("cpu", seed=0).batches(data, BATCH, workers=None)
    for _ in range(2):
        for number, batch in enumerate(batches):
            seen.append((batch, torch.rand(()), np.random.randn(), random.random()))
            if within and number == 4:
                within(data)
        if between:
            between(data)
    return seen


def assert_as_when_fast(monkeypatch, loaded_here, make, loads_here, **changes):
    slow = two_epochs(make(), **changes)
    assert len(loaded_here) == loads_here
    monkeypatch.setattr(ahead, "_timed", lambda load, number, count: (load(number), 0))
    torch.testing.assert_close(slow, two_epochs(make(), **changes), atol=0, rtol=0)
    assert not multiprocessing.active_children()


class Local(Noisy):
    def read(self, index):
        return self.function(self, index)


def reading(function, **attributes):
    return lambda: Local(function=function, **{name: make() for name, make in attributes.items()})


def count(self, index):
    self.calls += 1
    return self.calls


def cache(self, index):
    return self.kept.setdefault(index, random.random())


def from_file(self, index):
    self.file.seek(index)
    return self.file.read(1)[0]


def note_late(self, index):
    if index == 8:
        self.large[0] += 1
    return self.large[0]


def hang_elsewhere(self, index):
    if index == 8 and os.getpid() != self.process:
        time.sleep(600)
    return 0


def fail_elsewhere(self, index):
    if index == 8 and os.getpid() != self.process:
        os._exit(1)
    return 0


def remembering():
    return functools.lru_cache(None)(lambda index: random.random())


# Example 8 is in the fifth of eight batches. The first two of each epoch are always loaded here.
DATASETS = {
    "random augmentation": (Noisy, 4),
    "a lambda, which cannot be pickled": (reading(lambda self, index: index), 4),
    "a counter": (reading(count, calls=int), 16),
    "a cache, once it is full": (reading(cache, kept=dict), 10),
    "lru_cache": (reading(lambda self, index: self.kept(index), kept=remembering), 10),
    "an open file": (reading(from_file, file=lambda: Path(__file__).open("rb")), 16),  # noqa: SIM115
    "a lock": (reading(lambda self, index: 0, lock=threading.Lock), 16),
    "another device": (reading(lambda self, index: 0, kept=lambda: torch.ones(2, device="meta")), 16),
    "its own generator": (reading(lambda self, _: self.own.random(), own=lambda: random.Random(0)), 16),
    "a late write to a large array": (reading(note_late, large=lambda: np.zeros(1 << 20)), 12),
    "a worker that dies": (reading(fail_elsewhere, process=os.getpid), 12),
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_slow_dataset_gives_what_a_fast_one_gives(monkeypatch, loaded_here, name):
    assert_as_when_fast(monkeypatch, loaded_here, *DATASETS[name])


def test_a_worker_that_hangs_is_given_up(monkeypatch, loaded_here):
    monkeypatch.setattr(ahead, "_Workers", lambda *job, patience, start=ahead._Workers: start(*job, 1))
    data = reading(hang_elsewhere, process=os.getpid)()
    rows = [index for index, _ in Accelerator("cpu").batches(data, BATCH, workers=None)]
    assert torch.cat(rows).tolist() == list(range(ROWS))
    assert not multiprocessing.active_children()


def test_a_dataset_that_behaves_differently_in_a_worker_is_loaded_here(monkeypatch, loaded_here):
    assert_as_when_fast(monkeypatch, loaded_here, reading(lambda self, index: os.getpid()), 16)


@pytest.mark.parametrize(("when", "loads_here"), [("between", 4), ("within", 10)])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.array.__iadd__(1),
        lambda data: data.tensor.add_(1),
        lambda data: SETTINGS.update(offset=SETTINGS["offset"] + 1),
    ],
)
def test_a_change_takes_effect_at_the_next_batch(monkeypatch, loaded_here, change, when, loads_here):
    make = reading(
        lambda self, index: self.array[0] + self.tensor[0] + SETTINGS["offset"],
        array=lambda: np.zeros(3),
        tensor=lambda: torch.zeros(1 << 21),
    )
    assert_as_when_fast(monkeypatch, loaded_here, make, loads_here, **{when: change})


def test_an_error_is_raised_as_it_is_and_leaves_no_worker(loaded_here):
    with pytest.raises(ZeroDivisionError):
        two_epochs(reading(lambda self, index: 1 / (index - 8))())
    assert loaded_here == [0, 1, 4]
    assert not multiprocessing.active_children()


def test_a_resumed_loop_gets_the_same_augmentation_as_any_number_of_workers(loaded_here):
    def batches(workers):
        return Accelerator("cpu", seed=0).batches(Noisy(), BATCH, shuffle=True, workers=workers)

    expected, first = list(batches(1)), batches(None)
    served = [batch for _, batch in zip(range(3), first, strict=False)]
    (second := batches(None)).load_state_dict(first.state_dict())
    torch.testing.assert_close([*served, *second], expected, atol=0, rtol=0)
    assert loaded_here == [0, 1, 0, 1]
    list(batches(0))
    assert loaded_here == [0, 1, 0, 1]


def test_only_loading_that_takes_long_in_all_counts_as_slow():
    assert ahead._timed(lambda number: time.sleep(0.01), 0, 1000)[1] >= 0.01
    assert ahead._timed(lambda number: time.sleep(0.01), 0, 2)[1] == 0


class Cropping:
    """It keeps generators as albumentations does. Two start alike, for an image and its mask."""

    def __init__(self):
        self.image, self.mask = np.random.default_rng(1), np.random.default_rng(1)
        self.others = [random.Random(), np.random.RandomState(), torch.Generator()]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        python, numpy, generator = self.others
        drawn = python.random(), numpy.rand(), torch.rand((), generator=generator).item()
        return torch.tensor([self.image.random(), self.mask.random(), *drawn])


@pytest.mark.parametrize("route", ["batches", "prepare", "run"])
def test_workers_do_not_repeat_a_datasets_own_random_numbers(route, tmp_path):
    acc, loader = Accelerator("cpu", seed=0), DataLoader(Cropping(), 2, num_workers=2)
    if route == "run":
        run = acc.resume(kit.Checkpoints(tmp_path), model=torch.nn.Linear(1, 1))
        drawn = torch.cat([batch for _ in run.epochs(2) for batch in run.batches(loader)])
    else:
        batches = acc.prepare(loader) if route == "prepare" else acc.batches(Cropping(), 2, workers=2)
        drawn = torch.cat([*batches, *batches])
    assert torch.equal(drawn[:, 0], drawn[:, 1])
    assert [len(column.unique()) for column in drawn.T] == [8] * 5
