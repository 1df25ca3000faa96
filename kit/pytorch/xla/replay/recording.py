"""Record one traced step as a compiled program, and map its inputs and outputs to the user's tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from kit._signals import HeldSignals
from kit.pytorch.nested import map_leaves, map_tensors, tensors_in, to_cpu
from kit.pytorch.xla.optimizers import Scalars, Update
from kit.pytorch.xla.packing import Pack, is_small
from kit.pytorch.xla.programs import Programs, SeedPath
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
        self.updates: list[Update] = []
        self._before, self._had_gradients = self._slots(arguments)
        self._handles = programs.handles(self._before)
        self._held = programs.hold(self._before)
        self._first_id, self._seed = programs.next_tensor_id(), programs.seed()
        # The seed that the next run is expected to start from, and its tensor, which the program computes.
        self._next_seed = self._seed, programs.seed_tensor(self._seed)

    def _slots(self, arguments: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[bool]]:
        """Return the slots, and which of the trained tensors have a gradient."""
        gradients = list(map(_GRADIENT, self._trained))
        present = [gradient is not None for gradient in gradients]
        return [*arguments, *self.guards.tensors, *itertools.compress(gradients, present)], present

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
        current = list(map(_GRADIENT, self._trained))
        self._cleared = [
            owner
            for owner, now, had in zip(self._trained, current, self._had_gradients, strict=True)
            if had and now is None
        ]
        present = [(owner, now) for owner, now in zip(self._trained, current, strict=True) if now is not None]
        handles = programs.handles([now for _, now in present])
        renewed = [
            pair
            for pair, handle in zip(present, handles, strict=True)
            if old_gradients.get(id(pair[1]), 0) != handle
        ]
        # The slots are in no fixed order, but the outputs must be, or an equal step would compile again.
        self._changed.sort(key=lambda at: programs.tensor_id(before[at]))
        renewed.sort(key=lambda pair: programs.tensor_id(pair[1]))
        gradients = self._outputs_for(renewed, old_gradients, may_pack)
        map_leaves(_require_replayable, result)
        returned = list(tensors_in(result))
        outputs = [*(before[at] for at in self._changed), *gradients, *returned]
        if not outputs:
            raise Unrecordable("it neither changes nor returns a tensor")
        self._result = map_tensors(lambda _: torch.empty(0), result)
        self._scalars: list[Scalars] = [update.scalars for update in self.updates]
        self._seed_after, self._draws = self._seed_path(end), end != self._seed
        outputs += [update.predicted for update in self.updates]
        if self._draws:
            outputs.append(self._seed_after.on_device(self._next_seed[1]))
        outputs = programs.outputs(outputs)
        ids, inputs = programs.inputs(outputs)
        self._match(ids, inputs)
        seeds = [tensor for source, tensor in zip(self._sources, inputs, strict=True) if source is None]
        # Gradient checkpointing and `fork_rng` restore an earlier seed, which becomes another input.
        starts = [int(seed) for seed in to_cpu(seeds)] if len(seeds) > 1 else [self._seed] * len(seeds)
        self._seed_paths = list(map(self._seed_path, starts))
        self.program = programs.compile(outputs, self._donated(inputs))
        programs.set_seed(end)
        self._return_ownership(inputs)
        del self._before, self.updates, self._held
        return self._run(before, inputs, end)

    def _outputs_for(
        self, renewed: list[tuple[torch.Tensor, torch.Tensor]], old: Container[int], may_pack: bool
    ) -> list[torch.Tensor]:
        """After an optimizer step, gradients are usually cleared unread, so the small ones are packed."""
        has_stepped = bool(self.calls) and self.calls[-1] is not None
        self._given_views: list[torch.Tensor] = []
        self._given_gradients: list[torch.Tensor] = []
        small, others = [], []
        for owner, gradient in renewed:
            if (
                may_pack
                and has_stepped
                and id(gradient) not in old
                and is_small(owner)
                and is_small(gradient)
            ):
                self._given_views.append(owner)
                small.append(gradient)
            else:
                self._given_gradients.append(owner)
                others.append(gradient)
        self._pack = Pack([torch.zeros(each.shape, dtype=each.dtype) for each in small]) if small else None
        return [torch.cat([each.flatten() for each in small]), *others] if small else others

    def _seed_path(self, end: int) -> SeedPath:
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
        *uploaded, seed = programs.handles(
            [*(update.uploaded for update in self.updates), self._next_seed[1]]
        )
        for at, handle in enumerate([*self._handles, *uploaded]):
            slots.setdefault(handle, []).append(at)
        self._sources: list[int | torch.Tensor | None] = []
        self._aliased: list[list[int]] = []
        for tensor_id, tensor, handle in zip(ids, inputs, programs.handles(inputs), strict=True):
            if tensor_id == programs.seed_id or handle == seed:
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
        # A replay lists the slots, the updates' scalars, the constants and the seeds, and picks from those.
        self._constants = [source for source in self._sources if isinstance(source, torch.Tensor)]
        first = len(self._before) + len(self.updates)
        constants, seeds = itertools.count(first), itertools.count(first + len(self._constants))
        self._places = [
            source if isinstance(source, int) else next(seeds if source is None else constants)
            for source in self._sources
        ]
        self._shardings = programs.shardings([tensor for _, tensor in used])

    def equals(self, other: Recording) -> bool:
        """Return whether replaying this recording would have had the same effect as tracing `other`."""
        facts = operator.attrgetter("program", "_places", "_changed", "_aliased")
        if facts(self) != facts(other) or len(self._constants) != len(other._constants):
            return False
        pairs = zip(self._constants, other._constants, strict=True)
        unlike = [pair for pair in pairs if len(set(self._programs.handles(pair))) > 1]
        same_constants = all(torch.equal(*pair) for pair in to_cpu(unlike))
        return same_constants and repr(self._result) == repr(other._result)

    def has_lent_gradients(self) -> bool:
        """Return whether the program has kept one of the packed gradients, which a replay would overwrite."""
        return self._pack is not None and self._pack.is_referred_to()

    def slots_if_fit(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        programs = self._programs
        slots, have_gradients = self._slots(arguments)
        if have_gradients != self._had_gradients or not all(map(Scalars.still_hold, self._scalars)):
            return None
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
        programs, seed = self._programs, self._programs.seed()
        slots += [scalars.advance(programs, is_replay=True) for scalars in self._scalars]
        seeds = [self._seed_tensor(path.on_host(seed)) for path in self._seed_paths]
        inputs = list(map([*slots, *self._constants, *seeds].__getitem__, self._places))
        programs.set_seed(end := self._seed_after.on_host(seed))
        return self._run(slots, inputs, end)

    def _seed_tensor(self, seed: int) -> torch.Tensor:
        expected, tensor = self._next_seed
        return tensor if seed == expected else self._programs.seed_tensor(seed)

    def _run(self, slots: list[torch.Tensor], inputs: list[Any], end: int) -> Any:
        # Delay interrupts, because the weights refer to donated memory until the outputs are assigned.
        with HeldSignals() if self._donates else nullcontext():
            outputs = self._programs.run(self.program, inputs)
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
        result = map_tensors(lambda _: next(rest), self._result)
        for scalars in self._scalars:
            scalars.predicted = next(rest)
        if self._draws:
            self._next_seed = end, next(rest)
        return result
