"""Set Keras's global dtype policy to the runtime's precision, unless the user has set a policy."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import keras

POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
_thread = threading.local()  # Keras keeps its policy for each thread.


def _session() -> SimpleNamespace:
    """Return what the kit has done since Keras last returned to its default policy."""
    # `keras.utils.clear_session` resets the policy and this counter together.
    if keras.backend.get_uid("kit_dtype_policy") == 1 or not hasattr(_thread, "session"):
        _thread.session = SimpleNamespace(has_set_policy=False)
    return _thread.session


@cache
def _ours(precision: str) -> Any:
    """Return the kit's policy. It is cached, so `is` tells it from a user's policy of the same name."""
    return keras.DTypePolicy(POLICIES[precision])


def users_choice() -> str | None:
    """Return the user's policy as "fp32", "bf16", "fp16" or its own name, or None if there is none."""
    policy = keras.config.dtype_policy()
    is_default = policy.name == "float32" and not _session().has_set_policy
    if is_default or any(policy is _ours(precision) for precision in POLICIES):
        return None
    return {name: precision for precision, name in POLICIES.items()}.get(policy.name, str(policy.name))


def set_policy(precision: str) -> None:
    keras.config.set_dtype_policy(_ours(precision))
    _session().has_set_policy = True


@contextmanager
def scope(precision: str) -> Iterator[None]:
    before, had_set = keras.config.dtype_policy(), _session().has_set_policy
    if not users_choice():
        set_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
        _session().has_set_policy = had_set
