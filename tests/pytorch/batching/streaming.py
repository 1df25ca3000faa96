"""Streams, and a run over them that is cut off, on one process or several."""

import random
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import kit
from kit.errors import KitError
from kit.pytorch import Accelerator
from tests.trainer.programs import Cut

ROWS, BATCH = 46, 4


class Numbers(IterableDataset):
    """It follows torchdata's convention, and forgets its place when it ends."""

    def __init__(self, rows=range(ROWS)):
        self.rows, self.at, self.epoch, self.read = rows, 0, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __iter__(self):
        rows = random.Random(self.epoch).sample(self.rows, len(self.rows))
        if worker := get_worker_info():
            rows = rows[(0, 10, 31)[worker.id] : (10, 31, None)[worker.id]]
        while self.at < len(rows):
            self.at, self.read = self.at + 1, self.read + 1
            yield {"i": rows[self.at - 1], "noise": random.random()}
        self.at = 0


class KnowsOnlyItsEpoch(Numbers):
    def state_dict(self):
        return {"at": 0}


def session(folder, arguments, cut=None, *, is_part=False, epochs=2):
    """Return the batches of the steps that a checkpoint covers, if the run is cut off at step `cut`."""
    acc, seen = Accelerator("cpu", seed=0), []
    parts = {"data": getattr(arguments[0], "dataset", arguments[0])} if is_part else {}
    run = acc.resume(
        kit.Checkpoints(folder, every=(cut or 10**6, "iteration")), model=torch.nn.ReLU(), **parts
    )
    with suppress(Cut):
        for _ in run.epochs(epochs):
            for batch in run.batches(*arguments):
                if run.iteration == cut:
                    raise Cut
                seen.append({name: column.tolist() for name, column in acc.gather(batch).items()})
    return seen


def check_resume(folder, make, cuts, rows=range(ROWS), **options):
    whole = session(folder / "whole", make(), **options)
    order = [row for batch in whole for row in batch["i"]]
    first, second = order[: len(rows)], order[len(rows) :]
    assert sorted(first) == sorted(second) == sorted(rows)
    for cut in cuts:
        parts = [session(folder / str(cut), make(), at, **options) for at in (cut, None)]
        assert parts[0] + parts[1] == whole, cut
    return first, second


def own_part():
    """The last process has few rows, so its stream ends early."""
    ends = [0, *range(ROWS - 3, 0, -20)[: dist.get_world_size() - 1][::-1], ROWS]
    return Numbers(range(*ends[dist.get_rank() : dist.get_rank() + 2]))


def in_own_part_each_row_is_trained_on_once(acc, folder):
    check_resume(folder / "apart", lambda: (own_part(), BATCH), [1, 7])
    check_resume(folder / "shuffled", lambda: (own_part(), BATCH, True), [5])
    check_resume(folder / "same", lambda: (DataLoader(Numbers(), BATCH, num_workers=3),), [5])
    sizes = [acc.batch_rows for _ in acc.batches(own_part(), BATCH)]
    assert (max(sizes), sum(sizes)) == (BATCH, ROWS)
    with acc._strategy.dispatcher.collating_whole():
        batches = acc.batches(own_part(), BATCH, collate_fn=lambda rows: torch.tensor([r["i"] for r in rows]))
        assert sorted(torch.cat([acc.gather(batch) for batch in batches]).tolist()) == list(range(ROWS))
    session(folder / "for one", (own_part(), BATCH), 7)


class Augmenting(IterableDataset):
    def __init__(self):
        self.unseeded = random.Random()

    def __iter__(self):
        return (row + self.unseeded.random() / 2 for row in range(ROWS))


class Disordered(IterableDataset):
    def __iter__(self):
        return iter(random.Random(dist.get_rank()).sample(range(ROWS), ROWS))


def the_same_rows_are_not_taken_for_different_ones(acc):
    rows = torch.cat([acc.gather(batch) for batch in acc.batches(Augmenting(), BATCH)])
    assert rows.long().tolist() == list(range(ROWS))
    with pytest.raises(KitError, match="same rows of the stream in another order"):
        list(acc.batches(Disordered(), BATCH))
