"""What the two back ends have in common."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from kit.errors import KitError
from kit.keras.patches import shadowed

PHASES = ("train", "test", "predict")


class Engine(Protocol):
    kind: str  # "cpu", "gpu" or "tpu"
    count: int
    capability: float  # a GPU's compute capability, else 0

    def scope(self, shard_weights: bool = False) -> AbstractContextManager[Any]:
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
        self.compiled = self._make()

    def _make(self) -> Any:
        getattr(type(self.model), f"make_{self.phase}_function")(self.model, force=True)
        return getattr(self.model, f"{self.phase}_function")

    def refresh(self) -> None:
        """Keras is about to use it again."""

    @classmethod
    @contextmanager
    def wrapping(cls, model: Any) -> Iterator[None]:
        """Wrap each function when Keras makes it, which it can only once the variables are built."""

        def make(phase: str, force: bool = False) -> None:
            function = getattr(model, f"{phase}_function")
            if force or not isinstance(function, cls):
                function = cls(model, phase)
            function.refresh()
            if getattr(model, f"{phase}_function") is not function:
                setattr(model, f"{phase}_function", function)

        with ExitStack() as changes:
            for phase in PHASES:
                changes.enter_context(shadowed(model, f"make_{phase}_function", partial(make, phase)))
            yield


def optimizers(model: Any) -> dict[str, Any]:
    """By attribute, since a model with its own `train_step` may have several."""
    import keras

    return {name: each for name, each in vars(model).items() if isinstance(each, keras.Optimizer)}


def stand_in_cores() -> int | None:
    """How many CPU devices stand in for a TPU's cores, if that has been said."""
    value = os.environ.get("CPU_NUM_DEVICES")
    if value and not (value.isdecimal() and int(value) > 0):
        raise KitError(f"CPU_NUM_DEVICES is {value!r}. Set it to a number of devices, such as 8.")
    return int(value) if value else None
