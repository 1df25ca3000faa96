"""Record one traced step as a compiled program, and map its inputs and outputs to the user's tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from kit._signals import HeldSignals
from kit.pytorch.nested import map_leaves, map_tensors, tensors_in, to_cpu
from kit.pytorch.xla.optimizers import Scalars
from kit.pytorch.xla.packing import Pack, is_small
from kit.pytorch.xla.programs import Programs
from kit.pytorch.xla.replay.effects import Ran
from kit.pytorch.xla.replay.guards import Guards
from kit.pytorch.xla.replay.snapshot import CONSTANT

_GRADIENT = operator.attrgetter("grad")
LEAST_BYTES_DONATED = 1 << 27


class Unrecordable(Exception):
    """The step cannot be replayed, for the reason in the message. A sync still completes the traced step."""


def _require_replayable(returned: Any) -> None:
    if isinstance(returned, torch.Tensor):
        if returned.device.type != "xla":
            raise Unrecordable("it returns a tensor that is not on the device")
    elif not isinstance(returned, CONSTANT):
        raise Unrecordable(
            f"it returns a {type(returned).__name__}; return only tensors and plain values, or containers "
            "of them"
        )


class Recording:
    """One trace of a step. Create it before the trace, while the device is idle, and call `finish` after.

    A "slot" is a tensor that the program may read or write: an argument of the step, a tensor that the step
    can reach, or the gradient of such a tensor.
    """

    def __init__(self, programs: Programs, guards: Guards, arguments: list[torch.Tensor]) -> None:
        self._programs, self.guards = programs, guards
        self._trained = [tensor for tensor in guards.tensors if tensor.requires_grad and tensor.is_leaf]
        self.calls: list[Any] = []  # Has None for each `acc.backward`, and the optimizer for each `acc.step`.
        # How many replays may follow before the step is traced again to check this recording.
        self.interval = self.replays_left = 0
        self.ran: Ran = {}
        self._numbers: list[Scalars] = []
        self._uploaded: list[torch.Tensor] = []
        self._before = self._slots(arguments)
        self._had_gradients = [gradient is not None for gradient in map(_GRADIENT, self._trained)]
        self._handles = programs.handles(self._before)
        self._held = programs.hold(self._before)
        self._first_id, self._seed = programs.next_tensor_id(), programs.seed()

    def _slots(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        gradients = [gradient for gradient in map(_GRADIENT, self._trained) if gradient is not None]
        return [*arguments, *self.guards.tensors, *gradients]

    def add_numbers(self, numbers: Scalars, uploaded: torch.Tensor) -> None:
        self._numbers.append(numbers)
        self._uploaded.append(uploaded)

    def finish(self, result: Any, may_pack: bool) -> Any:
        """Compile the traced graph, run it, and return the step's result."""
        programs, before, end = self._programs, self._before, self._programs.seed()
        fixed = len(before) - sum(self._had_gradients)
        old_gradients = {
            id(each): handle for each, handle in zip(before[fixed:], self._handles[fixed:], strict=True)
        }
        self._changed = [
            at for at, now in enumerate(programs.handles(before[:fixed])) if now != self._handles[at]
        ]
        gradients = list(map(_GRADIENT, self._trained))
        self._cleared = [
            owner
            for owner, now, had in zip(self._trained, gradients, self._had_gradients, strict=True)
            if had and now is None
        ]
        present = [
            (owner, now) for owner, now in zip(self._trained, gradients, strict=True) if now is not None
        ]
        handles = programs.handles([now for _, now in present])
        renewed = [
            pair
            for pair, handle in zip(present, handles, strict=True)
            if old_gradients.get(id(pair[1]), 0) != handle
        ]
        # After an optimizer step, the gradients are usually cleared unread, so they are returned as one
        # array.
        has_stepped = may_pack and bool(self.calls) and self.calls[-1] is not None
        is_new = {
            id(owner)
            for owner, now in renewed
            if has_stepped and id(now) not in old_gradients and is_small(owner) and is_small(now)
        }
        small = [(owner, now) for owner, now in renewed if id(owner) in is_new]
        renewed = [(owner, now) for owner, now in renewed if id(owner) not in is_new]
        self._given_gradients, self._given_views = (
            [owner for owner, _ in renewed],
            [owner for owner, _ in small],
        )
        self._pack = Pack([torch.zeros(now.shape, dtype=now.dtype) for _, now in small]) if small else None
        flat = [torch.cat([now.flatten() for _, now in small])] if small else []
        map_leaves(_require_replayable, result)
        returned = list(tensors_in(result))
        outputs = [*(before[at] for at in self._changed), *flat, *(now for _, now in renewed), *returned]
        if not outputs:
            raise Unrecordable("it neither changes nor returns a tensor")
        self._result = map_tensors(lambda _: torch.empty(0), result)
        outputs = programs.outputs(outputs)
        ids, inputs = programs.inputs(outputs)
        self._match(ids, inputs)
        seeds = [tensor for source, tensor in zip(self._sources, inputs, strict=True) if source is None]
        # Gradient checkpointing and `fork_rng` restore an earlier seed, which becomes another input.
        starts = [int(seed) for seed in to_cpu(seeds)] if len(seeds) > 1 else [self._seed] * len(seeds)
        self._seed_paths = list(map(self._seed_path, starts))
        self._seed_after = self._seed_path(end)
        self.program = programs.compile(outputs, self._donated(inputs))
        programs.set_seed(end)
        self._return_ownership(inputs)
        del self._before, self._uploaded, self._held
        return self._run(before, inputs)

    def _seed_path(self, end: int) -> Callable[[int], int]:
        if path := self._programs.seed_path(self._seed, end):
            return path
        raise Unrecordable("it sets the random seed")

    def _return_ownership(self, inputs: Sequence[torch.Tensor]) -> None:
        """Make the parameters that the step did not change the owners of their device memory again.

        With several cores, `programs.inputs` creates new tensors that take over that ownership. A later
        traced step could then not reuse the memory, and would compile again.
        """
        unchanged = set(self._used) - set(self._changed)
        for source, tensor in zip(self._sources, inputs, strict=True):
            if (
                type(source) is int
                and source in unchanged
                and type(self._before[source]) is torch.nn.Parameter
            ):
                self._programs.assign([self._before[source]], [tensor])

    def _donated(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the inputs whose memory the outputs may reuse.

        Donating memory costs a sync at each replay, so it is done only if it saves a lot of memory.
        """
        replaced = set(self._changed) - {at for aliased in self._aliased for at in aliased}
        pairs = zip(self._sources, inputs, strict=True)
        donated = [tensor for source, tensor in pairs if type(source) is int and source in replaced]
        self._donates = sum(tensor.nbytes for tensor in donated) >= LEAST_BYTES_DONATED
        return donated if self._donates else []

    def _match(self, ids: Sequence[int], inputs: Sequence[torch.Tensor]) -> None:
        """Find the source of each program input: a slot's index, a constant tensor, or None for the seed."""
        programs = self._programs
        slots: dict[int | None, list[int]] = {}
        for at, handle in enumerate([*self._handles, *programs.handles(self._uploaded)]):
            slots.setdefault(handle, []).append(at)
        self._sources: list[int | torch.Tensor | None] = []
        self._aliased: list[list[int]] = []
        for tensor_id, tensor, handle in zip(ids, inputs, programs.handles(inputs), strict=True):
            if tensor_id == programs.seed_id:
                self._sources.append(None)
            elif handle in slots:
                self._sources.append(slots[handle][0])
                if len(slots[handle]) > 1:
                    self._aliased.append(slots[handle])
            elif 0 < tensor_id < self._first_id and tensor.ndim:
                raise Unrecordable(
                    f"it uses a tensor of shape {tuple(tensor.shape)} that the kit cannot find; pass that "
                    "tensor as an argument"
                )
            else:
                self._sources.append(tensor)
        used = [
            (source, tensor)
            for source, tensor in zip(self._sources, inputs, strict=True)
            if isinstance(source, int) and source < len(self._before)
        ]
        self._used = [source for source, _ in used]
        self._shardings = programs.shardings([tensor for _, tensor in used])

    def _constants(self) -> list[torch.Tensor]:
        return [source for source in self._sources if isinstance(source, torch.Tensor)]

    def equals(self, other: Recording) -> bool:
        """Return whether replaying this recording would have had the same effect as tracing `other`."""
        mine, theirs = ([None if torch.is_tensor(s) else s for s in each._sources] for each in (self, other))
        if (self.program, mine, self._changed, self._aliased) != (
            other.program,
            theirs,
            other._changed,
            other._aliased,
        ):
            return False
        pairs = zip(self._constants(), other._constants(), strict=True)
        unlike = [pair for pair in pairs if len(set(self._programs.handles(pair))) > 1]
        same_constants = all(torch.equal(*pair) for pair in to_cpu(unlike))
        return same_constants and repr(self._result) == repr(other._result)

    def has_lent_gradients(self) -> bool:
        """Return whether the program has kept one of the packed gradients, which a replay would overwrite."""
        return self._pack is not None and self._pack.is_referred_to()

    def slots_if_fit(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        programs = self._programs
        if [gradient is not None for gradient in map(_GRADIENT, self._trained)] != self._had_gradients:
            return None
        if not all(numbers.still_hold() for numbers in self._numbers):
            return None
        slots = self._slots(arguments)
        used = [slots[at] for at in self._used]
        # If the program donates the weights' memory, any pending copy of the weights must be computed first.
        programs.settle(None if self._donates else used)
        if programs.shardings(used) != self._shardings:
            return None
        # Tensors that shared their memory became one input of the program, so they must still share it.
        if any(len(set(programs.handles([slots[at] for at in aliased]))) > 1 for aliased in self._aliased):
            return None
        return slots

    def replay(self, slots: list[torch.Tensor]) -> Any:
        programs = self._programs
        slots = [*slots, *(programs.upload(numbers.advance(is_replay=True)) for numbers in self._numbers)]
        seed = programs.seed()
        seeds = (programs.seed_tensor(path(seed)) for path in self._seed_paths)
        inputs = [
            slots[source] if type(source) is int else next(seeds) if source is None else source
            for source in self._sources
        ]
        programs.set_seed(self._seed_after(seed))
        return self._run(slots, inputs)

    def _run(self, slots: list[torch.Tensor], inputs: list[Any]) -> Any:
        # Delay interrupts, because the weights refer to donated memory until the outputs are assigned.
        with HeldSignals() if self._donates else nullcontext():
            return self._apply(slots, self._programs.run(self.program, inputs))

    def _apply(self, slots: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        changed = [slots[at] for at in self._changed]
        if self._pack:
            changed.append(self._pack.flat)
            for owner, view in zip(self._given_views, self._pack.views, strict=True):
                owner.grad = view
        self._programs.assign(changed, outputs[: len(changed)])
        rest = iter(outputs[len(changed) :])
        for owner in self._cleared:
            owner.grad = None
        for owner in self._given_gradients:
            owner.grad = next(rest)
        return map_tensors(lambda _: next(rest), self._result)
