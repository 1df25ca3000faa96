"""Run Keras's fit, evaluate and predict on any number of devices, with the results of a single device."""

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
from kit.checkpoints.identity import attributes_of
from kit.errors import KitError
from kit.keras.backend import Backend
from kit.runtime.choice import PRECISIONS, require_precision

if TYPE_CHECKING:
    from kit.keras.profile import Profile

_KERAS_2 = (
    "comes from tf_keras (Keras 2), which cannot be mixed with Keras 3. Create it from the `keras` package "
    "instead. If TF_USE_LEGACY_KERAS is set, tf.keras also refers to tf_keras."
)


class Runtime:
    """Trains, evaluates and runs Keras models on the devices that `kit.keras.setup()` selected.

    Get a runtime from `kit.keras.setup()` instead of constructing it. Build and compile the model inside
    `runtime.scope()`, then call `runtime.fit(model, ...)` where you would call `model.fit(...)`. A batch size
    always counts the examples on all devices together, and does not need to be divisible by the number of
    devices.

    Attributes:
        backend: "jax" or "tensorflow".
        device: "cpu", "gpu" or "tpu".
        device_count: The number of devices that each batch is split across.
        accelerated: True on a GPU or TPU.

    Example:
        >>> import numpy as np
        >>> import kit
        >>> runtime = kit.keras.setup("jax")
        >>> import keras
        >>> x = np.linspace(-1, 1, 50, dtype="float32").reshape(-1, 1)
        >>> with runtime.scope():
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile(keras.optimizers.SGD(0.3), "mse")
        >>> history = runtime.fit(model, x, 3 * x, batch_size=10, epochs=10, verbose=0)
        >>> runtime.evaluate(model, x, 3 * x)["loss"] < 1e-4
        True
        >>> runtime.predict(model, np.array([[2.0]])).round(1)
        array([[6.]], dtype=float32)
    """

    def __init__(self, backend: Backend, precision: str, asked_precision: str) -> None:
        self.backend = backend.name
        self.device = backend.kind
        self.device_count = backend.count
        self.accelerated = backend.kind != "cpu"
        self._backend, self._precision, self._asked_precision = backend, precision, asked_precision

    @property
    def precision(self) -> str:
        """The precision of models built in `scope`: "fp32", "bf16" or "fp16".

        A global dtype policy that you have set takes priority. If it is none of these three, this is the name
        of that policy.
        """
        from kit.keras.precision import users_choice

        return users_choice() or self._precision

    @precision.setter
    def precision(self, precision: str) -> None:
        require_precision(precision, PRECISIONS)
        self._precision = self._asked_precision = precision

    def choices(self) -> dict[str, str]:
        """Return what was asked of this runtime, without the devices, which differ between sessions.

        :meta private:
        """
        from kit.keras.precision import users_choice

        return {"precision": users_choice() or self._asked_precision}

    def __repr__(self) -> str:
        devices = f"{self.device_count} {self.device.upper()} device{'s' if self.device_count > 1 else ''}"
        note = "" if self.accelerated else " (no accelerator)"
        backend = "JAX" if self.backend == "jax" else "TensorFlow"
        return f"Keras on {backend}, {devices}{note}, {self.precision}"

    def scope(self, *, shard_weights: bool = False) -> _Scope:
        """Return a context manager in which to build or load a model and compile it.

        Variables created in the block are placed on the runtime's devices, and layers use its precision.

        Args:
            shard_weights: Whether to split each weight and its optimizer state across the devices, instead of
                keeping a full copy on each. Use it for a model that does not fit on one device. It needs the
                JAX back end, and has no effect on a single device.

        Raises:
            KitError: If `shard_weights` is used on TensorFlow with several devices, if your own
                `keras.distribution` or `tf.distribute` strategy conflicts with the runtime's, or if Keras
                rejects an object from `tf_keras` (Keras 2) inside the block.
        """
        return _Scope(partial(self._scope, shard_weights))

    @contextmanager
    def _scope(self, shard_weights: bool) -> Iterator[None]:
        from kit.keras import precision, seeds

        seeds.note_use()
        try:
            with precision.scope(self._precision), self._backend.scope(shard_weights):
                yield
        except ValueError as error:
            if "tf_keras." in str(error):
                raise KitError(f"An optimizer, layer or metric {_KERAS_2}\nKeras raised: {error}") from error
            raise

    def profile(self) -> Profile:
        """Return a context manager that times training steps and finds what would make them slow on a TPU.

        It watches every `fit` and `train_on_batch` call in the block. It waits for the device after each
        step, so training is slower while it is active.

        Returns:
            A context manager whose value is the report. Print the report after the block, or read its
            attributes. `findings` lists the problems, `steps` counts the steps, `compiled_steps` lists the
            steps that compiled, `seconds` has the total time of each part of a step, and `data_seconds` is
            the time spent waiting for data.
        """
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
        """Train a model as `model.fit` does, on all devices and with any batch size.

        Args:
            model: A `keras.Model` that was built and compiled inside `scope`.
            x: The inputs as arrays, or a `tf.data.Dataset`, `PyDataset`, torch `DataLoader` or generator.
            y: The targets, if `x` does not include them.
            *arguments: Further positional arguments of `keras.Model.fit`, starting with `batch_size`.
            checkpoints: A `kit.Checkpoints`. With it, `fit` saves checkpoints while it trains, and resumes
                from the newest one when the same code runs again, even in the middle of an epoch.
            **options: Keyword arguments of `keras.Model.fit`, such as `epochs` and `validation_data`.

        Returns:
            Keras's `History`. With `checkpoints`, it includes the epochs of earlier sessions and has two more
            attributes. `seconds` is the total training time, and `out_of_time` is True if the time budget
            ended training early.

        Raises:
            TypeError: If `model` is not a `keras.Model`, `checkpoints` is not a `kit.Checkpoints`, or a
                callback's `state_dict()` cannot be saved.
            ValueError: If the data is empty, a batch size is not a positive integer, or `checkpoints` is
                combined with `BackupAndRestore`. On JAX, also if a label is outside the model's classes.
            KitError: If the model comes from `tf_keras`, or is not on the runtime's devices because it was
                built outside `scope`, or if your Keras version lacks an internal name that this call needs.
                With `checkpoints`, also if the saved run is another experiment, if its best model is lost,
                or if the weights become NaN or infinite.
        """
        import keras

        from kit.keras import arrays, grouping
        from kit.keras.live import DashboardCallback

        options = _named(model, "fit", arguments, options)
        _refuse_empty(x, "fit")
        given = options.get("callbacks") or []
        callbacks = keras.tree.flatten(getattr(given, "callbacks", given))
        with self._running(model, options, training=True), ExitStack() as stack:
            steps = grouping.steps_for_fit(model, x, options, callbacks, self.device)
            stack.enter_context(grouping.grouped(model, steps))
            for callback in callbacks:
                if isinstance(callback, DashboardCallback):
                    options.setdefault("verbose", 0)
                    stack.push(callback.close)
            if checkpoints is not None:
                from kit.keras.resume.run import Run

                precision = self.choices()["precision"]
                return Run(model, self._backend, checkpoints, callbacks, precision).fit(x, y, options)
            if arrays.are_large((x, y, options.get("sample_weight"))):
                x, y, options = arrays.split_validation(x, y, options)
            return model.fit(x, y, **options)

    def evaluate(
        self, model: Any, x: Any = None, y: Any = None, *arguments: Any, **options: Any
    ) -> dict[str, Any]:
        """Compute the loss and metrics as `model.evaluate` does, counting every example exactly once.

        Args:
            model: A `keras.Model` that was built and compiled inside `scope`.
            x: The inputs, in any form that `fit` accepts.
            y: The targets, if `x` does not include them.
            *arguments: Further positional arguments of `keras.Model.evaluate`, starting with `batch_size`.
            **options: Keyword arguments of `keras.Model.evaluate`. `verbose` defaults to 0.

        Returns:
            A dict from names to values, such as `{"accuracy": 0.98, "loss": 0.07}`.

        Raises:
            TypeError: If `model` is not a `keras.Model`.
            ValueError: If the data is empty or the batch size is not a positive integer. On JAX, also if a
                label is outside the model's classes.
            KitError: If the model comes from `tf_keras` or is not on the runtime's devices.
        """
        options = {"verbose": 0, **_named(model, "evaluate", arguments, options), "return_dict": True}
        _refuse_empty(x, "evaluate")
        with self._running(model, options):
            return dict(model.evaluate(x, y, **options))

    def predict(self, model: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        """Compute the model's outputs as `model.predict` does, for any number of examples.

        Args:
            model: A `keras.Model` that was built inside `scope`.
            x: The inputs, in any form that `fit` accepts. Empty arrays give empty outputs.
            *arguments: Further positional arguments of `keras.Model.predict`, starting with `batch_size`.
            **options: Keyword arguments of `keras.Model.predict`. `verbose` defaults to 0.

        Returns:
            A NumPy array with one row for each example, in input order, or a list or dict of such arrays for
            a model with several outputs. Outputs in bfloat16 or float16 are converted to float32.

        Raises:
            TypeError: If `model` is not a `keras.Model`.
            ValueError: If the batch size is not a positive integer.
            KitError: If the model comes from `tf_keras` or is not on the runtime's devices.
        """
        import keras

        from kit.keras import private

        options = {"verbose": 0, **_named(model, "predict", arguments, options)}
        rows = slice(None)
        with self._running(model, options), ExitStack() as undo:
            if _is_empty(x):  # Keras needs one example to find the shapes of the outputs.
                x = keras.tree.map_structure(lambda part: np.zeros((1, *part.shape[1:]), part.dtype), x)
                rows = slice(0)
                for state in private.recurrent_states(model):
                    undo.callback(state.assign, state.numpy())
            outputs = model.predict(x, **options)
        return keras.tree.map_structure(lambda output: _widened(output[rows]), outputs)

    @contextmanager
    def _running(self, model: Any, options: dict[str, Any], training: bool = False) -> Iterator[None]:
        from kit.keras import arrays, grouping, private, seeds

        private.RUNNING.require()
        for name in ("batch_size", "validation_batch_size"):
            size = options.get(name)
            if size is not None and (not isinstance(size, Integral) or size < 1):
                raise ValueError(
                    f"{name} is {size!r}. Set it to the number of examples in a batch: an integer of 1 or "
                    "more."
                )
        if not self._backend.owns(model, training):
            raise KitError(
                f"The model's variables are not on the runtime's devices ({self}). Build or load the model, "
                "and compile it, inside `with runtime.scope():`."
            )
        with self._backend.running(model), ExitStack() as stack:
            stack.callback(seeds.note_use)
            if not self._backend.is_remote:  # A remote host cannot run the adapter's Python code.
                stack.enter_context(private.on_new_loaders(arrays.install_adapter))
            if not training:
                stack.enter_context(grouping.grouped(model, grouping.workable_steps(model, self.device)))
            yield


attributes_of.register(Runtime, Runtime.choices)


class _Scope(ContextDecorator):
    """A reusable scope. If it is left open, it is closed at exit, before Python unloads the frameworks."""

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


def _named(model: Any, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that follow `x` and `y` as one dict of keyword arguments."""
    import keras

    if not isinstance(model, keras.Model):
        if any(kind.__module__.startswith("tf_keras") for kind in type(model).__mro__):
            raise KitError(f"The model {_KERAS_2}")
        raise TypeError(
            f"runtime.{method} takes a keras.Model first, but got a {type(model).__name__}. Call it as "
            f"runtime.{method}(model, x, ...)."
        )
    names = list(inspect.signature(getattr(keras.Model, method)).parameters)
    positional = names[names.index("batch_size") :]
    if len(arguments) > len(positional):
        raise TypeError(
            f"runtime.{method} got more positional arguments than Model.{method} takes. Pass the options by "
            "keyword."
        )
    return dict(**dict(zip(positional, arguments, strict=False)), **options)


def _is_empty(x: Any) -> bool:
    import keras

    return any(tuple(getattr(part, "shape", ()))[:1] == (0,) for part in keras.tree.flatten(x))


def _refuse_empty(x: Any, method: str) -> None:
    if _is_empty(x):
        raise ValueError(
            f"The data given to runtime.{method} has no rows. Check the slice or filter that produced it."
        )


def _widened(output: Any) -> Any:
    is_half = isinstance(output, np.ndarray) and output.dtype.name in ("bfloat16", "float16")
    return output.astype(np.float32) if is_half else output
