"""The iterator base class, and converters that turn a list of examples into a batch."""

from kit.trainer.dataset import convert, iterator
from kit.trainer.dataset.convert import Converter, concat_examples, converter, to_device
from kit.trainer.dataset.iterator import Iterator

__all__ = ["Converter", "Iterator", "concat_examples", "convert", "converter", "iterator", "to_device"]
