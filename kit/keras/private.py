"""Every use of a name that Keras does not publish. `kit.keras.setup` calls `missing` before it needs any."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from kit.keras.patches import reroute, shadowed

_ADAPTERS = "keras.src.trainers.data_adapters"
_LOADER = "keras.src.trainers.epoch_iterator:EpochIterator"
_ARRAYS = f"{_ADAPTERS}.array_data_adapter"
_SLICING = f"{_ADAPTERS}.array_slicing"
_STATE = "keras.src.backend.common.global_state"
_MASKING = "keras.src.backend.common.masking"
_FILES = "keras.src.utils.file_utils"
_LOSS = "keras.src.losses.loss"
_JAX_TRAINER = "keras.src.backend.jax.trainer"
_JAX_LAYOUTS = "keras.src.backend.jax.distribution_lib"

# The names that each module or class must have, or that its methods must use. Of "a|b", one is enough.
HOOKS = {
    "both": {
        "keras:Model": "_flatten_layers _compile_loss _loss_tracker _symbolic_build _initial_epoch "
        "_eval_epoch_iterator",
        "keras:Layer": "_layers",
        "keras:Optimizer": "_learning_rate",
        "keras:losses.SparseCategoricalCrossentropy": "fn _fn_kwargs",
        "keras:callbacks.ModelCheckpoint": "_save_model _batches_seen_since_last_saving _last_batch_seen",
        "keras.src.trainers.compile_utils:CompileLoss": "metrics _user_loss_weights",
        _LOADER: "data_adapter _get_iterator _enumerate_iterator _interrupted_warning _steps_seen",
        f"{_ADAPTERS}.data_adapter": "DataAdapter",
        _ARRAYS: "can_convert_arrays",
        f"{_ARRAYS}:ArrayDataAdapter": "_inputs _shuffle",
        _SLICING: "convert_to_sliceable train_validation_split slice_tensorflow_sparse_wrapper",
        _STATE: "get_global_attribute set_global_attribute",
        _MASKING: "get_keras_mask set_keras_mask",
        _FILES: "File",
    },
    "jax": {
        "keras:Model": "_jax_state state_sync|jax_state_sync",
        "keras:distribution.TensorLayout": "backend_layout",
        _JAX_TRAINER: "_distribute_data|_data_to_jax_arrays_on_devices",
        _JAX_LAYOUTS: "distribute_data_input",
    },
    "tensorflow": {
        "keras:Model": "_distribute_strategy _maybe_symbolic_build",
        "keras:Layer": "_losses",
        "keras:layers.BatchNormalization": "_moments",
        _LOSS: "scale_loss_for_distribution unscale_loss_for_distribution",
        "tensorflow:data.Dataset": "_inputs _functions",
    },
}
_find = pkgutil.resolve_name


def missing() -> list[str]:
    lacking = []
    for place, names in [*HOOKS["both"].items(), *HOOKS[keras.backend.backend()].items()]:
        try:
            known = _names_in(_find(place))
        except (ImportError, AttributeError):
            known = set()
        owner = place.replace(":", ".")
        lacking += [f"{owner}.{name}" for name in names.split() if known.isdisjoint(name.split("|"))]
    return lacking


def _names_in(owner: Any) -> set[str]:
    """An object's attributes are found in the code of its class, since making one would use the device."""
    members = [inspect.unwrap(each) for kind in getattr(owner, "__mro__", ()) for each in vars(kind).values()]
    return set(dir(owner)).union(*(each.__code__.co_names for each in members if inspect.isfunction(each)))


# Models and their parts

SAVER_COUNTS = ("_batches_seen_since_last_saving", "_last_batch_seen")


def layers_of(model: Any) -> list[Any]:
    """At any depth, without the model."""
    return list(model._flatten_layers(include_self=False))


def has_layers(layer: Any) -> bool:
    return bool(layer._layers)


def added_losses(model: Any) -> list[Any]:
    """What the last call gave to `add_loss`, without the weights' regularizers."""
    return [loss for layer in (model, *layers_of(model)) for loss in layer._losses]


