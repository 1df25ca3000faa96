"""What the two back ends have in common."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from kit.errors import KitError

PHASES = ("train", "test", "predict")


class Engine(Protocol):
    kind: str  # "cpu", "gpu" or "tpu"
    count: int
    capability: float  # a GPU's compute capability, else 0

    def scope(self) -> AbstractContextManager[Any]:
        """Variables created in this block are placed on the devices."""

    def owns(self, model: Any, training: bool) -> bool:
        """Whether the model's variables, and for training its optimizer's, are on these devices."""

    def running(self, model: Any) -> AbstractContextManager[Any]:
        """In this block the model's own fit, evaluate and predict take any batch, exactly."""

    def build(self, model: Any, loader: Any) -> None:
        """Create the variables that fit would leave to its first step. `loader` is its EpochIterator."""

    def batches_per_item(self, loader: Any) -> int:
        """How many batches come as one item from the iterator that a train function reads."""


class ModelFunction:
    """Wraps the train, test or predict function that Keras has compiled for a model.

    It stays on the model, so that later calls reuse the compiled code. `Model.compile` removes it.
    """

    def __init__(self, model: Any, phase: str) -> None:
        self.model = model
        self.phase = phase
        self.compiled = getattr(model, f"{phase}_function")

    @classmethod
    @contextmanager
    def wrapping(cls, model: Any) -> Iterator[None]:
        """Wrap each function when Keras makes it, which it can only once the variables are built."""

        def make(phase: str, force: bool = False) -> None:
            if force or not isinstance(getattr(model, f"{phase}_function"), cls):
                getattr(type(model), f"make_{phase}_function")(model, force=True)
                setattr(model, f"{phase}_function", cls(model, phase))

        with ExitStack() as changes:
            for phase in PHASES:
                changes.enter_context(shadowed(model, f"make_{phase}_function", partial(make, phase)))
            yield


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for a while, unseen by Keras's tracking of attributes."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def stand_in_cores() -> int | None:
    """How many CPU devices stand in for a TPU's cores, if that has been said."""
    value = os.environ.get("CPU_NUM_DEVICES")
    if value and not (value.isdecimal() and int(value) > 0):
        raise KitError(f"CPU_NUM_DEVICES is {value!r}. Set it to a number of devices, such as 8.")
    return int(value) if value else None
