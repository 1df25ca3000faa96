"""Keras's fit, evaluate and predict, made exact on any number of devices."""

from __future__ import annotations

import atexit
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from kit.checkpoints import Checkpoints
from kit.errors import KitError
from kit.keras.engine import Engine

if TYPE_CHECKING:
    from kit.keras.profile import Profile

POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
_KERAS_2 = (
    "comes from tf_keras (Keras 2), which cannot be mixed with Keras 3. Take it from `import keras`. "
    "With TF_USE_LEGACY_KERAS set, tf.keras means tf_keras too."
)


class Runtime:
    """The devices that Keras trains on. `kit.keras.setup()` makes one."""

    def __init__(self, backend: str, engine: Engine, precision: str) -> None:
        self.backend = backend
        self.device = engine.kind
        self.device_count = engine.count
        self.accelerated = engine.kind != "cpu"
        self._precision = precision
        self._engine = engine

    @property
    def precision(self) -> str:
        """What `scope` builds with. A dtype policy that the user has set comes first."""
        from kit.keras.precision import users_choice

        return users_choice() or self._precision

    @precision.setter
    def precision(self, precision: str) -> None:
        self._precision = precision

    def __repr__(self) -> str:
        devices = f"{self.device_count} {self.device.upper()} device{'s' if self.device_count > 1 else ''}"
        note = "" if self.accelerated else " (no accelerator)"
        backend = "JAX" if self.backend == "jax" else "TensorFlow"
        return f"Keras on {backend}, {devices}{note}, {self.precision}"

    def scope(self, *, shard_weights: bool = False) -> _Scope:
        """Build or load the model, and compile it, in this block.

        shard_weights: on JAX, give each device a part of every weight and of its optimizer state.
        """
        return _Scope(partial(self._scope, shard_weights))

    @contextmanager
    def _scope(self, shard_weights: bool) -> Iterator[None]:
        from kit.keras import precision

        try:
            with precision.chosen(self._precision), self._engine.scope(shard_weights):
                yield
        except ValueError as error:
            if "tf_keras." in str(error):
                raise KitError(f"An optimizer, layer or metric {_KERAS_2}\nKeras said: {error}") from error
            raise

    def profile(self) -> Profile:
        """Watch the training steps in a `with` block. Print the result to see what would slow a TPU."""
        from kit.keras.profile import Profile

        return Profile(self.device)

    def fit(
        self,
        model: Any,
        x: Any = None,
        y: Any = None,
        *arguments: Any,
        checkpoints: Checkpoints | None = None,
        **options: Any,
    ) -> Any:
        """`model.fit` with the same arguments and History, for any number of rows and any batch size.

        With `checkpoints` it goes on from the newest one. The History then covers the whole run, and also
        has `seconds` and `out_of_time`.
        """
        from kit.keras.grouping import grouped, steps_for_fit
        from kit.keras.live import DashboardCallback

        options = _named(model, "fit", arguments, options)
        _refuse_empty(x, "fit")
        given = options.get("callbacks") or []
        callbacks = _leaves(getattr(given, "callbacks", given))
        with self._running(model, options, training=True), ExitStack() as stack:
            stack.enter_context(grouped(model, steps_for_fit(model, x, options, callbacks, self.device)))
            for callback in callbacks:
                if isinstance(callback, DashboardCallback):
                    options.setdefault("verbose", 0)
                    stack.push(callback.close)
            if checkpoints is None:
                x, y, options = _split_without_copy(x, y, options)
                return model.fit(x, y, **options)
            from kit.keras.resume.run import Run

            return Run(model, self._engine, checkpoints, callbacks).fit(x, y, options)

    def evaluate(
        self, model: Any, x: Any = None, y: Any = None, *arguments: Any, **options: Any
    ) -> dict[str, Any]:
        """The loss and metrics by name, with every row counted once. Takes `model.evaluate`'s arguments."""
        options = {"verbose": 0, **_named(model, "evaluate", arguments, options), "return_dict": True}
        _refuse_empty(x, "evaluate")
        with self._running(model, options), self._as_compiled(model):
            return dict(model.evaluate(x, y, **options))

    def predict(self, model: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        """A row of output for each row of input, in order, never in half precision."""
        import keras

        options = {"verbose": 0, **_named(model, "predict", arguments, options)}
        rows = slice(None)
        if _is_empty(x):  # Keras needs a row to learn the outputs' shapes
            x = keras.tree.map_structure(lambda part: np.zeros((1, *part.shape[1:]), part.dtype), x)
            rows = slice(0)
        with self._running(model, options), self._as_compiled(model):
            outputs = model.predict(x, **options)
        return keras.tree.map_structure(lambda output: _widened(output[rows]), outputs)

    def _as_compiled(self, model: Any) -> AbstractContextManager[None]:
        from kit.keras.grouping import grouped, workable_steps

        return grouped(model, workable_steps(model, self.device))

    @contextmanager
    def _running(self, model: Any, options: dict[str, Any], training: bool = False) -> Iterator[None]:
        for name in ("batch_size", "validation_batch_size"):
            size = options.get(name)
            if size is not None and (not isinstance(size, Integral) or size < 1):
                raise ValueError(f"{name} is {size!r}. Give the number of rows in a batch, 1 or more.")
        if not self._engine.owns(model, training):
            raise KitError(
                f"The model was not made for these devices ({self}). "
                "Build or load it, and compile it, inside `with runtime.scope():`."
            )
        with self._engine.running(model):
            yield


class _Scope(ContextDecorator):
    """One that is left open is closed before the interpreter takes the frameworks apart."""

    def __init__(self, create: Callable[[], AbstractContextManager[None]]) -> None:
        self._create = create
        self._open: list[ExitStack] = []

    def __enter__(self) -> None:
        stack = ExitStack()
        stack.enter_context(self._create())
        atexit.register(stack.close)
        self._open.append(stack)

    def __exit__(self, *error: Any) -> None:
        stack = self._open.pop()
        atexit.unregister(stack.close)
        stack.__exit__(*error)


def dashboard(title: str = "") -> Any:
    """A callback that shows progress, speed and growing curves, in place of Keras's progress bar."""
    from kit.keras.live import DashboardCallback

    return DashboardCallback(title)


def _named(model: Any, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments after the data, all by name."""
    import keras

    if not isinstance(model, keras.Model):
        if any(kind.__module__.startswith("tf_keras") for kind in type(model).__mro__):
            raise KitError(f"The model {_KERAS_2}")
        raise TypeError(f"runtime.{method} takes a keras.Model first, not {type(model).__name__}.")
    names = list(inspect.signature(getattr(keras.Model, method)).parameters)
    positional = names[names.index("batch_size") :]
    if len(arguments) > len(positional):
        raise TypeError(f"runtime.{method} was given more arguments than Model.{method} takes.")
    return dict(**dict(zip(positional, arguments, strict=False)), **options)


def _split_without_copy(x: Any, y: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    from kit.keras.rows import are_large, split_off

    arrays, fraction = (x, y, options.get("sample_weight")), options.get("validation_split")
    if fraction and options.get("validation_data") is None and are_large(arrays):
        (x, y, weights), validation = split_off(arrays, fraction)
        options = {**options, "sample_weight": weights, "validation_data": validation}
    return x, y, options


def _leaves(nest: Any) -> list[Any]:
    import keras

    return list(keras.tree.flatten(nest))


def _is_empty(x: Any) -> bool:
    return any(tuple(getattr(part, "shape", ()))[:1] == (0,) for part in _leaves(x))


def _refuse_empty(x: Any, method: str) -> None:
    if _is_empty(x):
        raise ValueError(f"runtime.{method} was given no rows. Check the slice or filter that made the data.")


def _widened(output: Any) -> Any:
    is_half = isinstance(output, np.ndarray) and output.dtype.name in ("bfloat16", "float16")
    return output.astype(np.float32) if is_half else output
