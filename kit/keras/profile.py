"""The profiler behind `runtime.profile()`, which finds what would make a fit slow on a TPU."""

from __future__ import annotations

import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from types import GeneratorType
from typing import Any

import keras

from kit._lines import Line
from kit.display import profile as report
from kit.keras import private
from kit.keras.hooks import ModelFunction, overridden, wrap_method

_observers: list[ExitStack] = []
_PYTHON_OPERATIONS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_TENSORFLOW_LAYERS = [
    "TextVectorization",
    "StringLookup",
    "IntegerLookup",
    "Hashing",
    "HashedCrossing",
    "FeatureSpace",
    "TFSMLayer",
]


_CURES = {
    "compile": "Give every batch the same shape: resize images, and pad sequences to a few lengths.",
    "data": "Hold the data in arrays, end a tf.data pipeline with .prefetch(tf.data.AUTOTUNE), or give "
    "the PyDataset or DataLoader more workers.",
    "python": "Preprocess the data once and keep it in arrays, which may be memory-mapped, or use "
    "only TensorFlow operations in tf.data. Give a PyDataset or DataLoader several "
    "workers.",
    "tensorflow": "Remove the layer from the model, and apply it to the data before training or in tf.data.",
    "eager": "Remove run_eagerly=True and jit_compile=False from the call of model.compile.",
}


def observe_training(fit: Callable[..., Any], train_on_batch: Callable[..., Any]) -> ExitStack:
    """Wrap these two methods of every model, until the returned stack is closed."""
    # The user calls them on models that the kit has never seen, so only the class can be patched.
    hooks = ExitStack()
    hooks.enter_context(wrap_method(keras.Model, "fit", fit))
    hooks.enter_context(wrap_method(keras.Model, "train_on_batch", train_on_batch))
    _observers.append(hooks)
    hooks.callback(_observers.remove, hooks)
    return hooks


def is_observed() -> bool:
    """Return whether a profile or a rehearsal needs to see each step."""
    return bool(_observers)


