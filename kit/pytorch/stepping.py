"""The Accelerator's methods for a training step: the backward pass, the update and `compile`."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import nn
from torch.optim import Optimizer

from kit import rehearsal
from kit.errors import KitError
from kit.pytorch import losses
from kit.pytorch.backends import moving
from kit.pytorch.batching.feed import Feed
from kit.pytorch.launching.replicas import Replicas, is_sharded
from kit.pytorch.profiling.profile import active_profiles
from kit.pytorch.replay.recording import Recording
from kit.pytorch.replay.step import CompiledStep
from kit.pytorch.replay.update import Updater
from kit.pytorch.scaling import LossScaler
from kit.pytorch.sharding import Sharding

T = TypeVar("T")

_PASSES_TO_EXAMINE = 5
_UNKNOWN_XLA = (
    "`acc.compile` works only on torch_xla 2.8 and 2.9. With this version every step is traced again, "
    "which is correct but slower. Update the kit to get support for newer versions."
)


def needs_closure(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and _requires_closure(type(optimizer).step)


@functools.cache
def _requires_closure(step: Any) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Stepping:
    def __init__(self, feed: Feed, scales_loss: bool) -> None:
        self._feed, self._backend, self._group = feed, feed.backend, feed.group
        self.device: torch.device = feed.backend.device
        self._scaler = LossScaler(self.device) if scales_loss else None
        self._replicas = Replicas(feed.group) if feed.group.size > 1 else None
        self._sharding = Sharding(feed.backend, feed.group)
        self._models: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()
        # Maps each optimizer that has been checked to the number of backward passes before its last step.
        self._stepped_after: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._backward_passes = self._steps = self._passes_at_step = 0
        self._weight: torch.Tensor | float | None = None  # The `weight` of the last backward pass.
        self._last_stepped: Callable[[], Optimizer | None] | None = None
        self._updater = Updater(feed.backend.programs) if feed.backend.programs else None
        self._recording: Recording | None = None
        # The steps that were passed to `compile`, by name. Their code is part of a run's identity.
        self._compiled: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def backward(
        self, loss: torch.Tensor, *, weight: torch.Tensor | float | None = None, **options: Any
    ) -> None:
        """Compute the gradients of a loss. Use this method in place of `loss.backward()`.

        With fp16 it scales the loss, and under `launch` it averages the gradients over all processes. To
        accumulate gradients, call it several times before one `step`.

        Args:
            loss: A scalar tensor that is a mean over the batch.
            weight: The number that the mean was divided by, if that is not the number of examples. Pass
                `(y != -100).sum()` for ignored labels, or `class_weights[y].sum()` for class weights.
                `launch` needs it to combine the gradients of several processes correctly, and a single
                process does not use it.
            **options: Further arguments for `Tensor.backward`, such as `retain_graph`.

        Raises:
            ValueError: `weight` is a tensor with more than one element.
            IndexError: On XLA, a label or an embedding index is out of range. Other devices report this in
                the forward pass.
        """
        self._backward_passes += 1
        rehearsal.count_backward_pass()
        feed = self._feed
        if self._recording:
            self._recording.calls.append(None)
        if weight is None:
            for profile in active_profiles:
                profile.got_loss(loss)
        elif torch.is_tensor(weight) and weight.numel() != 1:
            raise ValueError(
                f"weight must be one number, but it has the shape {tuple(weight.shape)}. Pass its `.sum()`."
            )
        if feed.indices:
            feed.indices.check(loss)
        scaled = self._scaler.scale(loss) if self._scaler else loss
        if not self._replicas:
            scaled.backward(**options)
            if self._backend.lazy:
                self._sharding.after_backward()
            return
        if weight is None and self._backward_passes <= _PASSES_TO_EXAMINE:
            losses.warn_if_weighted(loss, "the processes")
        self._weight = weight
        self._replicas.backward(scaled, feed.share(feed.trained, weight), **options)

    def step(
        self,
        optimizer: Optimizer,
        clip_norm: float | None = None,
        *,
        closure: Callable[[], Any] | None = None,
    ) -> None:
        """Update the weights. Use this method in place of `optimizer.step()`.

        With fp16 it unscales the gradients first, and skips the update if they overflowed. On XLA it also
        starts running the recorded step on the device. It does not clear the gradients.

        Args:
            optimizer: The optimizer of a prepared model.
            clip_norm: If given, the gradients are clipped to this total norm before the update.
            closure: For optimizers such as LBFGS, a function that clears the gradients, computes the loss,
                calls `acc.backward` and returns the loss.

        Raises:
            ValueError: `clip_norm` is not above 0.
            TypeError: The optimizer needs a closure, and none was given.
            KitError: The optimizer holds parameters that were not prepared, or a closure was used with fp16.
                With fp16 or under `launch`, it is also raised if `acc.backward` was not called since the last
                step.
        """
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm!r}.")
        if optimizer not in self._stepped_after:
            self._check(optimizer)
        if closure is not None:
            self._step_with(closure, optimizer, clip_norm)
        else:
            self._update(optimizer, clip_norm)
        if self._backend.lazy:
            self._sharding.after_step(optimizer)
        if self._replicas:
            self._replicas.align_buffers()
        self._count_step(optimizer)
        if self._recording:
            self._recording.calls.append(optimizer)
        else:
            self._end_step(sync=True)

    def _update(self, optimizer: Optimizer, clip_norm: float | None) -> None:
        if self._scaler or self._replicas:
            self._require_backward(optimizer)
        if self._updater and (updated := self._updater.step(optimizer, clip_norm)):
            if self._recording:
                self._recording.add_numbers(*updated)
            return
        if clip_norm is not None:
            self._clip(optimizer, clip_norm)
        try:
            self._scaler.step(optimizer) if self._scaler else optimizer.step()
        except TypeError as error:
            if not needs_closure(optimizer):
                raise
            raise TypeError(
                f"{type(optimizer).__name__} computes the loss several times in each step, so it needs a "
                "closure. Write a function that calls `zero_grad`, computes the loss, calls `acc.backward` "
                "and returns the loss. Pass it to `acc.step` as `closure=`."
            ) from error

    def _clip(self, optimizer: Optimizer, clip_norm: float) -> None:
        self.unscale(optimizer)
        parameters = moving.parameters_of(optimizer)
        if not (self._replicas and self._sharding.models):
            nn.utils.clip_grad_norm_(parameters, clip_norm)
            return
        # torch cannot compute one norm over both sharded and ordinary gradients ("got mixed torch.Tensor and
        # DTensor"), so compute a norm for each kind and combine the two.
        # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/distributed/tensor/_dispatch.py
        kinds = [[each for each in parameters if is_sharded(each) == kind] for kind in (True, False)]
        norms: list[Any] = [
            nn.utils.get_total_norm([p.grad for p in kind if p.grad is not None]) for kind in kinds
        ]
        total = torch.stack([(n.full_tensor() if is_sharded(n) else n).to(self.device) for n in norms]).norm()
        for kind in kinds:
            nn.utils.clip_grads_with_norm_(kind, clip_norm, total)

    def _step_with(self, closure: Callable[[], Any], optimizer: Optimizer, clip_norm: float | None) -> None:
        if self._scaler:
            raise KitError(
                'fp16 loss scaling does not support a step with a closure. Use precision="fp32" or "bf16".'
            )

        def global_loss() -> Any:
            loss = closure()
            if clip_norm is not None:
                self._clip(optimizer, clip_norm)
            self._backend.sync()
            # The optimizer branches on this loss, so every process must see the same value.
            return self._feed.mean(loss, self._weight) if self._replicas else loss

        optimizer.step(global_loss)

    def _count_step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        self._last_stepped, self._passes_at_step = ref(optimizer), self._backward_passes

    def _end_step(self, sync: bool) -> None:
        self._backend.end_step(sync)
        for profile in active_profiles:
            profile.end_step(self._backend.kind)
        rehearsal.count_step()

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """Speed up a training step on XLA by tracing it once and then replaying the compiled program.

        torch_xla normally traces every step again in Python, which can take longer than running the step. The
        returned function traces the step until two traces agree, and after that only replays it. Each
        combination of argument shapes gets its own program.

        A step cannot be replayed if it reads a tensor's value, prints, or changes Python state as
        `scheduler.step()` does. Such a step still runs correctly, but it is traced at every call, and a
        warning gives the reason.

        Args:
            function: A function that performs one step. Its arguments should be tensors on the device or
                plain Python values.

        Returns:
            A function with the same arguments and results. On XLA, the tensors that a replay returns are
            detached. On other devices, `function` itself is returned.

        Raises:
            TypeError: `function` is not callable.
            RuntimeError: The returned function raises this if its periodic check finds that the step no
                longer matches the recorded program.

        Example:
            >>> import torch
            >>> from kit.pytorch import Accelerator
            >>> acc, model = Accelerator(), torch.nn.Linear(1, 1, bias=False)
            >>> model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=0.25))
            >>> @acc.compile
            ... def train_step(x, y):
            ...     optimizer.zero_grad()
            ...     loss = torch.nn.functional.mse_loss(model(x), y)
            ...     acc.backward(loss)
            ...     acc.step(optimizer)
            ...     return loss
            >>> for x, y in acc.batches((torch.ones(80, 1), torch.full((80, 1), 3.0)), 4):
            ...     loss = train_step(x, y)
            >>> round(model.weight.item(), 2)
            3.0
        """
        if not callable(function):
            raise TypeError(
                "`acc.compile` takes a function that performs one training step. Write `@acc.compile` "
                "above that function, with no brackets."
            )
        if self._backend.lazy and not self._backend.programs:
            # stacklevel=1 attributes every warning to this line, so Python shows it only once.
            warnings.warn(_UNKNOWN_XLA, stacklevel=1)
        if inspect.isfunction(function):
            self._compiled[function.__name__] = function
        return self._replayed(function, warns=True)

    def _replayed(self, function: Callable[..., T], warns: bool = False) -> Callable[..., T]:
        return CompiledStep(self, function, warns) if self._backend.programs else function

    @contextmanager
    def _tracing(self, recording: Recording) -> Iterator[None]:
        self._recording, self._backend.is_tracing = recording, True
        try:
            yield
        finally:
            self._recording, self._backend.is_tracing = None, False

    def _end_steps(self, calls: list[Optimizer | None]) -> None:
        for _ in filter(None, calls):
            self._end_step(sync=False)

    def _count_replayed(self, calls: list[Optimizer | None]) -> None:
        for optimizer in calls:
            if optimizer is not None:
                self._count_step(optimizer)
            elif self._feed.indices:
                self._backward_passes += 1
                self._feed.indices.count_pass()
        self._end_steps(calls)

    def unscale(self, optimizer: Optimizer) -> None:
        """Undo fp16 loss scaling, so that you can read or clip the gradients yourself before `step`.

        It is safe to call this method more than once. With other precisions it does nothing.

        Args:
            optimizer: The optimizer whose gradients are unscaled.
        """
        if self._scaler:
            self._scaler.unscale(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        # An optimizer wrapper that has only a `step` method cannot be checked.
        if hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
            moving.follow_model(optimizer, self.device, self._models)
            moving.require_on_device(optimizer, self.device)
            self._backend.tune(optimizer)
            self._sharding.add_optimizer(optimizer)
            if self._replicas:
                self._replicas.require_watched(moving.parameters_of(optimizer))
        self._stepped_after[optimizer] = 0

    def _require_backward(self, optimizer: Optimizer) -> None:
        if self._stepped_after[optimizer] == self._backward_passes:
            raise KitError(
                "`acc.step` was called without `acc.backward`. Replace `loss.backward()` with "
                "`acc.backward(loss)`, which scales the loss and averages gradients over the processes."
            )
        self._stepped_after[optimizer] = self._backward_passes
