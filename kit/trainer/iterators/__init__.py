"""Iterators over a data set. A DataLoader can stand in for any of them."""

from kit.trainer.iterators.order_samplers import OrderSampler, ShuffleOrderSampler
from kit.trainer.iterators.parallel import MultiprocessIterator, MultithreadIterator
from kit.trainer.iterators.serial import SerialIterator

__all__ = [
    "MultiprocessIterator",
    "MultithreadIterator",
    "OrderSampler",
    "SerialIterator",
    "ShuffleOrderSampler",
]
