"""Keras's global dtype policy: the runtime's, unless the user has set another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import keras

from kit.keras import private
from kit.keras.runtime import POLICIES

_HAS_SET = "kit_has_set_the_policy"


@cache
def _ours(precision: str) -> Any:
    """Always the same object, which tells it from a user's policy of the same name."""
    return keras.DTypePolicy(POLICIES[precision])


def users_choice() -> str | None:
    """The user's own policy, as a precision if it is one."""
    policy = keras.config.dtype_policy()
    is_default = policy.name == "float32" and not private.session_value(_HAS_SET)
    if is_default or any(policy is _ours(precision) for precision in POLICIES):
        return None
    return {name: precision for precision, name in POLICIES.items()}.get(policy.name, str(policy.name))


def choose(precision: str) -> None:
    keras.config.set_dtype_policy(_ours(precision))
    private.set_session_value(_HAS_SET, True)


@contextmanager
def chosen(precision: str) -> Iterator[None]:
    before, had_set = keras.config.dtype_policy(), private.session_value(_HAS_SET)
    if not users_choice():
        choose(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
        private.set_session_value(_HAS_SET, had_set)
