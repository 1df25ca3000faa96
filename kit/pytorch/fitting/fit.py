"""The signature of `acc.fit`, and the checks that need no device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from kit.checkpoints import Checkpoints
from kit.pytorch.batching.batches import Batches, PreparedLoader, require_count
from kit.pytorch.fitting.job import History, Job, Recipe
from kit.pytorch.fitting.schedules import with_unit
from kit.pytorch.fitting.workers import train_everywhere
from kit.pytorch.strategy import needs_closure

if TYPE_CHECKING:
    from kit.pytorch.accelerator import Accelerator


def fit(
    self: Accelerator,
    model: nn.Module,
    data: Any,
    *,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    optimizer: Optimizer | None = None,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    validation: Any = None,
    metrics: Mapping[str, Callable[..., Any]] | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    patience: int | None = None,
    scheduler: str | tuple[LRScheduler, str] | None = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    ema: float | None = None,
    augment: Callable[..., Any] | None = None,
    checkpoints: Checkpoints | None = None,
    processes: int | Literal["auto"] | None = None,
    shard_weights: bool = False,
    title: str = "",
    verbose: bool = True,
    **options: Any,
) -> History:
    """Train a model on all devices, and show the live dashboard.

    The model that you pass holds the result, also after an interrupt. That is the best epoch's weights with
    `maximize` or `minimize`, or else the moving average with `ema`, or else the latest weights. The
    validation set and the metrics are tried once before the first step.

    Args:
        model: The module to train. It is moved to the device.
        data: Anything that `batches` accepts, or a DataLoader. In a tuple, the last item is the targets and
            the others are the model's inputs. In a dict, the targets are called "labels". A single array is
            its own target, as for an autoencoder.
        loss: A function or module that is called as `loss(outputs, targets)`, with the whole global batch in
            float32. Leave it out if the model returns its own loss when it gets the whole batch, either as a
            scalar or as a field called `loss`.
        optimizer: The default is the scheduler's optimizer, or else AdamW with torch's defaults.
        epochs: The total number of epochs, including those of earlier sessions.
        batch_size: The global batch size, 32 by default. A DataLoader has its own.
        shuffle: Whether each epoch uses a new random order. The default is True, except for a DataLoader or
            a stream, which keep their own order.
        validation: The data to evaluate after each epoch, in any form that `data` may have.
        metrics: A dict from names to metrics, each called as `metric(outputs, targets)` with CPU tensors for
            the whole validation set. scikit-learn's functions and torchmetrics objects work as they are.
        maximize: The name of the value whose highest epoch is the best, such as "val_accuracy".
        minimize: The name of the value whose lowest epoch is the best, such as "val_loss".
        patience: Stop after this many epochs without a new best one.
        scheduler: "cosine" or "one-cycle", which span all the steps and peak at the optimizer's learning
            rate, or a pair of a torch scheduler and its unit, which is "step" or "epoch".
        accumulate: The number of batches whose gradients make one step. A cross-entropy is weighted by its
            tokens or class weights as in one large batch, and any other loss by its examples.
        clip_norm: If given, the gradients are clipped to this total norm.
        ema: The decay of a moving average of the weights, such as 0.999. Validation uses the average.
        augment: A function that gets each training batch on the device, and returns the new batch. If it has
            several parameters, it gets the batch's items, as in `lambda x, y: (x.flip(-1), y)`.
        checkpoints: A `kit.Checkpoints`. With it, the same call resumes the run, even in the middle of an
            epoch, and training ends in time before the session does.
        processes: The number of processes, as for `launch`. The default is one for each GPU.
        shard_weights: Whether to split the model across the devices, as for `prepare`.
        title: The name to show on the dashboard.
        verbose: Whether to show the dashboard.
        **options: Further arguments for `batches`, such as `collate_fn`, `drop_last` or `workers`. They
            apply to the validation set too, which never drops a batch.

    Returns:
        A `History`.

    Raises:
        TypeError: An argument is of the wrong type, or the batches do not fit the model and the loss.
        ValueError: An argument is invalid, `maximize` or `minimize` names no value, or a metric fails.
        KitError: The checkpoint is of another experiment, the weights have become NaN or infinite, or the
            outputs for the validation set do not fit in memory.

    Example:
        >>> import torch
        >>> from kit.pytorch import Accelerator
        >>> acc, model = Accelerator(), torch.nn.Linear(1, 1, bias=False)
        >>> x, optimizer = torch.ones(80, 1), torch.optim.SGD(model.parameters(), lr=0.25)
        >>> mse = torch.nn.functional.mse_loss
        >>> history = acc.fit(model, (x, 3 * x), loss=mse, optimizer=optimizer, epochs=9, verbose=False)
        >>> round(model.weight.item(), 1), len(history.history["loss"])
        (3.0, 9)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`fit` trains a torch module, not a {type(model).__name__}. Create the model first.")
    require_count("epochs", epochs)
    data, validation = _plain(data, options), _plain(validation, options)
    if isinstance(data, DataLoader):
        if batch_size is not None or shuffle is not None or options.keys() - {"scale_images"}:
            raise TypeError("A DataLoader has its own batch size and order. Set them in the DataLoader.")
        batch_size = data.batch_size
    batching = {
        "batch_size": 32 if batch_size is None else batch_size,
        "shuffle": not isinstance(data, IterableDataset) if shuffle is None else shuffle,
        **options,
    }
    schedule, unit = with_unit(scheduler)
    metrics = {} if metrics is None else metrics
    recipe = Recipe(
        loss, augment, validation, metrics, maximize, minimize, patience, unit, accumulate, clip_norm, ema
    )
    if optimizer is None:
        optimizer = schedule.optimizer if isinstance(schedule, LRScheduler) else _adamw(model, loss)
    if not hasattr(optimizer, "param_groups") or needs_closure(optimizer):
        raise TypeError(
            "optimizer must be one whose step needs no closure, such as `AdamW(model.parameters())`, not "
            f"{optimizer!r:.40}. For LBFGS, write the loop yourself."
        )
    job = Job(
        model, optimizer, schedule, data, batching, epochs, recipe, checkpoints, shard_weights, title, verbose
    )
    return train_everywhere(self, job, processes)


def _plain(data: Any, options: dict[str, Any]) -> Any:
    """Return data that belongs to no Accelerator, so that it can be sent to the workers."""
    if isinstance(data, PreparedLoader):
        if data._source.scales_images:
            options.setdefault("scale_images", data._source.scales_images)
        return data.original
    if isinstance(data, Batches):
        raise TypeError(
            "`fit` makes the batches itself. Pass the data and the batch size, not `acc.batches`."
        )
    return data


def _adamw(model: nn.Module, loss: Any) -> Optimizer:
    owners = nn.ModuleList([model, loss] if isinstance(loss, nn.Module) else [model])
    if not (weights := [weight for weight in owners.parameters() if weight.requires_grad]):
        raise ValueError(
            "The model has no trainable weights. Set `requires_grad` on those that should learn."
        )
    return torch.optim.AdamW(weights)
