"""Split each weight, its gradient and its optimizer state across the devices that share a batch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from kit.keras import private
from kit.keras.hooks import wrap_method

_FEWEST_VALUES = 16  # Smaller variables, such as counters and seeds, are not split.
_MANY_VALUES = 1 << 18
_MARK = "made_for_sharding"


class Sharded(keras.distribution.ModelParallel):
    """A distribution that chooses each variable's layout from its shape. A LayoutMap would need its name."""

    def __init__(self, mesh: Any) -> None:
        super().__init__(layout_map=keras.distribution.LayoutMap(mesh))

    def get_variable_layout(self, variable: Any) -> Any:
        setattr(variable, _MARK, True)
        shape, count = tuple(variable.shape), self.device_mesh.devices.size
        axes: list[str | None] = [None] * len(shape)
        # JAX can store an array only in equal parts (`_common_shard_shape`):
        # https://github.com/jax-ml/jax/blob/jax-v0.7.2/jax/_src/sharding.py
        dividing = [size for size in shape if size % count == 0]
        if dividing and math.prod(shape) >= _FEWEST_VALUES:
            axes[shape.index(max(dividing))] = self.batch_dim_name
        elif math.prod(shape) >= _MANY_VALUES:
            warnings.warn(
                f"{variable.path} is not sharded, so every device holds a full copy. No dimension of its "
                f"shape {shape} is divisible by {count}. Round one dimension up to a multiple of {count}.",
                stacklevel=2,
            )
        return keras.distribution.TensorLayout(axes, self.device_mesh)


def is_sharded(model: Any) -> bool:
    """Return whether the model was created for sharding. Before it has weights, its optimizer shows this."""
    counters = getattr(getattr(model, "optimizer", None), "variables", [])[:1]
    return any(hasattr(variable, _MARK) for variable in (*model.variables, *counters))


def warn_of_whole_weights(model: Any) -> None:
    whole = [each.path for each in model.weights if not hasattr(each, _MARK)]
    if whole:
        warnings.warn(
            f"{len(whole)} of the model's {len(model.weights)} weights are not sharded, such as {whole[0]}, "
            "so every device holds a full copy of them. Build or load every part of the model inside `with "
            "runtime.scope(shard_weights=True):`.",
            stacklevel=2,
        )


def outputs_by_rows(rows: int, split: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """While a step is traced, split each layer's output by examples.

    Without this constraint, XLA would split the output in the same way as the layer's weights.
    """

    def constrain(output: Any) -> Any:
        shape: tuple[int, ...] = getattr(output, "shape", ())
        has_rows = keras.ops.is_tensor(output) and len(shape) > 0 and shape[0] % rows == 0
        return private.with_mask(split(output), private.mask_of(output)) if has_rows else output

    def call(method: Any, layer: Any, /, *arguments: Any, **options: Any) -> Any:
        return keras.tree.map_structure(constrain, method(layer, *arguments, **options))

    # The class is patched during the trace, because a quantized layer bypasses its own `call`.
    return wrap_method(keras.Layer, "__call__", call)
