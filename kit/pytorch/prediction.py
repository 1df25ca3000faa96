"""Implement `acc.predict`, which returns one output row for each input, in order.

Short batches are padded to the same size as the others, so that XLA compiles only one program.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kit.pytorch.batching.batches import Batches, PreparedLoader, require_count, source_of
from kit.pytorch.batching.calling import Arguments, Caller
from kit.pytorch.batching.columns import Columns
from kit.pytorch.batching.images import Scaling, images_among, scale_where
from kit.pytorch.batching.loaders import source_of_loader
from kit.pytorch.batching.order import in_known_order
from kit.pytorch.batching.rows import Layout, RowsMismatch, is_ambiguous, join_rows
from kit.pytorch.batching.sources import Loading, Source
from kit.pytorch.nested import fields_of, from_numpy, map_leaves, map_tensors, split
from kit.pytorch.strategy import Strategy


class DefaultBatchSize(int):
    """Marks the default batch size, so that a loader can keep its own unless the caller passed one."""


def modules_of(function: Any) -> list[nn.Module]:
    """Return the modules that a callable uses: itself, or those that a method or function refers to."""
    if isinstance(function, nn.Module):
        return [function]
    near: list[Any]
    if isinstance(function, functools.partial):
        near = [*modules_of(function.func), *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        near = [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
    else:
        near = [getattr(function, "__self__", None)]
    ensembles = [item for value in near if type(value) in (list, tuple) for item in value[:100]]
    return [value for value in (*near, *ensembles) if isinstance(value, nn.Module)]


def _source(inputs: Any, batch_size: int, scale_images: Scaling) -> Source:
    asked = None if isinstance(batch_size, DefaultBatchSize) else batch_size
    require_count("batch_size", batch_size)
    source: Source
    loading = Loading()
    if isinstance(inputs, Batches):
        scale_images = inputs._source.scales_images if scale_images is True else scale_images
        if not isinstance(inputs, PreparedLoader):
            loading = inputs._source.loading
            inputs, batch_size = inputs._source.dataset, asked or inputs._source.batch_size or batch_size
    elif isinstance(inputs, DataLoader):
        scale_images = False
    if isinstance(inputs, DataLoader | PreparedLoader):
        loader = inputs.original if isinstance(inputs, PreparedLoader) else inputs
        source = source_of_loader(in_known_order(loader, asked and int(asked)))
    else:
        source = source_of(inputs, batch_size, None, False, loading)
    source.scales_images = scale_images
    return source


def _without_loss(output: Any) -> Any:
    """Replace the `loss` field with None. Many models return one with the scores if they receive labels."""
    fields, parts = fields_of(output), split(output)
    loss = fields.get("loss") if fields else None
    if not parts or not isinstance(loss, torch.Tensor) or loss.ndim:
        return output
    return parts[1]([None if item is loss else item for item in parts[0]])


def _fetch(output: Any) -> Any:
    return map_tensors(lambda t: t.cpu().float() if t.is_floating_point() else t.cpu(), output)


def _outputs(
    strategy: Strategy, model: Callable[..., Any], source: Source, has_labels: bool
) -> Iterator[Any]:
    """Yield each batch's output on the device, its padded number of rows, and its number of real rows.

    The last item is None for an extra batch that only serves to reveal the structure of the output.
    """
    backend, group, caller, layout = strategy.backend, strategy.group, Caller(model), Layout()

    @strategy.replayed
    def forward(model: Callable[..., Any], inputs: Arguments, are_images: tuple[bool, ...]) -> Any:
        args, keywords = scale_where(inputs, are_images)
        return map_tensors(backend.replicate, _without_loss(model(*args, **keywords)))

    def run(data: Any, rows: int, padded: int) -> Any:
        are_examples = layout.holds_examples(data, rows)
        # Pad the batch, because a new shape would compile again. Repeat the last row, because zeros might not
        # be a valid input.
        chosen = slice(None) if padded == rows else [min(row, rows - 1) for row in range(padded)]
        data = layout.select(data, rows, chosen)
        inputs = ((data,), {}) if are_examples else caller.inputs(data, has_labels)
        are_images = images_among(inputs, data, source.scales_images)
        output = forward(model, strategy.dispatcher.place(inputs), are_images)
        if torch.is_tensor(output) and not output.ndim and not caller.withholds_labels:
            # Many models return only the loss if they receive labels, so call the model again without them.
            caller.withholds_labels = True
            return run(data, padded, padded)
        backend.sync_if_traced()
        return output

    # On XLA, pad even a small input to the full batch size, so that later calls reuse the compiled program.
    padded = (source.batch_size or 0) if backend.lazy else 0
    for number, (data, rows) in enumerate(source.open(0, 0, group)):
        data, padded = map_leaves(from_numpy, data), max(padded, rows.held)
        output = run(data, rows.held, padded)
        yield output, padded, rows.own
        if not number:
            strategy.dispatcher.note_images(data, source.scales_images)
            # Either all processes run the extra batch or none does, because a sharded model needs all of
            # them.
            if any(group.gather_objects(is_ambiguous(output, padded))):
                # A list of three outputs for three rows could be one output per row, or three model heads. A
                # batch of another size tells the two apart.
                yield run(data, rows.held, padded + 1), padded + 1, None


def predict(
    strategy: Strategy, model: Callable[..., Any], inputs: Any, batch_size: int, scale_images: Scaling
) -> Any:
    source = _source(inputs, batch_size, scale_images)
    has_labels = isinstance(inputs, Batches | TensorDataset) or not isinstance(source.dataset, Columns)
    mine: list[list[Any]] = []
    strategy.backend.sync()
    # Use `no_grad`, because `inference_mode` fails on XLA (see `xla/patches.py`). Fork the
    # generator, because a DataLoader draws a seed, which must not affect training.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for result in _outputs(strategy, model, source, has_labels):
            # Copy the previous batch's output to the CPU while the device works on the current batch.
            if mine:
                mine[-1][0] = _fetch(mine[-1][0])
            mine.append(list(result))
    if not mine:
        raise ValueError("The data has no rows. Pass at least one example to `predict`.")
    mine[-1][0] = _fetch(mine[-1][0])
    everyones = strategy.group.gather_objects(mine)
    counted = zip(*([part for part in parts if part[2] is not None] for parts in everyones), strict=True)
    probes = [part for parts in everyones for part in parts if part[2] is None]
    outputs, sizes, own = zip(*(part for batch in counted for part in batch), *probes, strict=True)
    try:
        return join_rows(outputs, sizes, [(at, slice(count)) for at, count in enumerate(own) if count])
    except RowsMismatch as found:
        raise ValueError(
            f"`predict` needs a row of output for each input, but the model returned {found}. Make the "
            "model return a score for each example, not a loss."
        ) from None
