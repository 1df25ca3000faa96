"""Call a metric with the outputs and the targets of the whole validation set."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# These are the names of a scikit-learn function's second parameter.
_PROBABILITIES, _PREDICTIONS = ("y_score", "y_prob", "y_proba"), ("y_pred", "y2", "labels_pred")


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _parameters(function: Any) -> list[str]:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return list(inspect.signature(function).parameters)
    return []


def _probabilities(outputs: torch.Tensor, targets: torch.Tensor, loss: Any) -> torch.Tensor:
    if outputs.shape != targets.shape:
        are_given = bool((outputs >= 0).all()) and torch.allclose(outputs.sum(1), torch.ones(()).to(outputs))
        return outputs if are_given else outputs.softmax(1)
    # One number for each label may be a logit or a probability, and only the loss says which.
    if loss is F.binary_cross_entropy or isinstance(loss, nn.BCELoss):
        return outputs
    if loss is None or loss is F.binary_cross_entropy_with_logits or isinstance(loss, nn.BCEWithLogitsLoss):
        return outputs.sigmoid()
    raise ValueError("this loss does not show whether the outputs are logits or probabilities")


def _for_scikit_learn(function: Any, outputs: torch.Tensor, targets: torch.Tensor, loss: Any) -> list[Any]:
    """Return the targets, and the numbers, probabilities or classes that the function expects."""
    outputs, targets = (each.squeeze(1) if each.ndim == 2 else each for each in (outputs, targets))
    if outputs.ndim > 2:
        raise ValueError(f"scikit-learn takes one or two dimensions, not the shape {tuple(outputs.shape)}")
    if (wanted := _parameters(function)[1]) not in _PROBABILITIES + _PREDICTIONS:
        raise ValueError(f"the kit does not know how to make its `{wanted}` from the outputs")
    if not function.__module__.endswith("_regression"):
        has_one_class = outputs.shape != targets.shape
        outputs = _probabilities(outputs, targets, _unwrapped(loss))
        if wanted in _PREDICTIONS and "log_loss" not in function.__name__:
            outputs = outputs.argmax(1) if has_one_class else (outputs > 0.5).long()
        elif has_one_class and outputs.shape[1] == 2:
            outputs = outputs[:, 1]
    return [targets.numpy(), outputs.numpy()]


def _call(metric: Callable[..., Any], outputs: Any, targets: Any, loss: Any) -> Any:
    if isinstance(metric, nn.Module):
        # Calling a torchmetrics object gives the value for these rows alone. Its copy may keep them.
        return copy.deepcopy(metric).cpu()(outputs, targets)
    if inspect.isfunction(function := _unwrapped(metric)) and function.__module__.startswith("sklearn."):
        return metric(*_for_scikit_learn(function, outputs, targets, loss))
    return metric(targets, outputs) if _parameters(metric)[:1] == ["y_true"] else metric(outputs, targets)


def compute(name: str, metric: Callable[..., Any], outputs: Any, targets: Any, loss: Any) -> float:
    try:
        return float(_call(metric, outputs, targets, loss))
    except Exception as error:
        raise ValueError(
            f"The metric {name!r} failed on the validation set: {str(error).rstrip('.')}. A metric gets the "
            f"outputs ({_describe(outputs)}) and the targets ({_describe(targets)}), and returns one number. "
            "To convert them, wrap it, as in `lambda outputs, targets: f1_score(targets, outputs > 0)`."
        ) from error


def _describe(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
