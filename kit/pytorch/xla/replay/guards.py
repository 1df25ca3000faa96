"""Watch every Python value that a step can reach, so that the step is traced again if one changes.

The search starts at the function's closure and the globals that it uses, and follows the attributes of
objects and the items of containers. Functions and classes from libraries are assumed to be constant, but
instances of those classes are watched.
"""

from __future__ import annotations

import functools
import gc
import io
import itertools
import logging
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from kit._lines import is_library
from kit.pytorch.xla.optimizers import rule_for

_MOST_OBJECTS, _MOST_ARRAY_BYTES = 50_000, 1 << 20
CONSTANT = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, np.generic)
_UNRELATED = (logging.Logger, io.IOBase)
# These hyperparameters are sent to the device at every step, so a change to them needs no new trace.
_UPDATE_NUMBERS = ("lr", "betas", "momentum", "dampening", "weight_decay", "eps", "alpha")
_HOOKS = tuple(
    name for name in vars(nn.modules.module) if name.startswith("_global_") and name.endswith("_hooks")
)
_MISSING = object()


class Unguardable(Exception):
    pass


@functools.cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)
    )
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _cell(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return [_MISSING]


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and isinstance(now, CONSTANT) and before == now)


class Guards:
    """A snapshot of everything that is reachable from `roots`, except the objects in `owned`.

    `tensors` lists the XLA tensors that were found. Their values may change between replays, but they must
    remain the same objects.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]], owned: Iterable[Any] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self._reads: list[Callable[[], Iterable[Any]]] = []
        # The fast check gets the items of all these containers with one call of `gc.get_referents`.
        self._containers: list[Any] = []
        self._other_reads: list[Callable[[], Iterable[Any]]] = []
        self._labels: list[Callable[[int], str]] = []
        self._seen = {id(each): each for each in owned}
        self._names: set[str] = set()
        self._optimizers: list[tuple[str, Any]] = []
        # For these objects, only the attributes that the step's code mentions are watched.
        self._modules: list[tuple[str, Any]] = []
        self._queue = deque(
            [*roots, *(("a global hook", getattr(nn.modules.module, name)) for name in _HOOKS)]
        )
        while self._queue or self._optimizers or self._modules:
            if self._queue:
                self._visit(*self._queue.popleft())
            elif self._modules:  # Visit these last, when it is known which names the code uses.
                self._visit_named(*self._modules.pop())
            else:
                self._visit_optimizer(*self._optimizers.pop())
        self._watch(
            lambda: map(operator.attrgetter("requires_grad"), self.tensors),
            lambda at: "a tensor's requires_grad",
        )
        self._before = [list(read()) for read in self._reads]
        self._identities = self._read_quickly()

    def _read_quickly(self) -> list[Any]:
        values = gc.get_referents(*self._containers)
        for read in self._other_reads:
            values += read()
        return values

    def changed(self) -> str | None:
        """Return the name of a value that has changed since the snapshot, or None."""
        now = self._read_quickly()
        if len(now) == len(self._identities) and all(map(operator.is_, now, self._identities)):
            return None
        if len(now) == len(self._identities) and all(map(_is_same, now, self._identities)):
            return None
        for read, label, before in zip(self._reads, self._labels, self._before, strict=True):
            for at, pair in enumerate(itertools.zip_longest(before, read(), fillvalue=_MISSING)):
                if not _is_same(*pair):
                    return label(at)
        self._identities = now
        return None

    def _watch(
        self, read: Callable[[], Iterable[Any]], label: Callable[[int], str], container: Any = None
    ) -> None:
        self._reads.append(read)
        self._labels.append(label)
        if container is None:
            self._other_reads.append(read)
        else:
            self._containers.append(container)

    def _watch_keys(self, mapping: Any, keys: list[Any], prefix: str, follow: bool = True) -> None:
        self._watch(lambda: map(mapping.get, keys), lambda at: f"{prefix}{keys[at]}")
        self._queue.extend((f"{prefix}{key}", mapping.get(key)) for key in keys if follow)

    def _watch_dict(self, mapping: dict[Any, Any], prefix: str) -> None:
        self._watch(mapping.values, lambda at: f"{prefix}{[*mapping, ''][min(at, len(mapping))]}", mapping)
        self._queue.extend((f"{prefix}{key}", value) for key, value in mapping.items())

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, CONSTANT) or id(value) in self._seen or isinstance(value, _UNRELATED):
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_OBJECTS:
            raise Unguardable(
                f"it refers to too many Python objects for the kit to watch, such as `{name[:60]}`"
            )
        if isinstance(value, torch.Tensor):
            if value.device.type == "xla":
                self.tensors.append(value)
            else:
                self._watch(lambda: [value._version], lambda at: name)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_ARRAY_BYTES:
                self._watch(lambda: [value.tobytes()], lambda at: name)
        elif isinstance(value, dict):
            self._watch_dict(value, f"{name}.".replace("._modules.", ".").replace("._parameters.", "."))
        elif isinstance(value, list | tuple | set | frozenset | deque):
            if not isinstance(value, tuple | frozenset):
                self._watch(value.__iter__, lambda at: name, value)
            self._queue.extend(
                (f"{name}[{at}]", item) for at, item in enumerate(value) if not isinstance(item, CONSTANT)
            )
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._queue += [(name, value.__func__), (name.rpartition(".")[0] or "self", value.__self__)]
        elif isinstance(value, functools.partial):
            self._queue += [(name, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, staticmethod | classmethod | property):
            self._queue.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, ModuleType):
            if value.__name__ == "__main__" or not is_library(getattr(value, "__file__", None)):
                self._modules.append((name, value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif (
            type(value).__module__.startswith("kit.") or isinstance(value, Dataset | DataLoader)
        ) and hasattr(value, "__dict__"):
            # Do not watch every attribute, because a run's counters change at each step and datasets are
            # large.
            self._modules.append((name, value))
        elif isinstance(value, torch.optim.Optimizer):
            self._optimizers.append((name, value))
        else:
            self._visit_instance(name, value)

    def _visit_named(self, name: str, owner: Any) -> None:
        members = {key: getattr(type(owner), key, None) for key in self._names if not key.startswith("__")}
        if any(isinstance(member, FunctionType) for member in members.values()):
            self._visit_instance(name, owner)  # The step calls a method, which may use any attribute.
        else:
            self._watch_keys(vars(owner), [key for key in self._names if key in vars(owner)], f"{name}.")
        if computed := [key for key, member in members.items() if isinstance(member, property)]:
            self._watch(
                lambda: [getattr(owner, key, None) for key in computed], lambda at: f"{name}.{computed[at]}"
            )
            self._queue += [(f"{name}.{key}", getattr(owner, key, None)) for key in computed]

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(functools.partial(_cell, cell), functools.partial(lambda name, at: name, name), cell)
            self._queue.append((name, _cell(cell)[0]))
        if not is_library(code.co_filename):
            self._names.update(names := _names_in(code))
            self._watch_keys(
                function.__globals__, [name for name in names if name in function.__globals__], ""
            )
            self._queue += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]
            self._watch_dict(vars(function), f"{function.__name__}.")

    def _visit_class(self, kind: type) -> None:
        module = sys.modules.get(kind.__module__)
        if (
            kind.__module__ == "__main__"
            or module is None
            or not is_library(getattr(module, "__file__", None))
        ):
            keys = [key for key in vars(kind) if not key.startswith("__") or key == "__call__"]
            self._watch_keys(vars(kind), keys, f"{kind.__name__}.")
            self._queue += [(base.__name__, base) for base in kind.__bases__]

    def _visit_instance(self, name: str, value: Any) -> None:
        self._queue.append((type(value).__name__, type(value)))
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._watch_dict(attributes, f"{name}.")
        slots = [
            slot
            for kind in type(value).__mro__
            for slot in vars(kind).get("__slots__", ())
            if slot[:2] != "__"
        ]
        if slots:
            self._watch(
                lambda: [getattr(value, slot, None) for slot in slots], lambda at: f"{name}.{slots[at]}"
            )
            self._queue += [(f"{name}.{slot}", getattr(value, slot, None)) for slot in slots]
        if isinstance(value, np.random.Generator | np.random.RandomState | torch.Generator) or hasattr(
            value, "getrandbits"
        ):
            self._watch(lambda: [_generator_state(value)], lambda at: name)

    def _visit_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        reads_numbers = self._names & {"param_groups", "get_last_lr"}
        if reads_numbers or not all(rule_for(optimizer, group) for group in optimizer.param_groups):
            self._watch_keys(vars(optimizer), ["state", "param_groups", "step"], f"{name}.")
            return
        hooks = ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
        self._watch_keys(vars(optimizer), hooks, f"{name}.")
        self._watch_keys(vars(optimizer), ["state", "param_groups", "step"], f"{name}.", follow=False)
        self._watch(optimizer.param_groups.__iter__, lambda at: f"{name}.param_groups")
        self._watch(optimizer.state.values, lambda at: f"{name}.state")
        for group in optimizer.param_groups:
            self._watch_keys(group, [key for key in group if key not in _UPDATE_NUMBERS], f"{name}'s ")
        for state in optimizer.state.values():
            self._watch(state.values, lambda at: f"{name}.state", state)
            self._queue += [(f"{name}'s {key}", each) for key, each in state.items() if key != "step"]


def _generator_state(generator: Any) -> str | bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().numpy())
    if isinstance(generator, np.random.RandomState):
        _, keys, *rest = generator.get_state(legacy=True)
        return np.asarray(keys).tobytes() + repr(rest).encode()
    return repr(
        generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.getstate()
    )