def compiled_loss(model: Any) -> Any:
    """Its `metrics` average each output's own loss, once it is `built`."""
    return model._compile_loss


def kept_until_compile(model: Any) -> dict[str, Any]:
    """A place for notes. `compile` makes a new loss tracker when it drops the traced steps."""
    return vars(model._loss_tracker).setdefault("kit_notes", _Notes()).notes if model.compiled else {}


class _Notes:
    """Saving a model would search a bare dict."""

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}


def loss_weights(model: Any) -> Any:
    return getattr(model._compile_loss, "_user_loss_weights", None)


def loss_options(loss: Any) -> dict[str, Any]:
    return dict(getattr(loss, "_fn_kwargs", {}))


def rate_or_schedule(optimizer: Any) -> Any:
    return optimizer._learning_rate


def mask_of(tensor: Any) -> Any:
    return _find(_MASKING).get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        _find(_MASKING).set_keras_mask(tensor, mask)
    return tensor


def around_saving(saver: Any, through: Callable[..., None]) -> AbstractContextManager[None]:
    """`through` gets the method with which a ModelCheckpoint decides and saves, and its arguments."""
    save = saver._save_model
    return shadowed(saver, "_save_model", lambda *arguments, **options: through(save, *arguments, **options))


def open_file(name: str, mode: str) -> Any:
    """As Keras's loggers open theirs, which may be remote."""
    return _find(_FILES).File(name, mode)


def session_value(name: str) -> Any:
    """None again after `keras.utils.clear_session`."""
    return _find(_STATE).get_global_attribute(name)


def set_session_value(name: str, value: Any) -> None:
    _find(_STATE).set_global_attribute(name, value)


# The loop of fit. A loader is Keras's EpochIterator, and reads the data through its `data_adapter`.


