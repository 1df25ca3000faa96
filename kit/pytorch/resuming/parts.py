"""The models, optimizers and other objects of a run: those that were named, and those only prepared."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kit.checkpoints import files
from kit.checkpoints.driver import Driver
from kit.checkpoints.identity import Describer, Difference, Tree
from kit.checkpoints.store import diverged
from kit.display.frontend import print_line
from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.moving import follow_model, parameters_of
from kit.pytorch.resuming import loading, structure
from kit.pytorch.resuming.describing import chosen_seed
from kit.pytorch.resuming.loading import is_optimizer, is_scheduler
from kit.pytorch.resuming.plain import read_plain, to_plain, without_functions
from kit.pytorch.strategy import Strategy


def _state_of(part: Any) -> Any:
    return without_functions(part.state_dict()) if is_scheduler(part) else part.state_dict()


def _load(part: Any, state: Any) -> None:
    if is_optimizer(part):
        loading.load_optimizer(part, state)
    else:
        part.load_state_dict(state)


def _fingerprint(state: Any) -> Tree:
    return Describer().describe(to_plain(state))


class Parts:
    """An Accelerator outlives its runs, so a prepared object belongs to a run only once that changes it."""

    def __init__(self, strategy: Strategy, named: Mapping[str, Any]) -> None:
        self._strategy = strategy
        # Remove the `torch.compile` wrapper, so that the checkpoint loads with or without compiling.
        self.named = {name: private.uncompiled(part) for name, part in named.items()}
        self.types = {name: type(part).__name__ for name, part in self.named.items()}
        self.prepared: dict[str, Any] = {}
        self.untouched: dict[str, Tree] = {}  # The first state of each prepared object that still has it.
        for part in self.named.values():
            if isinstance(part, torch.optim.Optimizer):
                follow_model(part, strategy.device, strategy.models)

    def find_prepared(self) -> None:
        """Look for prepared objects that were not named. The newest of each class gets the plain name."""
        if self._strategy.group.size > 1:
            gc.collect()  # Otherwise a discarded model could still be found in only some processes.
        self.prepared, owned = {}, self.known()
        counts: Counter[str] = Counter()
        for part in map(private.uncompiled, reversed(list(self._strategy.prepared.values()))):
            if id(part) not in owned:
                counts[name := f"the prepared {type(part).__name__.removeprefix('FSDP')}"] += 1
                self.prepared[name if counts[name] == 1 else f"{name} {counts[name]}"] = part
        self.untouched = {name: _fingerprint(_state_of(part)) for name, part in self.prepared.items()}

    def known(self) -> dict[int, str]:
        return {id(each): name for name, each in structure.names_of(self.named).items()}

    def describe(self) -> dict[str, Any]:
        asked = {
            "the seed": chosen_seed(torch.initial_seed()),
            "the precision": self._strategy.asked["precision"],
        }
        return {**self.named, "the list of parts": ", ".join(sorted(self.named)), **asked}

    def compiled_steps(self) -> dict[str, Any]:
        """Return the functions that were passed to `acc.compile` and that use one of the parts."""
        known, steps = self.known(), {}
        for name, function in list(self._strategy.compiled.items()):
            describer = Describer(known)
            describer.describe(function)
            if not describer.reached.isdisjoint(known.values()):
                steps[f"the step {name}"] = function
        return steps

    def schedules(self) -> list[str]:
        return [name for name, part in (self.named | self.prepared).items() if is_scheduler(part)]

    def require_saved(self, optimizer: Any) -> None:
        """Raise if the optimizer that has just stepped, or its scheduler, would not be saved."""
        parts = [*self.named.values(), *self.prepared.values()]
        if not any(part is optimizer for part in parts):
            forgotten = "The optimizer"
        elif "initial_lr" in optimizer.param_groups[0] and not any(map(is_scheduler, parts)):
            forgotten = "The optimizer's scheduler"
        else:
            return
        raise KitError(
            f"{forgotten} was not given to `acc.resume`, so its state would be lost when the run resumes. "
            "Create it before the loop, and pass it to `acc.resume` as a keyword argument."
        )

    def state(self) -> dict[str, Any]:
        return {name: _state_of(part) for name, part in self.named.items()}

    def details(self) -> dict[str, Any]:
        """Return the state that `state` lacks."""
        states = {name: _state_of(part) for name, part in self.prepared.items()}
        self.untouched = {
            name: was for name, was in self.untouched.items() if _fingerprint(states[name]) == was
        }
        changed = {name: state for name, state in states.items() if name not in self.untouched}
        return {**structure.capture(self._members(changed)), "prepared": changed}

    def _members(self, prepared: Collection[str]) -> dict[str, Any]:
        others = {name: part for name, part in self.prepared.items() if name in prepared}
        return structure.names_of(others | self.named)

    def regroup(self, details: Mapping[str, Any], may_shrink: Collection[str] = ()) -> None:
        """Give the optimizers the groups that they had. Call this before their state is loaded."""
        members = self._members(details["prepared"])
        for name in details["groups"].keys() & members.keys():
            structure.regroup(members[name], details["groups"][name], members, name in may_shrink)

    def load_details(self, details: Mapping[str, Any], changes: Collection[Difference] = ()) -> None:
        for name in details["prepared"].keys() & self.prepared.keys():
            _load(self.prepared[name], details["prepared"][name])
            self.untouched.pop(name, None)
        edited = {change.root + change.place for change in changes}
        structure.restore(details, self._members(details["prepared"]), edited)

    def require_prepared(self, details: Mapping[str, Any]) -> None:
        if lacking := details["prepared"].keys() - self.prepared.keys():
            raise KitError(
                f"The checkpoint holds {min(lacking)}, which this program lacks. Create and prepare it "
                "before training begins, or use another folder to start a new run."
            )

    @staticmethod
    def frozen(part: Any, state: Mapping[str, Any]) -> Iterator[str]:
        """Yield the keys of the frozen weights in a part's state."""
        if isinstance(part, nn.Module):
            weights = part.named_parameters(remove_duplicate=False)
            yield from (
                key for key, each in weights if not each.requires_grad and torch.is_tensor(state.get(key))
            )

    def _trained(self) -> list[torch.Tensor]:
        return [p for part in self.named.values() if is_optimizer(part) for p in parameters_of(part)]

    def gradients(self) -> list[torch.Tensor | None]:
        return [self._strategy.whole(parameter.grad) for parameter in self._trained()]

    def load_gradients(self, gradients: list[torch.Tensor | None] | None) -> None:
        """Restore accumulated gradients. None clears the gradients, which belong to a discarded step."""
        trained = self._trained()
        for parameter, gradient in zip(trained, gradients or [None] * len(trained), strict=True):
            parameter.grad = None if gradient is None else self._strategy.placed_like(parameter, gradient)

    def require_finite(self, state: Mapping[str, Any], iteration: int) -> None:
        for name, part in self.named.items():
            if isinstance(part, nn.Module) and (found := loading.non_finite(state[name], part)):
                raise diverged(f"{name}.{found}", iteration)

    def require_same(self, state: Mapping[str, Any], types: Mapping[str, str]) -> None:
        loading.require_same_names("set of parts", state, self.named)
        for name, part in self.named.items():
            if isinstance(part, nn.Module):
                loading.require_same_model(state[name], part)
            elif is_optimizer(part):
                loading.require_same_optimizer(state[name], types[name], part)
            elif types[name] != self.types[name]:
                raise loading.mismatch(
                    name, f"its type is {types[name]}, but the program now uses {self.types[name]}"
                )

    def load(self, state: Mapping[str, Any], changed: Collection[str] = ()) -> None:
        with loading.keeping_new(self.named, changed):
            for name, part in self.named.items():
                _load(part, state[name])


class TorchDriver(Driver):
    """What the checkpoints of the plain loop and of the Trainer have in common."""

    ending = ".pt"
    parts: Parts

    def say(self, text: str) -> None:
        print_line(text)

    def known(self) -> dict[int, str]:
        return self.parts.known()

    def schedules(self) -> list[str]:
        return self.parts.schedules()

    def omitted(self) -> list[str]:
        return list(self.parts.untouched)

    def read_file(self, path: Path) -> Any:
        return read_plain(path)

    def write_file(self, content: Any, path: Path) -> None:
        with files.writing(path) as partial, partial.open("wb") as file:
            torch.save(content, file)
