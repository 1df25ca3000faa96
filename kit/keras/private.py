"""All uses of Keras's private names, grouped by the feature that needs them.

Each group is checked when its feature is first used, so a Keras that lacks a name loses only that feature.
The names are listed under their module or class in this tree:
https://github.com/keras-team/keras/tree/v3.13.2/keras/src
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import keras

from kit.errors import KitError
from kit.keras.backend import INSTALL, NEWEST, OLDEST
from kit.keras.hooks import overridden, wrap_method

_find = pkgutil.resolve_name
_ADAPTERS = "keras.src.trainers.data_adapters"
_LOADER = "keras.src.trainers.epoch_iterator:EpochIterator"
_ARRAYS = f"{_ADAPTERS}.array_data_adapter"
_SLICING = f"{_ADAPTERS}.array_slicing"
_UTILS = f"{_ADAPTERS}.data_adapter_utils"
_STATE = "keras.src.backend.common.global_state"
_MASKING = "keras.src.backend.common.masking"
_FILES = "keras.src.utils.file_utils"
_COMPILED_LOSS = "keras.src.trainers.compile_utils:CompileLoss"
_LOSS = "keras.src.losses.loss"
_JAX_TRAINER = "keras.src.backend.jax.trainer"
_JAX_LAYOUTS = "keras.src.backend.jax.distribution_lib"


@dataclass
class Feature:
    """A feature of the kit, with the names that each module or class must define or use for it.

    Names are separated by spaces. For "a|b", either is enough.
    """

    title: str
    names: dict[str, str]
    library: str = f"Keras {keras.__version__}"
    fix: str = f"The kit works with Keras {OLDEST} to {NEWEST}. {INSTALL}"

    @cached_property
    def missing(self) -> list[str]:
        missing = []
        for place, names in self.names.items():
            try:
                known = _names_in(_find(place))
            except (ImportError, AttributeError):
                known = set()
            owner = place.replace(":", ".")
            missing += [f"{owner}.{name}" for name in names.split() if known.isdisjoint(name.split("|"))]
        return missing

    def require(self) -> None:
        if self.missing:
            raise KitError(
                f"{self.library} lacks internal names that the kit needs for {self.title}: "
                f"{', '.join(self.missing)}. {self.fix}"
            )


def _names_in(owner: Any) -> set[str]:
    """Return the names that a module or class defines or uses.

    Instance attributes are looked up in the code of the methods, because creating an instance would start the
    device.
    """
    members = [inspect.unwrap(each) for kind in getattr(owner, "__mro__", ()) for each in vars(kind).values()]
    return set(dir(owner)).union(*(each.__code__.co_names for each in members if inspect.isfunction(each)))


# A "loader" is Keras's EpochIterator, which reads the data through its `data_adapter`.
_ON_TENSORFLOW = {
    "keras:Model": "_flatten_layers _loss_tracker _compile_loss _distribute_strategy _maybe_symbolic_build",
    _COMPILED_LOSS: "metrics",
    _SLICING: "convert_to_sliceable train_validation_split TensorflowSparseWrapper "
    "slice_tensorflow_sparse_wrapper",
}
_ON_JAX = {
    "keras:Model": "_flatten_layers _loss_tracker _jax_state _maybe_symbolic_build|_symbolic_build",
    _SLICING: "convert_to_sliceable train_validation_split",
}
RUNNING = Feature(
    "fit, evaluate and predict",
    {
        **(_ON_JAX if keras.backend.backend() == "jax" else _ON_TENSORFLOW),
        "keras:losses.SparseCategoricalCrossentropy": "fn _fn_kwargs",
        _LOADER: "data_adapter _get_iterator _steps_seen",
        f"{_ADAPTERS}.data_adapter": "DataAdapter",
        f"{_ARRAYS}:ArrayDataAdapter": "_inputs _shuffle",
    },
)


def layers_of(model: Any) -> list[Any]:
    """Return the model's layers at any depth, excluding the model itself."""
    return list(model._flatten_layers(include_self=False))


