"""Watch a notebook's training steps from inside its kernel."""

from collections import Counter
from itertools import pairwise
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kit.pytorch import Accelerator
from kit.pytorch.batching.gathering import Gatherer
from kit.rehearsal import steps as rehearsal
from tests.second_device.plugin import counts

_steps = []
# The device may be read when an epoch ends, and when a checkpoint is saved.
_pauses = [
    mock.patch.object(*each, autospec=True, side_effect=getattr(*each))
    for each in ((Gatherer, "begin_epoch"), (torch, "save"))
]
_calls = []


def _note(optimizer, *_):
    if not optimizer.param_groups[0]["params"][0].is_cpu:
        _steps.append(
            ((id(optimizer), [each.call_count for each in _calls]), rehearsal._counts.batches, counts())
        )


def start():
    """Also make `acc.accelerated` false, as it is for XLA on the CPU, so that the notebook's run is quick."""
    Accelerator.accelerated = property(lambda self: False, lambda self, value: None)
    _calls[:] = [patch.start() for patch in _pauses]
    register_optimizer_step_post_hook(_note)


def report():
    """Print how often the steps read from the device, leaving out those that follow a pause."""
    reads = [
        now.reads - then.reads
        for (stretch, batches, then), (same, more, now) in pairwise(_steps)
        if same == stretch and more == batches + 1
    ]
    print(f"Steps by their number of reads: {dict(Counter(reads))}")
