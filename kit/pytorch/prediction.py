"""`acc.predict`: a row of output for every row of input, in order, from batches of one shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from kit.pytorch.batching.batches import as_source
from kit.pytorch.batching.columns import Columns, require_batch_size, scale_image
from kit.pytorch.batching.feed import Feed
from kit.pytorch.batching.loader import PreparedLoader, is_indexed, load_indices
from kit.pytorch.modes import evaluating
from kit.pytorch.nested import count_rows, map_tensors, tensors_in


def _my_batches(feed: Feed, inputs: Any, batch_size: int) -> Iterable[Any]:
    """Processes take the batches in turn."""
    rank, size = feed.group.rank, feed.group.size
    if not isinstance(inputs, DataLoader):
        source = as_source(inputs)
        if isinstance(source, Columns):
            return map(source.take, torch.arange(len(source)).split(batch_size)[rank::size])
        inputs = DataLoader(source, batch_size)
    if isinstance(inputs.dataset, IterableDataset) or not is_indexed(inputs):
        return itertools.islice(inputs, rank, None, size)
    if inputs.batch_size is None:
        order = [index for batch in inputs.batch_sampler or () for index in batch]
    elif isinstance(inputs.sampler, RandomSampler | DistributedSampler):
        order = list(range(len(inputs.dataset)))
    else:
        order = list(inputs.sampler)
    order = feed.group.broadcast(order)
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    return load_indices(inputs, batches[rank::size])


def _pad(batch: Any, rows: int, target: int) -> Any:
    """Repeat the last row: zeros could be invalid input, and a new shape would compile again."""
    if rows >= target:
        return batch
    index = torch.arange(target).clamp(max=rows - 1)
    return map_tensors(lambda t: t[index] if t.ndim and len(t) == rows else t, batch)


def _fetch(output: Any, rows: int, padded_rows: int) -> Any:
    def fetch_rows(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or len(tensor) != padded_rows:
            raise ValueError(
                f"`predict` needs a row of output for each input, but the model returned shape "
                f"{tuple(tensor.shape)} for {padded_rows} inputs. Have it return scores, not a loss."
            )
        tensor = tensor.cpu()[:rows]
        return tensor.float() if tensor.is_floating_point() else tensor

    return map_tensors(fetch_rows, output)


def _concatenate(outputs: list[Any]) -> Any:
    joined = (torch.cat(parts) for parts in zip(*map(tensors_in, outputs), strict=True))
    return map_tensors(lambda _: next(joined), outputs[0])


def predict(feed: Feed, model: nn.Module, inputs: Any, batch_size: int, scale_images: bool) -> Any:
    require_batch_size(batch_size)
    backend, group = feed.backend, feed.group
    batch_size = -(-int(batch_size) // group.size)
    inputs = inputs.original if isinstance(inputs, PreparedLoader) else inputs
    scale_images = scale_images and not isinstance(inputs, DataLoader)
    has_labels = isinstance(inputs, Dataset | DataLoader) or not Columns.can_hold(inputs)
    # On XLA even a few rows fill a whole batch, so that the next call finds its program compiled.
    padded_rows = batch_size if backend.lazy else 0
    outputs, running = [], None
    backend.sync()
    # Not `inference_mode`, which XLA rejects. A DataLoader draws a seed, which must not disturb training.
    with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for batch in _my_batches(feed, inputs, batch_size):
            batch = batch[0] if has_labels and isinstance(batch, tuple | list) else batch
            rows = count_rows(batch)
            padded_rows = max(padded_rows, rows)
            batch = feed.place(_pad(batch, rows, padded_rows))
            batch = map_tensors(scale_image, batch) if scale_images else batch
            if isinstance(batch, Mapping):
                output = model(**batch)
            else:
                output = model(*batch) if isinstance(batch, tuple) else model(batch)
            output = map_tensors(backend.replicate, output)
            backend.sync()
            # Fetching one batch behind keeps the device busy meanwhile.
            if running:
                outputs.append(_fetch(*running))
            running = (output, rows, padded_rows)
        if running:
            outputs.append(_fetch(*running))
    turns = itertools.zip_longest(*group.gather_objects(outputs))
    outputs = [output for turn in turns for output in turn if output is not None]
    if not outputs:
        raise ValueError("The data has no rows.")
    return _concatenate(outputs)
