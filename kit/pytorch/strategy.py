"""What an Accelerator holds and does on an eager device. `TpuStrategy` adds what a TPU needs."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from kit import rehearsal
from kit.errors import KitError
from kit.pytorch import batch_norm, moving, private, saving
from kit.pytorch.backend import Backend
from kit.pytorch.batching.batches import PreparedLoader
from kit.pytorch.batching.dispatcher import Dispatcher
from kit.pytorch.batching.gathering import Gatherer
from kit.pytorch.batching.images import Scaling
from kit.pytorch.devices import count_eager_devices
from kit.pytorch.launching.group import current_group
from kit.pytorch.launching.replicas import Replicas, is_sharded
from kit.pytorch.losses import CrossEntropies, fraction
from kit.pytorch.nested import map_tensors
from kit.pytorch.pretrained.kernels import drop_hub_kernels
from kit.pytorch.pretrained.saving import patch_save_pretrained
from kit.pytorch.profiling import active_profiles
from kit.pytorch.randomness import Randomness, Seed, note_seed
from kit.pytorch.scaling import LossScaler

T = TypeVar("T")

_STATE_VERSION = 1


def needs_closure(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and _requires_closure(type(optimizer).step)


@functools.cache
def _requires_closure(step: Any) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Strategy:
    def __init__(self, backend: Backend, precision: str, seed: Seed, channels_last: bool) -> None:
        self.backend, self.device, self.group = backend, backend.device, current_group()
        self.precision = backend.best_precision() if precision == "auto" else precision
        self.channels_last = channels_last
        self.randomness = Randomness(backend, self.group, seed)
        # A run's identity holds these, because the precision that "auto" chooses differs between its
        # sessions.
        self.asked: dict[str, Any] = {"precision": precision, "seed": self.randomness.seed}
        self.gatherer = Gatherer(backend, self.group)
        self.dispatcher = Dispatcher(backend, self.gatherer, self.randomness)
        self.scaler = LossScaler(self.device) if self.precision == "fp16" else None
        self.replicas = Replicas(self.group) if self.group.size > 1 else None

        self.models: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()  # An ordered set.
        self.sharded: WeakSet[nn.Module] = WeakSet()
        self._sharding: ModuleType | None = None  # Importing it takes a second, so only sharding does that.
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        # What was passed to `prepare` and has a state, oldest first. A run saves what it changes of this.
        self.prepared: WeakValueDictionary[int, Any] = WeakValueDictionary()
        # The steps that were passed to `compile`, by name. Their code is part of a run's identity.
        self.compiled: WeakValueDictionary[str, Any] = WeakValueDictionary()

        self.backward_passes = self.steps = self._passes_at_step = 0
        self.last_stepped: Callable[[], Optimizer | None] | None = None
        # Maps each optimizer that has been checked to the number of backward passes before its last step.
        self._stepped_after: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        # Under `launch`, the last backward pass's loss, and the number that it was divided by if that is
        # known.
        self._last_loss: tuple[torch.Tensor, Any] | None = None
        self._unlike_rows: set[int] = set()

    def prepare_model(self, model: nn.Module, shard_weights: bool = False) -> None:
        if model not in self.models:
            drop_hub_kernels(model)
        if self.replicas:
            patch_save_pretrained(model)
            batch_norm.name_layers(model)
        if shard_weights and model not in self.sharded:
            self._sharding = self._import_sharding()
            if self._sharding:
                self._sharding.shard_model(model, self.device)
                self.sharded.add(model)
        moving.move_model(model, self.device)
        if self.channels_last and model not in self.sharded:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.replicas:
            self.replicas.add(model)
        self.models[model] = None
        for optimizer in self._optimizers:
            moving.follow_model(optimizer, self.device, ())
        self._stepped_after.clear()

    def _import_sharding(self) -> ModuleType | None:
        """Return the module that shards across these devices, or None if there is only one."""
        if self.group.size > 1:
            from kit.pytorch.launching import sharding

            return sharding
        if (count := count_eager_devices(self.backend.kind)) > 1:
            raise KitError(
                f"Sharding across these {count} devices needs one process for each device. Put the training "
                "code into a function `train(acc)`, and call `kit.pytorch.launch(train)`."
            )
        return None

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        self._adapt(optimizer)
        self._optimizers.add(optimizer)
        if self.scaler:
            self.scaler.optimizers.add(optimizer)

    def _adapt(self, optimizer: Optimizer) -> None:
        moving.follow_model(optimizer, self.device, self.models)
        self.backend.tune(optimizer)
        if self._sharding and isinstance(optimizer, Optimizer):
            self._sharding.shard_optimizer(optimizer)

    def prepare_loader(
        self, loader: DataLoader[Any] | PreparedLoader, scale_images: Scaling | None = None
    ) -> PreparedLoader:
        if isinstance(loader, PreparedLoader):
            scale_images = loader._source.scales_images if scale_images is None else scale_images
            loader = loader.original
        return PreparedLoader(self.dispatcher, loader, scale_images or False)

    def backward(
        self, loss: torch.Tensor, weight: torch.Tensor | float | None, options: dict[str, Any]
    ) -> None:
        self.backward_passes += 1
        rehearsal.count_backward_pass()
        scaled = self.scaler.scale(loss) if self.scaler else loss
        if not self.replicas:
            scaled.backward(**options)
            return
        rows, terms = self.gatherer.trained, CrossEntropies(loss) if weight is None else None
        which = f" of batch {rows.number}" if rows else ""
        self.group.announce(
            f"for the gradients{which}"
            + (f", with {len(terms)} cross-entropy terms" if terms and len(terms) > 1 else "")
        )
        share = self.gatherer.share(weight)
        with ExitStack() as corrections:
            if terms:
                own, whole = self.gatherer.divisors(terms.divisors())
                factors = fraction(own, whole) / (share or 1)
                self._require_terms_of_the_batch(len(terms), factors)
                corrections.enter_context(terms.scaled(factors))
                weight = own[0] if terms.has_one_divisor else None
            self._last_loss = loss.detach(), weight
            self.replicas.backward(scaled, share, **options)

    def _require_terms_of_the_batch(self, count: int, factors: torch.Tensor) -> None:
        """Raise if the cross-entropies may each belong to one example, and so must not be combined."""
        rows = self.gatherer.trained
        if not rows or count == 1 or count in self._unlike_rows:
            return
        if rows.own < 2 or len(set(rows.counts)) > 1 or count % rows.own:
            self._unlike_rows.add(count)
        elif not torch.allclose(factors, torch.ones_like(factors)):
            raise KitError(
                f"The loss has {count} cross-entropy terms with class weights or ignored labels, and this "
                f"process has {rows.own} examples, so the kit cannot tell whether each term belongs to one "
                "example. If it does, pass `weight=len(labels)` to `acc.backward`. Otherwise compute the "
                "terms from `acc.gather(scores)` and `acc.gather(labels)`, or choose another batch size."
            )

    def mean(self, value: torch.Tensor, weight: Any) -> torch.Tensor:
        if weight is None and self.replicas and not value.ndim:
            weight = self._divisor_of(value)
        return self.gatherer.mean(value, weight)

    def _divisor_of(self, loss: torch.Tensor) -> Any:
        if self._last_loss and private.view_of(self._last_loss[0]) == private.view_of(loss):
            return self._last_loss[1]
        with suppress(RuntimeError):  # The program's own backward pass has freed the labels.
            if (terms := CrossEntropies(loss)).has_one_divisor:
                return terms.divisors()[0]
        return None

    @property
    def is_accumulating(self) -> bool:
        return self.backward_passes > self._passes_at_step

    def step(self, optimizer: Optimizer, clip_norm: float | None, closure: Callable[[], Any] | None) -> None:
        if optimizer not in self._stepped_after:
            self._check(optimizer)
        elif isinstance(optimizer, Optimizer):
            self.backend.tune(optimizer)  # It may have loaded a state, or received another group.
        if closure is None:
            self._update(optimizer, clip_norm)
        else:
            self._update_with(closure, optimizer, clip_norm)
        if self.replicas:
            self.replicas.align_buffers()
        self.end_step(optimizer)

    def end_step(self, optimizer: Optimizer) -> None:
        """Finish a step after the optimizer's update, which another library may have made."""
        self._count_step(optimizer)
        self._end_step(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        # An optimizer wrapper that has only a `step` method cannot be checked.
        if hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
            self._adapt(optimizer)
            moving.require_on_device(optimizer, self.device)
            if self.replicas:
                self.replicas.require_watched(moving.parameters_of(optimizer))
        self._stepped_after[optimizer] = 0

    def _update(self, optimizer: Optimizer, clip_norm: float | None) -> None:
        if (self.scaler or self.replicas) and self._stepped_after[optimizer] == self.backward_passes:
            raise KitError(
                "`acc.step` was called without `acc.backward`. Replace `loss.backward()` with "
                "`acc.backward(loss)`, which scales the loss and averages gradients over the processes."
            )
        self._stepped_after[optimizer] = self.backward_passes
        if clip_norm is not None:
            self._clip(optimizer, clip_norm)
        try:
            if self.scaler:
                self.scaler.step(optimizer)
            else:
                optimizer.step()
        except TypeError as error:
            if not needs_closure(optimizer):
                raise
            raise TypeError(
                f"{type(optimizer).__name__} computes the loss several times in each step, so it needs a "
                "closure. Write a function that calls `zero_grad`, computes the loss, calls `acc.backward` "
                "and returns the loss. Pass it to `acc.step` as `closure=`."
            ) from error

    def _update_with(self, closure: Callable[[], Any], optimizer: Optimizer, clip_norm: float | None) -> None:
        if self.scaler:
            raise KitError(
                'fp16 loss scaling does not support a step with a closure. Use precision="fp32" or "bf16".'
            )

        def global_loss() -> Any:
            loss = closure()
            if clip_norm is not None:
                self._clip(optimizer, clip_norm)
            self.backend.sync()
            # The optimizer branches on this loss, so every process must see the same value.
            return self.mean(loss, None) if self.replicas else loss

        optimizer.step(global_loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scaler:
            self.scaler.unscale(optimizer)

    def _clip(self, optimizer: Optimizer, clip_norm: float) -> None:
        self.unscale(optimizer)
        parameters = moving.parameters_of(optimizer)
        if self._sharding and any(map(is_sharded, parameters)):
            self._sharding.clip_grad_norm(parameters, clip_norm, self.device)
        else:
            nn.utils.clip_grad_norm_(parameters, clip_norm)

    def _count_step(self, optimizer: Optimizer) -> None:
        self.steps += 1
        note_seed()
        self.last_stepped, self._passes_at_step = ref(optimizer), self.backward_passes

    def _end_step(self, optimizer: Optimizer) -> None:
        for profile in active_profiles:
            profile.end_step(self.backend.kind)
        rehearsal.count_step()

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        if inspect.isfunction(function):
            self.compiled[function.__name__] = function
        return self.replayed(function, warns=True)

    def replayed(self, function: Callable[..., T], warns: bool = False) -> Callable[..., T]:
        """Return the function itself, because only XLA traces a step and so gains from replaying it."""
        return function

    def generate(self, model: Any, inputs: dict[str, Any], new_tokens: int, options: dict[str, Any]) -> Any:
        if self.sharded:
            options.setdefault("synced_gpus", True)
        output = model.generate(**self.dispatcher.place(inputs), max_new_tokens=new_tokens, **options)
        return map_tensors(torch.Tensor.cpu, output)

    def whole(self, value: Any) -> Any:
        """Gather a tensor that is sharded across processes. Any other value is returned unchanged."""
        return self._sharding.whole(value) if self._sharding and self.replicas else value

    def placed_like(self, parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        value = value.to(parameter.device, copy=True)
        return self._sharding.split_like(parameter, value) if self._sharding else value

    def finish(self) -> None:
        """Send all work to the device, and raise any deferred error. Call it before results leave."""

    def end_epoch(self) -> None:
        """Mark the end of an epoch in a loop that does not iterate over the dispatcher's batches."""

    def wait(self) -> None:
        self.finish()
        self.backend.wait()

    def save(self, value: Any, path: str | os.PathLike[str]) -> None:
        self.finish()
        value = map_tensors(self.whole, value) if self.sharded else value
        self.group.write_once(os.fspath(path), lambda: saving.save(value, path))

    def state_dict(self) -> dict[str, Any]:
        self.finish()
        scaler = self.scaler.state_dict() if self.scaler else None
        return {"version": _STATE_VERSION, "random": self.randomness.state_dict(), "scaler": scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise KitError(
                f"This is not an Accelerator state in format version {_STATE_VERSION}. Pass the dict that "
                "`acc.state_dict()` returned. If a newer version of the kit saved it, update the kit."
            )
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        self.randomness.load_state_dict(state["random"])