class Profile(report.Report):
    """A profile of Keras training steps.

    Print it, or read `findings`, `steps`, `compiled_steps`, `seconds` and `data_seconds`.
    """

    _cures = _CURES
    _what_counts = "the steps of `fit` and the calls of `train_on_batch`"

    def __init__(self, device: str, callbacks: Sequence[Any] = ()) -> None:
        """`callbacks` are added to each fit that is watched."""
        # Compilations are counted only on JAX. TensorFlow traces one program for all shapes, and compiles it
        # only on an accelerator.
        super().__init__(device, compiles=keras.backend.backend() == "jax")
        self._found: list[report.Bottleneck] = []
        self._single_worker: str | None = None
        self._callbacks = callbacks
        self._hooks = ExitStack()

    def __enter__(self) -> Profile:
        self._hooks.enter_context(observe_training(self.watch_fit, self.watch_batch))
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def watch_fit(self, fit: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(fit).bind(model, *arguments, **options)
        line = self._input_line = Line.of_user(sys._getframe())
        self._inspect_model(model, line)
        self._inspect_data(call.arguments.get("x"), line)
        with ExitStack() as changes:

            def time_steps(logs: Any) -> None:
                """Wrap the train function, which Keras creates just before `on_train_begin`."""
                owner, name = model.train_function, "compiled"
                if not isinstance(owner, ModelFunction):
                    owner, name = model, "train_function"
                timed = partial(self._time_step, model, line, getattr(owner, name))
                changes.enter_context(overridden(owner, name, timed))

            given = call.arguments.get("callbacks") or []
            added = [keras.callbacks.LambdaCallback(on_train_begin=time_steps), *self._callbacks]
            if isinstance(given, keras.callbacks.CallbackList):
                changes.enter_context(overridden(given, "callbacks", [*given.callbacks, *added]))
            else:
                call.arguments["callbacks"] = [*keras.tree.flatten(given), *added]
            return fit(*call.args, **call.kwargs)

    def watch_batch(self, train: Any, model: Any, /, x: Any, *arguments: Any, **options: Any) -> Any:
        line = Line.of_user(sys._getframe())
        self._inspect_model(model, line)
        step = report.Step(_shapes(x), line)
        return self._time(step, partial(train, model, x, *arguments, **options), waits=True)

    def _time_step(self, model: Any, line: Line, function: Any, *given: Any) -> Any:
        """Time one call of the train function. `given` is (state, batches) on JAX, or (batches,)."""
        step, (*state, batches) = report.Step(line=line), given

        def timed() -> Iterator[Any]:
            began = time.perf_counter()
            for batch in batches:
                step.input += time.perf_counter() - began
                step.shapes = step.shapes or _input_shapes(model, batch)
                yield batch
                began = time.perf_counter()

        if self._compiles:
            return self._time(step, partial(function, *state, timed()), waits=False)
        if not (taken := list(islice(timed(), model.steps_per_execution))):
            raise StopIteration  # Keras's own function ends an epoch in the same way.
        step.input, waited = 0.0, step.input
        outputs = self._time(step, partial(function, iter(taken)), waits=True)
        step.input = waited
        return outputs

    def _time(self, step: report.Step, run: Any, waits: bool) -> Any:
        """Time `run`. `waits` means that it blocks on the device, so host time is counted as device time."""
        compiles, began = len(_compiles()) if self._compiles else 0, time.perf_counter()
        outputs = run()
        queued = time.perf_counter()
        if self._compiles:
            sys.modules["jax"].block_until_ready(outputs)
            step.compiled = len(_compiles()) > compiles
        step.device, took = time.perf_counter() - queued, queued - began - step.input
        if step.compiled:
            step.compiling = took
        elif waits:
            step.device += took
        else:
            step.tracing = took
        self._steps.append(step)
        return outputs

    def _new_programs(self) -> list[tuple[int, str]]:
        """Find needless compilations separately for each calling line, such as the two halves of a GAN."""
        found = []
        for line in {step.line for step in self._steps}:
            numbers = [number for number, step in enumerate(self._steps, 1) if step.line == line]
            own = [self._steps[number - 1] for number in numbers]
            with overridden(self, "_steps", own):
                found += [(numbers[place - 1], reason) for place, reason in super()._new_programs()]
        return sorted(found)

    def _note(self, kind: str, line: Line, detail: str) -> None:
        if (finding := self._bottleneck(kind, line, detail)) not in self._found:
            self._found.append(finding)

    def _inspect_model(self, model: Any, line: Line) -> None:
        private.RUNNING.require()
        layers = [each for each in private.layers_of(model) if type(each).__name__ in _TENSORFLOW_LAYERS]
        if layers:
            names = ", ".join(f"{layer.name} ({type(layer).__name__})" for layer in layers)
            self._note(
                "tensorflow", line, f"These layers run only in TensorFlow and cannot run on a TPU: {names}."
            )
        elif model.run_eagerly or (self._compiles and not model.jit_compile):
            self._note("eager", line, "The step is not compiled, so the device runs one operation at a time.")

    def _inspect_data(self, data: Any, line: Line) -> None:
        data = getattr(data, "original", data)
        tf = sys.modules.get("tensorflow")
        if isinstance(data, GeneratorType):
            self._note("python", line, "A Python generator produces the batches one at a time.")
        elif tf and isinstance(data, tf.data.Dataset) and private.operations_in(data) & _PYTHON_OPERATIONS:
            detail = "The tf.data pipeline calls Python (py_function, numpy_function or from_generator)."
            self._note("python", line, detail)
        elif isinstance(data, keras.utils.PyDataset) and data.workers < 2 and not data.use_multiprocessing:
            self._single_worker = "PyDataset"
        elif getattr(data, "num_workers", None) == 0:
            self._single_worker = "DataLoader"

    @property
    def findings(self) -> list[report.Bottleneck]:
        found = [*self._found, *super().findings]
        # On a CPU, slow steps make this wait look small. On a TPU it would be a large part of each step.
        waited = self._typical("input") if self._single_worker and self._steps else 0
        if waited > 0.005 and self._input_line and not any(each.kind == "data" for each in found):
            detail = (
                f"The {self._single_worker} has no workers and takes {waited * 1e3:.1f} ms to load a batch."
            )
            found.append(self._bottleneck("python", self._input_line, detail))
        return found


@cache
def _compiles() -> list[float]:
    """Return a list to which the duration of every later JAX compilation is appended.

    The listener is registered only once, because JAX 0.7 has no public function to remove it:
    https://github.com/jax-ml/jax/blob/jax-v0.7.2/jax/_src/monitoring.py
    """
    import jax

    seconds: list[float] = []

    def note(event: str, duration: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(note)
    return seconds


def _input_shapes(model: Any, batch: Any) -> report.Shapes:
    """Return the shapes of the whole batch's inputs. Under a strategy, the replicas' parts are added up."""
    is_spread = hasattr(model, "distribute_strategy") and any(map(_is_per_replica, keras.tree.flatten(batch)))
    if is_spread:
        shares = model.distribute_strategy.experimental_local_results(batch)
    else:
        shares = batch[:1] if private.is_unstacked_rest(batch) else [batch]
    shapes = [_shapes(keras.utils.unpack_x_y_sample_weight(share)[0]) for share in shares]
    return tuple((sum(each[0] for each in same), *same[0][1:]) for same in zip(*shapes, strict=True))


def _is_per_replica(part: Any) -> bool:
    return isinstance(part, sys.modules["tensorflow"].distribute.DistributedValues)


def _shapes(inputs: Any) -> report.Shapes:
    return tuple(tuple(part.shape) for part in keras.tree.flatten(inputs) if len(getattr(part, "shape", ())))
