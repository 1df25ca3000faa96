"""Iterators over a dataset. A DataLoader can be used wherever one of them is expected.

The updater and the Evaluator read each of them through `_next_share(group, convert)`. It returns this
process's share of the next global batch, after passing its examples through `convert`.
"""

from kit.trainer.iterators.parallel import MultiprocessIterator, MultithreadIterator
from kit.trainer.iterators.serial import OrderSampler, SerialIterator, ShuffleOrderSampler

__all__ = [
    "MultiprocessIterator",
    "MultithreadIterator",
    "OrderSampler",
    "SerialIterator",
    "ShuffleOrderSampler",
]
