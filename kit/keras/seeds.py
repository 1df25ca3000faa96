"""Seed the random generators, without overwriting a seed that the user has just set."""

from __future__ import annotations

import random
from types import SimpleNamespace
from typing import Any, Literal

import keras
import numpy as np

from kit.keras import private

_automatic = SimpleNamespace(seed=0)


class _Used(int):
    """A seed that a runtime has set or worked with. Setting it again makes Keras record a plain int."""


def apply(seed: int | Literal["auto"]) -> None:
    if seed == "auto":
        if (given := _new_seed()) is not None:
            _automatic.seed = given
        seed = _automatic.seed
    keras.utils.set_random_seed(seed)
    note_use()


def note_use() -> None:
    """Keep the current seed from counting again. Otherwise a second run of a notebook would inherit it."""
    if (seed := private.recorded_seed()) is not None:
        private.record_seed(_Used(seed))


def _new_seed() -> int | None:
    private.SEEDS.require()
    recorded = private.recorded_seed()
    if recorded is not None and not isinstance(recorded, _Used):
        return recorded
    # `clear_session` drops Keras's record. Until they are drawn from, the generators still show their seed.
    state: Any = np.random.get_state()
    seed = int(state[1][0])
    return seed if seed != recorded and random.getstate() == random.Random(seed).getstate() else None
