"""Prove that nothing a step depends on has changed since it was traced, or refuse to replay it.

The search starts at the step and its arguments. It follows closures, the global variables that the code
reads, attributes and items. Every value on the way must be of a kind whose whole state can be watched. Any
other value is tolerated only under an attribute that none of the code that ran mentions.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import logging
import operator
import pickle
import random
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from kit._lines import is_kit, is_library
from kit.checkpoints.identity.source import nested_code
from kit.pytorch.randomness import GENERATORS
from kit.pytorch.xla.optimizers import SENT_AT_EVERY_STEP, rule_for
from kit.pytorch.xla.packing import is_packed
from kit.pytorch.xla.replay.effects import Ran
from kit.pytorch.xla.replay.snapshot import CONSTANT, Snapshot

# Nothing that a step computes can depend on the state of these.
_INERT = (
    *(logging.Logger, type(threading.Lock()), type(threading.RLock()), CodeType, np.ufunc),
    *(torch._ops.OpOverloadPacket, torch._ops.OperatorBase),
)
# Libraries do not rebind their names for these, and watching those names would double the time of a check.
_FIXED = (ModuleType, type, BuiltinFunctionType, MethodDescriptorType, GetSetDescriptorType)
# These modules only work out the shapes of results, or number the hooks.
_BOOKKEEPING = ("torch._prims", "torch._refs", "torch._meta", "torch._decomp", "torch.utils.hooks")
_COLLECTIONS = (dict, list, tuple, set, frozenset, deque)
# Code that mentions one of these may read an attribute without naming it.
_DYNAMIC = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "asdict"}
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TENSOR_FACTS = operator.attrgetter("requires_grad", "dtype", "shape", *_TENSOR_HOOKS)
# Comparing more than this before every replay would take as long as tracing.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 50_000, 10_000, 1 << 20
_MOST_LIBRARY_ITEMS = 64
_POINTER = struct.calcsize("P")


class Unguardable(Exception):
    pass


class Reads(NamedTuple):
    """What a piece of code may read. `names` has the attributes and the strings that it mentions."""

    variables: frozenset[str]
    names: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=8192)
def _reads(code: CodeType) -> Reads:
    steps = list(dis.get_instructions(code))
    return Reads(
        frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")),
        frozenset([*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
    )


def _is_users_code(code: CodeType, variables: Mapping[str, Any]) -> bool:
    # Generated code, such as a dataclass's `__init__`, has no file of its own.
    file = variables.get("__file__") if code.co_filename == "<string>" else None
    return not is_library(file or code.co_filename)


def _is_users(value: Any) -> bool:
    """Return whether the user wrote a function, a class or a module."""
    if isinstance(value, FunctionType):
        return _is_users_code(value.__code__, value.__globals__)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return module is None or module.__name__ == "__main__" or not is_library(vars(module).get("__file__"))


def _slots(kind: type) -> list[str]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _has_hidden_state(kind: type) -> bool:
    """Return whether instances are larger than their attributes need, as those of a C extension are."""
    size = object.__basicsize__ + _POINTER * len(_slots(kind))
    size += _POINTER * sum(offset > 0 for offset in (kind.__dictoffset__, kind.__weakrefoffset__))
    return kind.__basicsize__ > size


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return pickle.dumps(generator)


class Guards(Snapshot):
    """A snapshot of everything that is reachable from `roots`, except the objects in `owned`.

    `ran` has the code that an earlier call of the step ran. Before the first call it
    is empty, and the snapshot only serves to find the tensors. `tensors` lists those on XLA. Their values may
    change between replays, but they must remain the same objects.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]], owned: Iterable[Any], ran: Ran) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._ran, self._seen = ran, {id(each): each for each in owned}
        self._users_names: set[str] = set()
        self._names: set[str] = set()
        self._reached: set[CodeType] = set()
        self._watched: set[tuple[int, str]] = set()
        # The values that the code may use are visited first, so that none is passed over as unused.
        self._used, self._unused = deque(roots), deque[tuple[str, Any]]()
        self._namespaces: list[tuple[str, Any]] = []
        self._reads_groups = False
        for code, variables in ran.items():
            self._visit_code(code, variables)
        while self._used or self._unused or self._namespaces:
            if self._used or self._unused:
                self._is_used = bool(self._used)
                self._visit(*(self._used or self._unused).popleft())
            else:  # Visit these last, when it is known which names the code uses.
                self._visit_namespace(*self._namespaces.pop())
        for code in ran.keys() - self._reached:
            if set(code.co_freevars) - {"__class__"} and _is_users_code(code, ran[code]):
                raise Unguardable(f"it calls `{code.co_qualname}`, whose variables the kit cannot find")
        self.tensors.sort(key=id)
        self.watch_fact(
            lambda: list(map(_TENSOR_FACTS, self.tensors)), "a tensor's hooks, type or requires_grad"
        )
        self.take()

    def _follow(self, name: str, value: Any, is_used: bool) -> None:
        if not isinstance(value, CONSTANT):
            (self._used if is_used else self._unused).append((name, value))

    def _refuse(self, name: str, kind: str) -> None:
        if self._is_used and self._ran:
            raise Unguardable(
                f"the kit cannot tell whether `{name[:80]}`, {kind}, has changed; pass what the step needs "
                "of it as an argument"
            )

    def _watch_named(
        self, variables: Mapping[str, Any], keys: Iterable[str], prefix: str, is_users: bool
    ) -> None:
        """Watch variables. Of a library's own, only the settings and the hooks are followed."""
        for key in sorted(keys):
            name, value = prefix + key, variables.get(key)
            if not is_users and isinstance(value, _FIXED):
                continue
            if (id(variables), key) not in self._watched:
                self._watched.add((id(variables), key))
                self.watch_entry(variables.get, key, name)
            if is_users or (isinstance(value, FunctionType) and _is_users(value)):
                self._follow(name, value, True)
            elif isinstance(value, dict | list | set) and len(value) <= _MOST_LIBRARY_ITEMS:
                if key.endswith("_hooks"):
                    self._follow("a global hook", value, True)
                else:
                    self.watch_items(value, _always(name))

    def _visit_code(self, code: CodeType, variables: dict[str, Any]) -> None:
        if is_kit(code.co_filename) or variables.get("__name__", "").startswith(_BOOKKEEPING):
            return
        reads, is_users = _reads(code), _is_users_code(code, variables)
        self._names |= reads.names
        self._reads_groups |= "param_groups" in reads.names and code.co_name != "zero_grad"
        if is_users:
            self._users_names |= reads.names
            everything = {"globals", "eval", "exec"} & reads.variables
            if everything and self._ran:
                raise Unguardable(f"it calls `{min(everything)}`, which can read any variable")
            self._watch_named(variables, reads.variables, "", True)
            for name in reads.imports:
                self._follow(name, sys.modules.get(name), True)
                self._follow(name, sys.modules.get(name.partition(".")[0]), True)
            return
        self._watch_named(
            variables, reads.variables & variables.keys(), f"{variables.get('__name__')}.", False
        )
        for module in map(variables.get, reads.variables):
            if type(module) is ModuleType:
                self._watch_named(
                    vars(module), reads.names & vars(module).keys(), f"{module.__name__}.", False
                )

    def _visit(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, (*CONSTANT, *_INERT)):
            return
        self._seen[id(value)] = value
        kind = type(value)
        if len(self._seen) > _MOST_OBJECTS:
            raise Unguardable(
                f"it refers to too many Python objects for the kit to watch, such as `{name[:60]}`"
            )
        if isinstance(value, torch.Tensor | np.ndarray):
            self._visit_array(name, value)
        elif isinstance(value, _COLLECTIONS):
            self._visit_collection(name, value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self.watch_fact(functools.partial(_generator_state, value), name)
        elif isinstance(value, ModuleType | Dataset | DataLoader) or kind.__module__.startswith("kit."):
            # These are large or have counters, so only the attributes that the code mentions are watched.
            self._namespaces.append((name, value))
        elif isinstance(value, torch.optim.Optimizer):
            self._visit_optimizer(name, value)
        elif (parts := _parts_of(value)) is not None:
            for part in parts:
                self._follow(name, part, self._is_used)
        elif _has_hidden_state(kind) or isinstance(value, random.Random):
            self._refuse(name, f"a {kind.__name__}")
        else:
            self._visit_attributes(name, value)

    def _visit_array(self, name: str, array: Any) -> None:
        if isinstance(array, torch.Tensor) and array.device.type == "xla":
            if is_packed(array):
                self._follow(name, array._base, True)
                return
            if array.grad_fn is not None and not array._is_view():
                self._refuse(name, "a tensor that was computed with gradients outside the step")
            self.tensors.append(array)
            for hooks in _TENSOR_HOOKS:
                self._follow(f"a hook of {name}", getattr(array, hooks), True)
            if type(array) is not torch.Tensor or vars(array):
                self._visit_attributes(name, array)
        elif isinstance(array, torch.Tensor) and (array.requires_grad or array.layout is not torch.strided):
            self._refuse(name, "a tensor that is not on the device")
        elif array.nbytes > _MOST_BYTES:
            self._refuse(name, "an array of over 1 MiB that is not on the device")
        elif isinstance(array, torch.Tensor):
            self.watch_fact(
                lambda: (
                    array.shape,
                    array.dtype,
                    array.flatten().contiguous().view(torch.uint8).numpy().tobytes(),
                ),
                name,
            )
        elif array.dtype.hasobject:
            self._refuse(name, "an array of objects")
        else:
            self.watch_fact(lambda: (array.shape, array.dtype, array.tobytes()), name)

    def _visit_collection(self, name: str, items: Any) -> None:
        if len(items) > _MOST_ITEMS:
            self._refuse(name, f"which has over {_MOST_ITEMS:,} items")
            return
        if isinstance(items, dict):
            prefix = f"{name}.".replace("._modules.", ".").replace("._parameters.", ".")
            self.watch_items(items, functools.partial(_key_name, prefix, items))
            for key, item in items.items():
                self._follow(f"{prefix}{key if isinstance(key, str | int) else ''}", item, self._is_used)
                self._follow(name, key, self._is_used)
        else:
            if not isinstance(items, tuple | frozenset):
                self.watch_items(items, _always(name))
            for at, item in enumerate(items):
                self._follow(f"{name}[{at}]", item, self._is_used)
        if type(items).__module__ not in ("builtins", "collections"):
            self._visit_attributes(name, items)

    def _visit_attributes(self, name: str, owner: Any) -> None:
        self._follow(type(owner).__name__, type(owner), True)
        attributes = getattr(owner, "__dict__", {})
        if hasattr(owner, "__dict__"):
            self.watch_items(attributes, functools.partial(_key_name, f"{name}.", attributes))
        slots = _slots(type(owner))
        for slot in slots:
            self.watch_entry(functools.partial(_attribute, owner), slot, f"{name}.{slot}")
        for key, value in [*attributes.items(), *((slot, _attribute(owner, slot)) for slot in slots)]:
            self._follow(f"{name}.{key}", value, self._is_used and self._may_read(key))

    def _may_read(self, attribute: str) -> bool:
        return attribute in self._names or not self._users_names.isdisjoint(_DYNAMIC)

    def _visit_function(self, function: FunctionType) -> None:
        code, is_users = function.__code__, _is_users(function)
        if is_users and self._ran and code not in self._ran:
            return
        self._reached.update(nested_code(code))
        for each in nested_code(code) if is_users and not self._ran else ():
            self._visit_code(each, function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.watch_items(cell, _always(name))
            for value in gc.get_referents(cell):
                self._follow(name, value, is_users)
        if is_users:
            for part in ("__code__", "__defaults__", "__kwdefaults__", "__dict__"):
                self.watch_entry(functools.partial(getattr, function), part, function.__name__)
                self._follow(function.__name__, getattr(function, part), True)

    def _visit_class(self, kind: type) -> None:
        # `vars` gives a new read-only view each time, so take the dict behind it.
        (members,) = gc.get_referents(vars(kind))
        if _is_users(kind):
            self.watch_items(members, functools.partial(_key_name, f"{kind.__name__}.", members))
            for key, member in members.items():
                if callable(member) or not key.startswith(("__", "_abc_")):
                    self._follow(f"{kind.__name__}.{key}", member, self._may_read(key))
        elif not kind.__module__.startswith(("builtins", "kit.", *_BOOKKEEPING)):
            self._watch_named(members, self._names & members.keys(), f"{kind.__name__}.", False)
        for base in kind.__bases__:
            self._follow(base.__name__, base, True)

    def _visit_namespace(self, name: str, owner: Any) -> None:
        self._is_used, attributes = True, getattr(owner, "__dict__", {})
        names = self._names if isinstance(owner, Dataset | DataLoader) else self._users_names
        keys = {key for key in names if not key.startswith("__")}
        is_librarys = isinstance(owner, ModuleType) and not _is_users(owner)
        if not (is_librarys or self._users_names.isdisjoint(_DYNAMIC)) and not type(
            owner
        ).__module__.startswith("kit."):
            keys = {key for key in attributes if not key.startswith("__")}
        self._watch_named(attributes, keys & attributes.keys() if is_librarys else keys, f"{name}.", True)
        if isinstance(owner, ModuleType):
            return
        self._follow(name, type(owner), True)
        members = {key: getattr(type(owner), key, None) for key in keys}
        if type(owner).__module__.startswith("kit.") and any(map(inspect.isfunction, members.values())):
            self._is_used = False
            self._visit_attributes(name, owner)  # The step calls a method, which may use any attribute.
        for key in (key for key, member in members.items() if isinstance(member, property)):
            self.watch_entry(functools.partial(_attribute, owner), key, f"{name}.{key}")
            self._follow(f"{name}.{key}", _attribute(owner, key), True)

    def _visit_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        """`acc.step` sends the step counts and the learning rates to the device, so those may change.

        That does not hold if other code reads them, as the optimizer's own `step` does.
        """
        if not all(rule_for(optimizer, group) for group in optimizer.param_groups):
            self._visit_attributes(name, optimizer)
            return
        settings = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks", "defaults")
        self._watch_named(vars(optimizer), settings, f"{name}.", True)
        for key in ("state", "param_groups", "step", "zero_grad"):
            self.watch_entry(vars(optimizer).get, key, f"{name}.{key}")
        self.watch_items(optimizer.param_groups, _always(f"{name}.param_groups"))
        self.watch_items(optimizer.state, _always(f"{name}.state"))
        sent = set() if self._reads_groups else SENT_AT_EVERY_STEP
        reads_counts = "state" in (self._names if self._reads_groups else self._users_names)
        for group in optimizer.param_groups:
            self._watch_named(group, group.keys() - sent, f"{name}'s ", True)
        for state in optimizer.state.values():
            self.watch_items(state, _always(f"{name}.state"))
            for key, value in state.items():
                if key != "step" or reads_counts:
                    self._follow(f"{name}'s {key}", value, True)


def _parts_of(value: Any) -> list[Any] | None:
    """Return what a built-in wrapper refers to, which cannot change, or None for any other value."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, BuiltinFunctionType):
        owner = value.__self__
        return [] if isinstance(owner, ModuleType) or type(owner).__name__ == "PyCapsule" else [owner]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, weakref.ref):
        return [value()]
    # This leaves the functions and attributes that are written in C, such as a function under `lru_cache`.
    is_c_function = hasattr(type(value), "__get__") and _has_hidden_state(type(value))
    return [getattr(value, "__wrapped__", None)] if is_c_function else None


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _always(name: str) -> Callable[[int], str]:
    return lambda at: name


def _key_name(prefix: str, mapping: Mapping[Any, Any], at: int) -> str:
    key = [*mapping, ""][min(at, len(mapping))]
    return f"{prefix}{key if isinstance(key, str | int) else ''}".removesuffix(".")
