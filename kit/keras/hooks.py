"""Reach into a Keras model through its public names: replace its methods, and find its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import keras

PHASES = ("train", "test", "predict")


@contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of an object or module in this block, bypassing Keras's attribute tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def wrap_method(kind: type, name: str, wrapper: Callable[..., Any]) -> ExitStack:
    """Make calls of a method run `wrapper(method, self, ...)` until the returned stack is closed.

    This affects every instance, so use `overridden` wherever the instance is known.
    """
    method, undo = getattr(kind, name), ExitStack()
    if name in vars(kind):
        undo.callback(setattr, kind, name, method)
    else:
        undo.callback(delattr, kind, name)

    @wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    setattr(kind, name, wrapped)
    return undo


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
        """Called each time before Keras uses the function again."""

    @classmethod
    @contextmanager
    def wrapping(cls, model: Any) -> Iterator[None]:
        """In this block, wrap each function when Keras creates it, which is after the model is built."""

        def make(phase: str, force: bool = False) -> None:
            function = getattr(model, f"{phase}_function")
            if force or not isinstance(function, cls):
                function = cls(model, phase)
            function.refresh()
            if getattr(model, f"{phase}_function") is not function:
                setattr(model, f"{phase}_function", function)

        with ExitStack() as changes:
            for phase in PHASES:
                changes.enter_context(overridden(model, f"make_{phase}_function", partial(make, phase)))
            yield


def optimizers(model: Any) -> dict[str, Any]:
    """Return the model's optimizers by attribute name. A custom `train_step` may use several."""
    return {name: each for name, each in vars(model).items() if isinstance(each, keras.Optimizer)}


def unscaled(optimizer: Any) -> Any:
    return (
        optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer
    )


def sync_variables(model: Any) -> None:
    """Bring the model's variables up to date. On JAX, Keras empties them while it loops."""
    # Reading a callback's `model` is the public way to do this.
    callback = keras.callbacks.Callback()
    callback.set_model(model)
    callback.model  # noqa: B018
