"""Look at everything that a Dataset holds, to learn whether it changes and which generators it owns."""

from __future__ import annotations

import dis
import functools
import math
import pickle
import random
import time
import zlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from kit.checkpoints.identity import objects
from kit.checkpoints.identity.source import nested_code
from kit.pytorch import private
from kit.pytorch.launching.group import Group
from kit.pytorch.randomness import GENERATORS, mixed_seed

# A larger array is known by its address, because it would take too long to read at every step.
_MOST_BYTES_READ = 4 << 20
_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> list[str]:
    """Unlike `source.global_names`, this keeps the order, and includes names that are only written."""
    steps = (step for each in nested_code(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname.endswith("_GLOBAL")]


class _Checksum:
    def __init__(self, seconds: float) -> None:
        self.value, self._deadline = 0, time.perf_counter() + seconds

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)
        if time.perf_counter() > self._deadline:
            raise TimeoutError


class Contents(pickle.Pickler):
    """All that can be reached from a value, including the variables that the user's functions refer to.

    Pickling does the walk, because it knows the state of objects that are not written in Python, and refuses
    those whose state is outside the process's memory, such as open files.

    Attributes:
        checksum: A number that changes if the value does. It is None if that is not certain, if the value
            holds anything that a forked process cannot use, or if the walk took more than `seconds`.
        large_arrays: The NumPy arrays whose values are no part of the checksum.
        generators: The random generators other than the global ones.
    """

    def __init__(self, value: Any, seconds: float = math.inf) -> None:
        checksum, self._is_complete = _Checksum(seconds), True
        self.large_arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        super().__init__(checksum, 5, buffer_callback=lambda data: data.raw().nbytes <= _MOST_BYTES_READ)
        try:
            self.dump(value)
        except Exception:
            self._is_complete = False
        self.clear_memo()
        self.checksum = checksum.value if self._is_complete else None

    def reducer_override(self, value: Any) -> Any:
        try:
            # Pickle remembers an object before it walks its state, so this form ends on circular references.
            return NotImplemented if value is object else (object, (), [self._state_of(value)])
        except Exception:
            self._is_complete = False
            return object, ()

    def _state_of(self, value: Any) -> Any:
        if isinstance(value, GENERATORS):
            if any(value is each for each in _GLOBAL):
                return None
            state = _generator_state(value)
            self.generators.append(value)
            return state.numpy() if isinstance(state, torch.Tensor) else state
        if isinstance(value, torch.Tensor):
            self._is_complete &= value.is_cpu and not value.requires_grad
            values = value.numpy() if self._is_complete and value.dtype is not torch.bfloat16 else None
            return private.view_of(value), value._version, values
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return value.tolist()
            if value.nbytes <= _MOST_BYTES_READ:
                return value.shape, value.dtype.str, value.tobytes()
            self.large_arrays.append(value)
            return value.shape, value.strides, value.ctypes.data
        if isinstance(value, FunctionType):
            names = _global_names(value.__code__) if objects.is_users_function(value) else ()
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            used = [value.__globals__.get(name) for name in names]
            return id(value.__code__), value.__defaults__, value.__kwdefaults__, vars(value), cells, used
        if isinstance(value, type):
            return id(value), objects.is_users_class(value) and objects.members(value)
        if isinstance(value, ModuleType):
            variables = vars(value).items() if objects.is_users_module(value) else ()
            return id(value), {name: each for name, each in variables if not name.startswith("__")}
        kind = type(value)
        if hasattr(kind, "cache_info"):
            return value.cache_info().misses, value.__wrapped__
        # A `__getstate__` may leave out an open file, which a forked process would inherit all the same.
        return value.__reduce_ex__(5), objects.is_users_class(kind) and objects.own_attributes(value)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


class OwnGenerators:
    """The generators that a Dataset keeps for itself, as albumentations does. A worker gets copies."""

    def __init__(self, dataset: Any) -> None:
        self._generators = Contents(dataset).generators
        # Generators with the same state stay in step, because they may crop an image and its mask.
        states = [Contents(generator).checksum for generator in self._generators]
        self._numbers = list(map(states.index, states))

    def follow_main_process(self, group: Group) -> None:
        mine = [(type(generator), _generator_state(generator)) for generator in self._generators]
        for generator, (kind, state) in zip(self._generators, group.broadcast(mine), strict=False):
            if type(generator) is kind is np.random.Generator:
                generator.bit_generator.state = state
            elif type(generator) is kind:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)

    def seed(self, seed: int) -> None:
        for generator, number in zip(self._generators, self._numbers, strict=True):
            own = mixed_seed(seed, number)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own % 2**32)
