"""Capture and restore the state of a plain loop."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from kit.checkpoints.frozen import Place
from kit.checkpoints.identity import Difference
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress, Record
from kit.errors import KitError
from kit.pytorch.batching.batches import Batches
from kit.pytorch.batching.streams import StreamSource
from kit.pytorch.nested import map_tensors, tensors_in
from kit.pytorch.resuming.describing import LOOP, VARIABLE
from kit.pytorch.resuming.parts import Parts, TorchDriver
from kit.pytorch.resuming.plain import from_plain, restore, state_of, to_plain
from kit.pytorch.strategy import Strategy

FORMAT, FORMAT_VERSION = "kit.run", 2


class Values(dict[str, Any]):
    """`run.values`. It can take back what it has loaded, unless the program may have copied some of it.

    A named run learns its data only at `run.epochs`, and may then have to move to another experiment.
    """

    def __init__(self) -> None:
        self._defaults: dict[str, Any] = {}
        self.was_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key not in self._defaults
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read = True
        return super().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if isinstance(default, list | dict):
            self._defaults.setdefault(key, copy.deepcopy(default))
        else:
            self.was_read = True
        return super().setdefault(key, default)

    def keys_on_device(self) -> list[str]:
        return [key for key, value in self.items() if not all(t.is_cpu for t in tensors_in(value))]

    def refill(self, saved: Mapping[str, Any], on_device: list[str], device: torch.device) -> None:
        """Load the saved values in place, because the loop may hold a reference to a list or a tensor."""
        for key, value in saved.items():
            value = map_tensors(lambda t: t.to(device), value) if key in on_device else value
            held = super().get(key)
            if isinstance(held, list) and isinstance(value, list):
                held[:] = value
            elif isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            elif torch.is_tensor(held) and torch.is_tensor(value) and held.shape == value.shape:
                held.detach().copy_(value)
            else:
                self[key] = value

    def unload(self, saved: Mapping[str, Any]) -> None:
        for key in saved.keys() - self._defaults.keys():
            self.pop(key, None)
        self.refill(copy.deepcopy(self._defaults), [], torch.device("cpu"))


def loop_suffix(number: int) -> str:
    return f" of loop {number + 1}" if number else ""


class LoopState(TorchDriver):
    pattern = NamePattern("checkpoint-{.iteration}.pt", SimpleNamespace(iteration=0))

    def __init__(self, strategy: Strategy, named: Mapping[str, Any], may_move: bool) -> None:
        self._strategy, self.group, self.parts = strategy, strategy.group, Parts(strategy, named)
        self.values, self.epoch, self.iteration, self.count = Values(), 0, 0, 0
        self.is_stopped, self.may_move = False, may_move
        self.loops = 0  # The number of loops over `run.batches` that this epoch has begun.
        self.batches: Batches | None = None  # The loop that is running.
        # The checkpoint is kept until the run reaches it: the start of the loop, or the middle of an epoch.
        self.loaded: dict[str, Any] | None = None
        self._changes: list[Difference] = []
        self._pristine: dict[str, Any] | None = None
        streams = (part for part in named.values() if isinstance(part, IterableDataset))
        self._unread = {id(stream): copy.deepcopy(state_of(stream)) for stream in streams}

    def describe(self) -> dict[str, Any]:
        return self.parts.describe() | self.parts.compiled_steps()

    def known(self) -> dict[int, str]:
        return super().known() | {id(self.values): "run.values"}

    def allows(self, change: Difference, saved: Record) -> bool:
        if change.root == LOOP or (change.root.startswith(VARIABLE) and not self.may_move):
            is_stopped = saved.finished and saved.epoch < (saved.length or 0)
            return not (is_stopped or saved.epoch >= self.count) or change.is_rounding
        return super().allows(change, saved)

    def capture(self) -> dict[str, Any]:
        strategy, batches = self._strategy, self.batches
        strategy.backend.sync()
        state = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "epoch": self.epoch,
            "iteration": self.iteration,
            "stopped": self.is_stopped and batches is None,
            "position": None if batches is None else {"pass": self.loops, "batches": batches.state_dict()},
            "types": self.parts.types,
            "values": self.group.gather_objects(to_plain(self.values)),
            "values_on_device": self.values.keys_on_device(),
            "accelerator": strategy.state_dict(),
            # An epoch may end in the middle of gradient accumulation.
            "gradients": self.parts.gradients() if strategy.is_accumulating else None,
            "parts": self.parts.state(),
            "details": self.parts.details(),
        }
        # Every process takes part in gathering sharded weights, but only the main one needs a copy.
        if self.group.rank == 0:
            state = to_plain(state)
            self.parts.require_finite(state["parts"], self.iteration)
        return state

    def frozen(self, state: Mapping[str, Any]) -> Iterable[Place]:
        named = self.parts.named.items()
        return [
            ("parts", name, key) for name, part in named for key in Parts.frozen(part, state["parts"][name])
        ]

    def verify(self, state: Any) -> None:
        if not isinstance(state, dict) or state.get("format") != FORMAT or state.get("version") not in (1, 2):
            raise KitError(
                f"The file is not an `acc.resume` checkpoint of format version {FORMAT_VERSION} or earlier. "
                "If a newer version of the kit wrote it, update the kit. Otherwise choose another folder."
            )

    def progress(self, state: Mapping[str, Any]) -> Progress:
        return Progress(state["iteration"], state["epoch"] + (0.5 if state["position"] else 0))

    def old_settings(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        loops = dict(state["data"])
        if position := state["position"]:
            loops[position["pass"] - 1] = position["data"]
        data = {
            name + loop_suffix(at): was for at, each in loops.items() for name, was in (each or {}).items()
        }
        return {**state["settings"], **data}

    def restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        if self.may_move and self._pristine is None:
            self._pristine = to_plain(self.capture())
        self._changes, changed = changes, {change.root for change in changes}
        self.epoch, self.iteration, self.is_stopped = state["epoch"], state["iteration"], state["stopped"]
        self.loops = 0
        self._apply(state, changed)
        self.loaded = {**state, "parts": to_plain(self.parts.state())} if changed else state

    def _apply(self, state: Mapping[str, Any], changed: set[str]) -> None:
        if details := from_plain(state.get("details")):
            self.parts.regroup(details, may_shrink=details["groups"].keys() - changed)
        self.parts.require_same(state["parts"], state["types"])
        self.parts.load(from_plain(state["parts"]), changed)
        if details:
            self.parts.load_details(details, self._changes)
        self.parts.load_gradients(state["gradients"])
        values = state["values"][self.group.rank if len(state["values"]) == self.group.size else 0]
        self.values.refill(from_plain(values), state["values_on_device"], self._strategy.device)
        self._strategy.load_state_dict(state["accelerator"])

    def unload(self) -> None:
        """Undo `restore`, because the checkpoint has turned out to be of another experiment."""
        if self._pristine and self.loaded:
            self.values.unload(self.loaded["values"][0])
            self.restore(self._pristine, [])
        self.loaded = None

    def begin(self) -> None:
        """Restore the prepared objects, which are known only now that the loop begins."""
        self.may_move, self._pristine = False, None
        if self.loaded and (details := self.loaded.get("details")) and details["prepared"]:
            self.parts.require_prepared(details)
            self.parts.regroup(details)
            self.parts.load_details(from_plain(details), self._changes)
        if self.loaded and not self.loaded["position"]:
            self.loaded = None

    def reach_position(self, batches: Batches, is_other_data: bool) -> None:
        """Continue a loop over batches from the checkpoint, or from its start if the data has changed."""
        state, self.loaded = self.loaded, None
        assert state
        # Restore the state a second time. The code between `run.epochs` and this loop has just run again, but
        # the checkpoint already includes its effects.
        self._apply(state, set())
        if not is_other_data:
            batches.load_state_dict(from_plain(state["position"]["batches"]))
            # A stream that is also a part has just jumped to its place, and must not be skipped again.
            source = batches._source
            if isinstance(source, StreamSource) and source.starts_over(batches._position.served):
                restore(source.dataset, self._unread.get(id(source.dataset)))
