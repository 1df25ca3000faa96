"""Raise an error for labels that are outside the model's classes.

On JAX such a label silently has a loss of zero, because `sparse_categorical_crossentropy` one-hot encodes it:
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/backend/jax/nn.py

Tracing a step shows which array of a batch reaches that loss, and how many classes there are. The labels are
then checked on the host as batches are read, so the check never waits for the device.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np

from kit.keras import private
from kit.keras.arrays import ArrayAdapter
from kit.keras.hooks import wrap_method

_Shapes = tuple[tuple[int, ...], ...]
_MOST_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class _Rule:
    """The valid labels for one loss. `labels` and `weights` are indices into a batch's flattened arrays."""

    labels: int
    weights: int | None
    classes: int
    ignored: int | None
    is_masked: bool

    def are_in_range(self, parts: list[Any]) -> bool:
        labels = np.asarray(parts[self.labels])
        return not labels.size or bool(labels.min() >= 0 and labels.max() < self.classes)

    def check(self, parts: list[Any]) -> None:
        if self.are_in_range(parts):
            return
        labels = np.asarray(parts[self.labels])
        # The mask exists only on the device. Masked positions often have negative labels, so allow those.
        is_wrong = (labels >= self.classes) | ((labels < 0) & (not self.is_masked))
        if self.ignored is not None:
            is_wrong &= labels != self.ignored
        if self.weights is not None:
            counts = np.asarray(parts[self.weights]).ravel() != 0
            is_wrong &= np.repeat(counts, labels.size // counts.size).reshape(labels.shape)
        if is_wrong.any():
            raise ValueError(
                f"The data contains the label {labels[is_wrong][0]:g}, but the model scores {self.classes} "
                f"classes, 0 to {self.classes - 1}. Number the classes from 0, and give the last layer one "
                "unit for each class. To skip a label, pass it as the loss's ignore_class."
            )


class LabelCheck:
    """Checks the labels of one compiled model.

    Rules are stored for each batch shape, because the number of classes can depend on the shape.
    """

    def __init__(self) -> None:
        self._rules: dict[_Shapes, set[_Rule]] = {}
        self._waiting: dict[_Shapes, deque[list[Any]]] = defaultdict(lambda: deque(maxlen=64))

    @classmethod
    def of(cls, model: Any) -> LabelCheck:
        return private.compile_cache(model).setdefault("labels", cls())

    def check(self, batch: Any, is_stacked: bool = False) -> None:
        if self._rules and not any(self._rules.values()):
            return
        parts = jax.tree.leaves(batch)
        shapes = tuple(np.shape(part)[is_stacked:] for part in parts)
        if shapes not in self._rules:
            self._waiting[shapes].append(parts)
        for rule in self._rules.get(shapes, ()):
            rule.check(parts)

    @contextmanager
    def reading(self, model: Any) -> Iterator[None]:
        """In this block, check each batch that the model's fit or evaluate reads."""
        try:
            with private.on_loaders_of(model, self._watch):
                yield
        finally:
            self._waiting.clear()

    def _watch(self, loader: Any) -> None:
        adapter = loader.data_adapter

        def read(**options: Any) -> Iterator[Any]:
            items = type(adapter).get_jax_iterator(adapter, **options)
            if self._is_all_valid(adapter):
                yield from items
                return
            for item in items:
                if private.is_unstacked_rest(item):
                    for batch in item:
                        self.check(batch)
                else:
                    self.check(item, is_stacked=bool(options.get("super_batch")))
                yield item

        adapter.get_jax_iterator = read

    def _is_all_valid(self, adapter: Any) -> bool:
        """Return whether the whole label array is valid, so that its batches need no separate checks."""
        is_ours = isinstance(adapter, ArrayAdapter)
        arrays = adapter.arrays if is_ours else private.arrays_and_shuffle(adapter)[0]
        parts, rules = jax.tree.leaves(arrays), set[_Rule]().union(*self._rules.values())
        if not self._rules or not parts or not all(isinstance(part, np.ndarray) for part in parts):
            return False
        # The rules are for batches with other arrays.
        if any(len(shapes) != len(parts) for shapes in self._rules):
            return False
        return all(parts[rule.labels].size < _MOST_AT_ONCE and rule.are_in_range(parts) for rule in rules)

    def tracing(self, batch: Any) -> AbstractContextManager[Any]:
        """Record the rules while the step is traced with `batch`, before the step first runs."""
        parts = jax.tree.leaves(batch)
        shapes, places = tuple(part.shape for part in parts), {id(part): n for n, part in enumerate(parts)}
        rules = self._rules.setdefault(shapes, set())
        waiting = self._waiting.pop(shapes, ())

        def call(method: Any, loss: Any, /, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            is_sparse = getattr(loss, "fn", None) is keras.losses.sparse_categorical_crossentropy
            if is_sparse and id(y_true) in places and (sample_weight is None or id(sample_weight) in places):
                options = private.loss_options(loss)
                rule = _Rule(
                    labels=places[id(y_true)],
                    weights=places.get(id(sample_weight)),
                    classes=y_pred.shape[options.get("axis", -1)],
                    ignored=options.get("ignore_class"),
                    is_masked=private.mask_of(y_pred) is not None,
                )
                rules.add(rule)
                for earlier in waiting:
                    rule.check(earlier)
            return method(loss, y_true, y_pred, sample_weight)

        # A custom `compute_loss` may call any loss object, so the class is patched during the trace.
        return wrap_method(keras.Loss, "__call__", call)
