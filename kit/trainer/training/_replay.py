"""The training and evaluation steps, as functions that XLA can trace once and then replay.

These functions receive everything they use as arguments, because a replay checks its arguments for changes.
They do not receive the updater, whose counters change at every step.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from kit.pytorch.batching.calling import loss_of
from kit.trainer.reporter import get_current_reporter, is_reporting, report_scope
from kit.trainer.summary import is_scalar
from kit.trainer.training._feeder import Feeder, report_loss


def replayed(feeder: Feeder, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` for replay on XLA.

    A replay runs no Python code, so the values that `function` reports become outputs of its graph. The
    wrapper reports them after each call.
    """
    if feeder.replays is False or not feeder.strategy.backend.lazy:
        return function

    def with_reports(reports: bool, *arguments: Any) -> Any:
        observation: dict[str, Any] = {}
        with report_scope(observation) if reports else nullcontext():
            return function(*arguments), observation

    with_reports.__name__ = "StandardUpdater.update_core"
    compiled = feeder.accelerator._strategy.replayed(with_reports, warns=bool(feeder.replays))

    def call(*arguments: Any) -> Any:
        result, observation = compiled(is_reporting(), *arguments)
        if observation:
            get_current_reporter().observation.update(observation)
        return result

    return call


def batch_loss(feeder: Feeder, model: Any, loss_func: Any, batch: Any) -> torch.Tensor:
    with feeder.accelerator.autocast():
        output = feeder.call("loss", model if loss_func is None else loss_func, batch)
    loss = output if type(output) is torch.Tensor else loss_of(output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
        raise TypeError(
            f"The model must return the batch's loss as one number, but returned {got}. Wrap the model in a "
            "module that computes the loss, or pass loss_func= to the updater."
        )
    if loss is not output:
        report_loss(loss, model)
    return loss


def train_on(
    feeder: Feeder,
    model: Any,
    loss_func: Any,
    batch: Any,
    share: Any,
    weight: float | None,
    optimizer: Any,
    clip_norm: float | None,
) -> None:
    """Add the gradient of `share` times the loss, and take a step if there is an optimizer."""
    loss = batch_loss(feeder, model, loss_func, batch)
    feeder.accelerator.backward(loss if share is None else loss * share, weight=weight)
    if optimizer is not None:
        feeder.accelerator.step(optimizer, clip_norm)


def evaluate_on(feeder: Feeder, target: Any, function: Any, batch: Any, keeps_output: bool) -> Any:
    # Rounding scores to bf16 creates ties, which would change a ranking metric such as AUC.
    precision = nullcontext() if keeps_output or feeder.plain else feeder.accelerator.autocast()
    with torch.no_grad(), precision:
        output = feeder.call("evaluation", function, batch)
        if is_scalar(loss := loss_of(output)) and (
            loss is not output or not get_current_reporter().observation
        ):
            report_loss(loss, target)
    return output if keeps_output else None
