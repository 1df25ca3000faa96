"""Call a model with a batch. A tuple becomes positional arguments, and a mapping keyword arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from kit.pytorch import private
from kit.pytorch.nested import fields_of, tensors_in

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]

_LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_ID_NAMES = ("id", "ids", "idx", "index")
_BATCH_NAMES = ("batch", "example", "examples", "sample", "samples")


def label_name(fields: Mapping[str, Any]) -> str | None:
    return next((name for name in _LABEL_NAMES if name in fields), None)


def labels_of(batch: Any) -> Any:
    """Return the batch's labels: the field with a name such as "labels", or else the last field with tensors.

    Return None if no field has such a name and fewer than two fields contain tensors.
    """
    fields = fields_of(batch) or {}
    if name := label_name(fields):
        return fields[name]
    items = list(fields.values()) if fields else batch if isinstance(batch, tuple | list) else ()
    with_tensors = [item for item in items if _has_tensors(item)]
    return with_tensors[-1] if len(with_tensors) > 1 else None


def loss_of(output: Any) -> Any:
    """Return the `loss` field of a model's output, or the output itself if it has no such field."""
    return output if isinstance(output, torch.Tensor) else (fields_of(output) or {}).get("loss", output)


def _has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


class Caller:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.withholds_labels = False

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        function: Any = private.uncompiled(self.function)
        # A model that was ported from Chainer may define `__call__` instead of `forward`.
        has_forward = isinstance(function, nn.Module) and type(function).__call__ is nn.Module.__call__
        try:
            signature = inspect.signature(function.forward if has_forward else function)
        except ValueError:  # TorchScript and built-in functions have no signature.
            signature = inspect.signature(lambda *args, **kwargs: None)
        return list(signature.parameters.values())

    @cached_property
    def _required(self) -> list[str]:
        named = (
            each for each in self._parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        )
        return [each.name for each in named if each.default is each.empty]

    @cached_property
    def _most_positional(self) -> float:
        kinds = [each.kind for each in self._parameters]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return math.inf
        return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)

    def __call__(self, batch: Any) -> Any:
        """Call the function with the whole batch, including its labels.

        If the function has one parameter that matches no field, it receives the batch as a single argument.
        """
        if isinstance(batch, tuple):
            takes_whole = self._most_positional == 1 < len(batch)
            return self.function(batch) if takes_whole else self.function(*batch)
        keywords = self._keywords(batch)
        return self.function(batch) if keywords is None else self.function(**keywords)

    def _keywords(self, batch: Any) -> Mapping[str, Any] | None:
        fields = fields_of(batch)
        if fields is None or (len(self._required) == 1 and self._required[0] not in fields):
            return None
        names = {each.name for each in self._parameters}
        if any(each.kind is each.VAR_KEYWORD for each in self._parameters):
            return fields if isinstance(batch, Mapping) or names & fields.keys() else None
        if not names & fields.keys():
            return None if len(self._required) < 2 else fields
        unused = fields.keys() - names - {*_LABEL_NAMES, *_ID_NAMES}
        unfilled = names - fields.keys() - {*_LABEL_NAMES}
        if unfilled and (misnamed := [name for name in unused if _has_tensors(fields[name])]):
            raise TypeError(
                f"The model has no parameter {min(misnamed)!r}, and the batch has no field "
                f"{min(unfilled)!r}. Rename the field if the model needs it, or else remove it from the data."
            )
        return {name: field for name, field in fields.items() if name in names}

    def inputs(self, batch: Any, has_labels: bool) -> Arguments:
        """Return the positional and keyword arguments for a prediction.

        If the batch is a tuple that `has_labels`, the function receives only as many items as it requires.
        """
        fields, required = fields_of(batch), self._required
        if fields and len(required) == 1 and required[0] in _BATCH_NAMES and required[0] not in fields:
            return (batch,), {}
        if isinstance(batch, tuple | list):
            if has_labels and (fields_of(batch[0]) or self._are_arguments(batch[0])):
                return self.inputs(batch[0], False)
            least = max(1, len(required))
            count = least if has_labels or self.withholds_labels else min(len(batch), self._most_positional)
            return tuple(batch[: int(count)]), {}
        if fields is None:
            return (batch,), {}
        if (keywords := self._keywords(batch)) is not None:
            withheld = set(_LABEL_NAMES) - set(required) if self.withholds_labels else ()
            return (), {name: field for name, field in keywords.items() if name not in withheld}
        others = (field for name, field in fields.items() if name not in (*_LABEL_NAMES, *_ID_NAMES))
        tensors = list(filter(_has_tensors, others))
        return (tensors[0] if len(tensors) == 1 else batch,), {}

    def _are_arguments(self, first: Any) -> bool:
        """Return whether a batch's first item is a tuple of the model's arguments.

        That is the case in `((tokens, mask), labels)`. It is not the case in `(images, targets)` when
        `images` is a tuple with one image per example.
        """
        if (
            not isinstance(first, tuple | list)
            or not max(2, len(self._required)) <= len(first) <= self._most_positional
        ):
            return False
        if len(self._required) > 1:
            return True
        is_stacked = all(torch.is_tensor(each) and each.shape[:1] == first[0].shape[:1] for each in first)
        takes_labels = any(each.name in _LABEL_NAMES for each in self._parameters[1:2])
        return isinstance(first, tuple) and is_stacked and not takes_labels
