"""Say how far a Hugging Face stream's `state_dict` and `set_epoch` can be relied on.

Such a stream is a tree of steps, which are the `_BaseExamplesIterable` classes in
https://github.com/huggingface/datasets/blob/main/src/datasets/iterable_dataset.py
"""

from __future__ import annotations

import copy
import sys
from typing import Any

from kit.runtime.packages import release


def _steps_of(step: Any) -> list[Any]:
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return [step, *(each for one in inner for each in _steps_of(one))]


def version_of(stream: Any) -> str:
    """Return the version of datasets that reads this stream, or "" for any other kind of stream."""
    return sys.modules["datasets"].__version__ if hasattr(stream, "_ex_iterable") else ""


def why_state_loses_rows(stream: Any) -> str:
    """Return the reason and the fix, or "" if the stream continues exactly from its state."""
    steps = _steps_of(getattr(stream, "_ex_iterable", None))
    if any(hasattr(step, "buffer_size") for step in steps):
        return (
            "the stream cannot save its shuffle buffer. To resume at once, remove its `shuffle()`, and pass "
            "it with `shuffle=True`."
        )
    if len(steps) > 1 and release(version_of(stream)) < (5, 1):
        return (
            f"datasets {version_of(stream)} can lose its place in a step such as `map` or `filter`. A run "
            "that starts with datasets 5.1 or later resumes at once."
        )
    return ""


def epoch_changes_rows(stream: Any) -> bool:
    """Return whether `skip` or `take` would choose other rows in another epoch, such as held-out ones.

    They do that after a shuffle, and inside a concatenation, which splits them by shard.
    """
    steps = _steps_of(getattr(stream, "_ex_iterable", None))
    cuts = [step for step in steps if hasattr(step, "block_sources_order_when_shuffling")]
    is_joined = any(hasattr(step, "ex_iterables") for step in steps)
    return any(is_joined or hasattr(step, "generator") for cut in cuts for step in _steps_of(cut))


def _copied(step: Any) -> Any:
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _copied(step.ex_iterable)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(_copied, step.ex_iterables))
    return step


def unshared(stream: Any) -> Any:
    """Return a Hugging Face stream that starts at its beginning and has a position of its own.

    Such a stream shares its position with those that were made from it, such as a validation set from `take`.
    It also starts every later pass at a state that was once loaded.
    """
    if not hasattr(stream, "_ex_iterable"):
        return stream
    own = object.__new__(type(stream))
    steps = _copied(stream._ex_iterable)
    vars(own).update(vars(stream), _ex_iterable=steps, _starting_state_dict=None, _epoch=stream.epoch)
    return own