def on_new_loaders(receive: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Before any data is read or converted."""

    def create(initialize: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        initialize(loader, *arguments, **options)
        receive(loader)

    return reroute(_find(_LOADER), "__init__", create)


def on_loaders_of(model: Any, receive: Callable[[Any], None]) -> AbstractContextManager[None]:
    """At each fit and evaluate, which show their loader to the method that builds the model."""
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    build = getattr(model, name)

    def catch(iterator: Any = None, **options: Any) -> None:
        if iterator is not None:
            receive(iterator)
        build(iterator=iterator, **options)

    return shadowed(model, name, catch)


def batches_of(loader: Any) -> Any:
    return loader._get_iterator()


def before_each_reading(loader: Any, prepare: Callable[[bool], None]) -> None:
    """`prepare` is told whether the last reading was used. Keras also starts some that it drops."""
    start = loader._get_iterator

    def prepared() -> Any:
        prepare(loader._steps_seen > 0)
        return start()

    loader._get_iterator = prepared


def replace_steps(loader: Any, steps: Callable[[], Iterator[tuple[int, int, Any]]]) -> None:
    loader._enumerate_iterator = steps


def warn_out_of_data(loader: Any) -> None:
    loader._interrupted_warning()


def first_epoch_kept(model: Any) -> AbstractContextManager[None]:
    return shadowed(model, "_initial_epoch", None)


def set_first_epoch(model: Any, epoch: int) -> None:
    """Fit reads it after `on_train_begin`."""
    vars(model)["_initial_epoch"] = epoch


def forget_validation(model: Any) -> None:
    vars(model).pop("_eval_epoch_iterator", None)


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


# Data


def adapter_class() -> Any:
    return _find(f"{_ADAPTERS}.data_adapter").DataAdapter


def are_arrays(nest: Any) -> bool:
    return bool(_find(_ARRAYS).can_convert_arrays(nest))


def array_adapter(*arguments: Any, **options: Any) -> Any:
    """It checks the arrays, and turns class weights into sample weights."""
    return _find(_ARRAYS).ArrayDataAdapter(*arguments, **options)


def arrays_and_shuffle(adapter: Any) -> tuple[Any, Any]:
    """None and False if the adapter reads no arrays."""
    reads_arrays = isinstance(adapter, _find(_ARRAYS).ArrayDataAdapter)
    return (adapter._inputs, adapter._shuffle) if reads_arrays else (None, False)


def slicing() -> Any:
    return _find(_SLICING)


def seed_shuffle(adapter: Any, draw_seed: Callable[[], int]) -> None:
    """Keras 3.16 seeds the order of a PyDataset with its count of epochs. Before that, `random` drew it."""
    if getattr(adapter, "shuffle", False) and hasattr(adapter, "_epoch"):
        adapter._epoch = draw_seed()


def stacks_batches() -> bool:
    """On JAX, Keras 3.16 stacks the batches of a group of steps, and 3.13 does not."""
    return "super_batch" in inspect.signature(adapter_class().get_jax_iterator).parameters


def stacked(batches: Iterator[Any], count: int) -> Iterator[Any]:
    return _find(f"{_ADAPTERS}.data_adapter_utils").super_batch_iterator(batches, count)


def is_unstacked_rest(item: Any) -> bool:
    """Batches that are too few to stack, or unequal, come in a list."""
    return type(item).__name__ == "PartialBatchList"


def operations_in(dataset: Any) -> set[str]:
    """The kinds of operation in the functions that a tf.data pipeline runs."""
    graphs = [each.function.graph.as_graph_def() for each in dataset._functions()]
    bodies = [
        body for graph in graphs for body in (graph.node, *(f.node_def for f in graph.library.function))
    ]
    return {node.op for body in bodies for node in body}.union(*map(operations_in, dataset._inputs()))


# JAX


def place_batches_with(place: Callable[[Any, Any], Any]) -> None:
    """`place` gets each part of a batch with its layout. Both are None for a part that is left out."""
    _find(_JAX_LAYOUTS).distribute_data_input = lambda part, layout, batch_dim_name=None: place(part, layout)
    trainer = _find(_JAX_TRAINER)
    if distribute := getattr(trainer, "_distribute_data", None):
        distribute = inspect.unwrap(distribute)

        def with_gaps(batch: Any, layouts: Any = None) -> Any:
            """Up to Keras 3.13, the `sample_weight=None` of `train_on_batch` is asked for its shape."""
            if layouts is None and (distribution := keras.distribution.distribution()):
                layouts = keras.tree.map_structure(
                    lambda part: None if part is None else distribution.get_data_layout(part.shape), batch
                )
            return distribute(batch, layouts)

        vars(with_gaps)["__wrapped__"] = distribute
        trainer._distribute_data = with_gaps


def record_state(model: Any, state: dict[str, Any]) -> None:
    vars(model)["_jax_state"] = state


def return_state(model: Any) -> None:
    """Put the recorded state back into the variables, which Keras empties while it loops."""
    (getattr(model, "state_sync", None) or model.jax_state_sync)()


# TensorFlow


def strategy_of(model: Any) -> Any:
    """None if it was made outside a strategy's scope."""
    return model._distribute_strategy


def building_from(model: Any, first_batch: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Under a strategy, build from the batch that `first_batch` takes from the loader."""

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        if type(model).call is keras.Model.call:  # Many a VAE or GAN has only a train_step.
            return
        if iterator is not None and model._distribute_strategy is not None:
            data_batch = first_batch(iterator)
        type(model)._maybe_symbolic_build(model, data_batch=data_batch)

    return shadowed(model, "_maybe_symbolic_build", build)


def before_moments(layer: Any, change: Callable[[Any], Any]) -> AbstractContextManager[None]:
    moments = layer._moments
    return shadowed(layer, "_moments", lambda inputs, mask: moments(change(inputs), mask))


@contextmanager
def losses_unscaled() -> Iterator[None]:
    """Keras divides most losses, but not all, by the number of replicas."""
    with (
        shadowed(_find(_LOSS), "scale_loss_for_distribution", lambda loss: loss),
        shadowed(_find(_LOSS), "unscale_loss_for_distribution", lambda loss: loss),
    ):
        yield