def recurrent_states(layer: Any) -> list[Any]:
    """Return the variables in which the stateful recurrent layers of a layer or model keep their state."""
    layers = [each for each in layer._flatten_layers() if isinstance(each, keras.layers.RNN)]
    return [state for state in keras.tree.flatten([each.states for each in layers]) if state is not None]


class _Cache:
    """Holds a dict where Keras does not look for it. Saving a model walks every dict attribute.

    See `_save_state`:
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/saving/saving_lib.py
    """

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}


def compile_cache(model: Any) -> dict[str, Any]:
    """Return a dict for the kit's data about a model, which lasts until the model is compiled again.

    It is stored on the loss tracker, because `compile` replaces the tracker when it drops the traced steps.
    """
    return vars(model._loss_tracker).setdefault("kit_cache", _Cache()).entries if model.compiled else {}


def loss_options(loss: Any) -> dict[str, Any]:
    return dict(getattr(loss, "_fn_kwargs", {}))


def on_new_loaders(receive: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """In this block, call `receive` with each new loader, before it reads or converts any data."""

    def create(initialize: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        initialize(loader, *arguments, **options)
        receive(loader)

    # On TensorFlow a loader copies its arrays before the model sees it. Passing an adapter as `x` instead
    # would break models whose own `fit` expects arrays. So the class is patched, for the length of one call.
    return wrap_method(_find(_LOADER), "__init__", create)


def on_loaders_of(model: Any, receive: Callable[[Any], None]) -> AbstractContextManager[None]:
    """In this block, call `receive` with the loader of each fit and evaluate call of the model.

    Both methods pass their loader to the method that builds the model, where it is intercepted.
    """
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    build = getattr(model, name)

    def intercept(iterator: Any = None, **options: Any) -> None:
        if iterator is not None:
            receive(iterator)
        build(iterator=iterator, **options)

    return overridden(model, name, intercept)


def before_each_pass(loader: Any, prepare: Callable[[bool], None]) -> None:
    """Call `prepare(was_used)` whenever the loader starts an iterator over the data.

    `was_used` says whether any step read from the previous iterator. Keras starts some iterators that it
    never uses (`_enumerate_iterator`):
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/trainers/epoch_iterator.py
    """
    start = loader._get_iterator

    def prepared() -> Any:
        prepare(loader._steps_seen > 0)
        return start()

    loader._get_iterator = prepared


def adapter_class() -> Any:
    try:
        return _find(f"{_ADAPTERS}.data_adapter").DataAdapter
    except (ImportError, AttributeError):
        return object  # `setup` must still work. RUNNING reports the name.


def arrays_and_shuffle(adapter: Any) -> tuple[Any, Any]:
    """Return the arrays and shuffle setting of Keras's adapter for arrays, or (None, False) for any other."""
    reads_arrays = isinstance(adapter, _find(_ARRAYS).ArrayDataAdapter)
    return (adapter._inputs, adapter._shuffle) if reads_arrays else (None, False)


def slicing() -> Any:
    return _find(_SLICING)


def seed_shuffle(adapter: Any, draw_seed: Callable[[], int]) -> None:
    """Make the batch order of a PyDataset depend on the random seed.

    Keras 3.16 seeds the order with the epoch count alone, while earlier versions use `random`:
    https://github.com/keras-team/keras/commit/ea6968a88ca22418a40b0897e81715718e11fb5c
    """
    if getattr(adapter, "shuffle", False) and hasattr(adapter, "_epoch"):
        adapter._epoch = draw_seed()


def record_state(model: Any, state: dict[str, Any]) -> None:
    """On JAX, store the arrays that Keras copies back into the variables after its loop."""
    vars(model)["_jax_state"] = state


def compiled_loss(model: Any) -> Any:
    """Return the model's CompileLoss. Once it is `built`, its `metrics` track the loss of each output."""
    return model._compile_loss


def strategy_of(model: Any) -> Any:
    """Return the strategy that the model was created under, or None.

    The public `distribute_strategy` falls back to the current strategy, which would hide a missing scope.
    """
    return model._distribute_strategy


def building_from(model: Any, first_batch: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """In this block, build a model under a strategy from the batch that `first_batch(loader)` returns."""

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        # Many VAEs and GANs define `train_step` but no `call`, so Keras cannot build them in advance.
        if type(model).call is keras.Model.call:
            return
        if iterator is not None and model._distribute_strategy is not None:
            data_batch = first_batch(iterator)
        type(model)._maybe_symbolic_build(model, data_batch=data_batch)

    return overridden(model, "_maybe_symbolic_build", build)


MASKS = Feature("reading the masks of outputs", {_MASKING: "get_keras_mask set_keras_mask"})


def mask_of(tensor: Any) -> Any:
    MASKS.require()
    return _find(_MASKING).get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        _find(_MASKING).set_keras_mask(tensor, mask)
    return tensor


JAX_DEVICES = Feature(
    "batches of any size on several devices",
    {_JAX_TRAINER: "_distribute_data|_data_to_jax_arrays_on_devices", _JAX_LAYOUTS: "distribute_data_input"},
)


def place_batches_with(place: Callable[[Any, Any], Any]) -> None:
    """Make Keras call `place(array, layout)` to put each array of a batch on the devices.

    Both arguments are None for a missing array, such as absent sample weights.
    """
    _find(_JAX_LAYOUTS).distribute_data_input = lambda part, layout, batch_dim_name=None: place(part, layout)
    trainer = _find(_JAX_TRAINER)
    if distribute := getattr(trainer, "_distribute_data", None):
        distribute = inspect.unwrap(distribute)

        def with_gaps(batch: Any, layouts: Any = None) -> Any:
            """Skip None in a batch, such as the `sample_weight=None` of `train_on_batch`.

            Up to Keras 3.13, `_distribute_data` asks None for its shape:
            https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/jax/trainer.py
            """
            if layouts is None and (distribution := keras.distribution.distribution()):
                layouts = keras.tree.map_structure(
                    lambda part: None if part is None else distribution.get_data_layout(part.shape), batch
                )
            return distribute(batch, layouts)

        vars(with_gaps)["__wrapped__"] = distribute
        trainer._distribute_data = with_gaps


STACKING = Feature("steps_per_execution", {_UTILS: "super_batch_iterator PartialBatchList"})


def stacks_batches() -> bool:
    """Return whether Keras stacks the batches of a group of steps, as 3.16 does on JAX but 3.13 does not."""
    options = inspect.signature(adapter_class().get_jax_iterator).parameters
    return keras.backend.backend() == "jax" and "super_batch" in options


def stacked(batches: Iterator[Any], count: int) -> Iterator[Any]:
    STACKING.require()
    return _find(_UTILS).super_batch_iterator(batches, count)


def is_unstacked_rest(item: Any) -> bool:
    """Return whether `item` is a list of batches that were too few or too unequal in size to be stacked."""
    return type(item).__name__ == "PartialBatchList"


REPLICAS = Feature(
    "losses on several devices", {_LOSS: "scale_loss_for_distribution unscale_loss_for_distribution"}
)


@contextmanager
def losses_unscaled() -> Iterator[None]:
    """In this block, Keras does not divide losses by the number of replicas.

    Keras divides only the losses that are means (`reduce_values`), so the kit scales all losses itself:
    https://github.com/keras-team/keras/blob/v3.13.2/keras/src/losses/loss.py
    """
    REPLICAS.require()
    with (
        overridden(_find(_LOSS), "scale_loss_for_distribution", lambda loss: loss),
        overridden(_find(_LOSS), "unscale_loss_for_distribution", lambda loss: loss),
    ):
        yield


BATCH_NORM = Feature("BatchNormalization on several devices", {"keras:layers.BatchNormalization": "_moments"})


def before_moments(layer: Any, change: Callable[[Any], Any]) -> AbstractContextManager[None]:
    BATCH_NORM.require()
    moments = layer._moments
    return overridden(layer, "_moments", lambda inputs, mask: moments(change(inputs), mask))


DESCRIBING = Feature(
    "comparing a model with that of a saved run",
    {
        "keras:Model": "_flatten_layers _compile_loss",
        "keras:Function": "_nodes_by_depth",
        "keras:Optimizer": "_learning_rate",
        "keras:losses.SparseCategoricalCrossentropy": "_fn_kwargs",
        _COMPILED_LOSS: "_user_loss_weights",
    },
)


def connections(model: Any) -> list[Any]:
    """Return each call in a functional model: its operation and its arguments, with tensors as numbers."""
    layers = {id(layer): f"layer {number}" for number, layer in enumerate(model.layers)}
    numbers = {id(tensor): f"input {at}" for at, tensor in enumerate(keras.tree.flatten(model.inputs))}

    def numbered(value: Any) -> Any:
        is_tensor = isinstance(value, keras.KerasTensor)
        return numbers.setdefault(id(value), f"tensor {len(numbers)}") if is_tensor else value

    calls = []
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            operation, arguments = node.operation, (node.arguments.args, node.arguments.kwargs)
            options = {
                k: v for k, v in vars(operation).items() if k != "name" and isinstance(v, int | float | str)
            }
            name = layers.get(id(operation)) or [
                type(operation).__name__,
                {k: v for k, v in options.items() if k[0] != "_"},
            ]
            # Keras adds `mask=None` to some calls, depending on its version.
            given = [each for each in keras.tree.flatten(arguments) if each is not None]
            calls.append(str([name, *map(numbered, [*given, *node.outputs])]))
    return [*calls, *map(numbered, keras.tree.flatten(model.outputs))]


def rate_or_schedule(optimizer: Any) -> Any:
    return optimizer._learning_rate


def loss_weights(model: Any) -> Any:
    return getattr(model._compile_loss, "_user_loss_weights", None)


RESUMING = Feature(
    "fit with checkpoints",
    {
        "keras:Model": "_initial_epoch _symbolic_build",
        _LOADER: "_enumerate_iterator _interrupted_warning",
        _ARRAYS: "can_convert_arrays",
        _STATE: "get_global_attribute",
    },
)


def session_value(name: str) -> Any:
    """Return a value from Keras's global state. `keras.utils.clear_session` resets it to None."""
    return _find(_STATE).get_global_attribute(name)


SEEDS = Feature(
    'setup(seed="auto")',
    {_STATE: "get_global_attribute set_global_attribute", "keras.src.utils.rng_utils": "GLOBAL_RANDOM_SEED"},
    fix=f"Pass a number as the seed. Or use Keras {OLDEST} to {NEWEST}: {INSTALL}",
)


def recorded_seed() -> int | None:
    """Return the argument of the latest `keras.utils.set_random_seed`, or None if there has been none."""
    return None if SEEDS.missing else session_value("global_random_seed")


def record_seed(seed: int) -> None:
    _find(_STATE).set_global_attribute("global_random_seed", seed)


def are_arrays(nest: Any) -> bool:
    return bool(_find(_ARRAYS).can_convert_arrays(nest))


def packed_arrays(*arguments: Any, **options: Any) -> tuple[Any, int]:
    """Validate arrays as fit does, and return them with class weights applied, and the batch size."""
    adapter = _find(_ARRAYS).ArrayDataAdapter(*arguments, **options)
    return adapter._inputs, adapter.batch_size


def batches_of(loader: Any) -> Any:
    return loader._get_iterator()


def replace_steps(loader: Any, steps: Callable[[], Iterator[tuple[int, int, Any]]]) -> None:
    loader._enumerate_iterator = steps


def warn_out_of_data(loader: Any) -> None:
    loader._interrupted_warning()


def starting_at(model: Any, epoch: int) -> AbstractContextManager[None]:
    """In this block, fit starts with `epoch`. Fit reads this value after `on_train_begin`."""
    return overridden(model, "_initial_epoch", epoch)


def forget_validation(model: Any) -> None:
    vars(model).pop("_eval_epoch_iterator", None)


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


WORKERS = Feature(
    "resuming a PyDataset that has workers",
    {
        f"{_ADAPTERS}.py_dataset_adapter:PyDatasetAdapter": "enqueuer",
        f"{_ADAPTERS}.py_dataset_adapter:PyDatasetEnqueuer": "ready_queue",
    },
)


def drop_loaded_batches(loader: Any) -> None:
    """Drop the batches that a PyDataset's workers have loaded ahead. `PyDatasetEnqueuer.stop` keeps them."""
    WORKERS.require()
    loader.data_adapter.enqueuer.ready_queue.queue.clear()


# `resume.callbacks` checks these attributes for each callback that a run uses.
SAVER_COUNTS = ("_batches_seen_since_last_saving", "_last_batch_seen")
BOARD_COUNTS = ("_global_train_batch", "_global_test_batch")
EMA_IS_SWAPPED = ("_ema_weights_in_model",)
BEST_MODELS = Feature("resuming a ModelCheckpoint", {"keras:callbacks.ModelCheckpoint": "_save_model"})


def around_saving(saver: Any, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """In this block, a ModelCheckpoint calls `wrapper(save, ...)` instead of its method `save`.

    `save` is the method that decides whether to save the model and then saves it.
    """
    BEST_MODELS.require()
    return overridden(saver, "_save_model", partial(wrapper, saver._save_model))


CSV_LOGS = Feature("resuming a CSVLogger", {_FILES: "File"})


def open_file(name: str, mode: str) -> Any:
    """Open a local or remote file in the same way as Keras's loggers."""
    CSV_LOGS.require()
    return _find(_FILES).File(name, mode)


TF_DATA = Feature(
    "checkpoints and profiles of a tf.data pipeline",
    {"tensorflow:data.Dataset": "_inputs _functions"},
    library="This TensorFlow",
    fix="Install an earlier TensorFlow and restart the session, or pass arrays or a PyDataset instead.",
)


def operations_in(dataset: Any) -> set[str]:
    """Return the types of all operations in the functions that a tf.data pipeline runs."""
    TF_DATA.require()
    graphs = [each.function.graph.as_graph_def() for each in dataset._functions()]
    bodies = [
        body for graph in graphs for body in (graph.node, *(f.node_def for f in graph.library.function))
    ]
    return {node.op for body in bodies for node in body}.union(*map(operations_in, dataset._inputs()))


def shuffles_in(dataset: Any) -> int:
    TF_DATA.require()
    return type(dataset).__name__.count("Shuffle") + sum(map(shuffles_in, dataset._inputs()))


def step_of(dataset: Any) -> dict[str, Any]:
    """Return the inputs, the functions and the constants of the last step of a tf.data pipeline."""
    import tensorflow as tf

    TF_DATA.require()

    def constant(value: Any) -> Any:
        is_constant = (
            tf.is_tensor(value) and hasattr(value, "numpy") and value.dtype not in (tf.variant, tf.resource)
        )
        return value.numpy() if is_constant else None

    found = {
        name.lstrip("_"): tf.nest.map_structure(constant, each)
        for name, each in vars(dataset).items()
        if tf.is_tensor(each) or isinstance(each, list)
    }
    functions = [getattr(each, "_func", None) for each in dataset._functions()]
    return {**found, "inputs": list(dataset._inputs()), "functions": functions}
