"""The object that a training loop talks to, whatever the hardware."""

from __future__ import annotations

import os
from contextlib import ContextDecorator, nullcontext
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from kit._atomic import atomic_path
from kit.errors import KitError
from kit.pytorch import prediction
from kit.pytorch.backends import moving, start_backend
from kit.pytorch.backends.devices import count_eager_devices, resolve_device
from kit.pytorch.batching.batches import Batches
from kit.pytorch.batching.feed import Feed
from kit.pytorch.batching.loader import PreparedLoader
from kit.pytorch.launching.group import current_group
from kit.pytorch.launching.replicas import Replicas
from kit.pytorch.nested import to_portable
from kit.pytorch.profiling import rehearsal
from kit.pytorch.profiling.profile import Profile, active_profiles
from kit.pytorch.randomness import Randomness

T = TypeVar("T")

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_STATE_VERSION = 1


class _NoAutocast(nullcontext[None], ContextDecorator):
    """Used like a disabled `torch.autocast`, at a fraction of its cost."""


_NO_AUTOCAST = _NoAutocast()


class Accelerator:
    """Trains on `device` ("auto", "cpu", "cuda", "mps", "xla" or "tpu") in `precision` ("auto", "fp32",
    "bf16" or "fp16"). `seed` seeds Python, NumPy, torch and the device; None leaves them alone.
    `channels_last` speeds convolutions up on a CPU or GPU, but breaks models that call `.view`.
    """

    def __init__(
        self,
        device: str | torch.device = "auto",
        precision: str = "auto",
        seed: int | None = 0,
        *,
        channels_last: bool = False,
    ) -> None:
        if precision != "auto" and precision not in _DTYPES:
            raise ValueError(f"Unknown precision {precision!r}. Choose auto, {', '.join(_DTYPES)}.")
        name = resolve_device(device)
        if precision == "fp16" and name in ("xla", "tpu"):
            raise ValueError('TPUs have no fp16. Use precision="bf16", which needs no loss scaling.')
        self._backend = backend = start_backend(name)
        self._group = group = current_group()
        self.device: torch.device = backend.device
        self.device_count: int = backend.cores * group.size
        self.process_count: int = group.size
        self.is_main: bool = group.rank == 0
        self.accelerated: bool = backend.accelerated
        self.precision: str = backend.best_precision() if precision == "auto" else precision

        self._dtype = _DTYPES[self.precision]
        self._channels_last = channels_last and backend.kind in ("cpu", "cuda")
        self._scaler = torch.amp.GradScaler(backend.kind) if self.precision == "fp16" else None
        self._scale_is_due = False
        self._unscaled: WeakSet[Optimizer] = WeakSet()
        self._randomness = Randomness(backend, group, seed)
        self._feed = Feed(backend, group, self._randomness)
        self._replicas = Replicas(group) if group.size > 1 else None
        self._models: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        # For each optimizer that has been checked, how many backward passes preceded its last step.
        self._stepped_after: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._backward_passes = 0
        rehearsal.begin_if_asked(backend)

    def __repr__(self) -> str:
        unit = "core" if self._backend.lazy else "device"
        count = f"{self.device_count} {unit}{'s' * (self.device_count > 1)}"
        text = f"Device: {self._backend.kind} ({self._backend.hardware()}), {count}, {self.precision}"
        if (present := count_eager_devices(self._backend.kind)) > self.device_count:
            text += f". `kit.pytorch.launch` would use all {present}"
        return text

    def prepare(self, *objects: Any) -> Any:
        """Get models, optimizers and DataLoaders ready for the device, and return them in the same order.

        Models and optimizers are changed in place. Schedulers need nothing, and are passed through.
        """
        # Models first, whatever their position: optimizers follow them.
        for model in objects:
            if isinstance(model, nn.Module):
                self._prepare_model(model)
        prepared = tuple(map(self._prepare_other, objects))
        return prepared[0] if len(prepared) == 1 else prepared

    def _prepare_model(self, model: nn.Module) -> None:
        moving.move_model(model, self.device)
        if self._channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self._replicas:
            self._replicas.add(model)
        self._models[model] = None
        for optimizer in self._optimizers:
            moving.follow_model(optimizer, self.device, ())
        self._stepped_after.clear()

    def _prepare_other(self, item: Any) -> Any:
        if isinstance(item, PreparedLoader):
            item = item.original
        if isinstance(item, DataLoader):
            return PreparedLoader(self._feed, item)
        if isinstance(item, Optimizer):
            moving.follow_model(item, self.device, self._models)
            self._backend.tune(item)
            self._optimizers.add(item)
        elif not (item is None or isinstance(item, nn.Module) or hasattr(item, "optimizer")):
            raise TypeError(
                "`prepare` takes models, optimizers, schedulers and DataLoaders, not a "
                f"{type(item).__name__}. Arrays and Datasets go to `acc.batches`."
            )
        return item

    def batches(
        self,
        data: Any,
        batch_size: int,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        scale_images: bool = True,
    ) -> Batches:
        """One epoch of an array, a tuple or dict of arrays, or a Dataset. `batch_size` is global.

        Four-dimensional uint8 arrays are images, and become float NCHW from 0 to 1 on the device.
        """
        return Batches(self._feed, data, batch_size, shuffle, drop_last, scale_images)

    def shard(self, batch: Any) -> Any:
        """This process's rows of a global batch that you made yourself, on the device."""
        return self._feed.shard(batch)

    @property
    def batch_rows(self) -> int:
        """The number of rows in the current global batch."""
        return self._feed.rows

    def autocast(self, enabled: bool = True) -> torch.autocast | _NoAutocast:
        """Run the forward pass and the loss inside this, in the chosen precision."""
        return (
            _NO_AUTOCAST if self._dtype is None else torch.autocast(self._backend.kind, self._dtype, enabled)
        )

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Add the gradients of a loss that is a mean over the batch. Call it several times to accumulate."""
        self._backward_passes += 1
        if self._scaler:
            self._update_scale()
            loss = self._scaler.scale(loss)
        if self._replicas:
            self._replicas.backward(loss, self._feed.weight() / self.process_count, **options)
        else:
            loss.backward(**options)

    def step(self, optimizer: Optimizer, clip_norm: float | None = None) -> None:
        """Update the weights, after clipping the gradients' total norm to `clip_norm`."""
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm!r}.")
        if optimizer not in self._stepped_after:
            self._check(optimizer)
        if self._scaler or self._replicas:
            self._require_backward(optimizer)
        if clip_norm is not None:
            self.unscale(optimizer)
            nn.utils.clip_grad_norm_(moving.parameters_of(optimizer), clip_norm)
        if self._scaler:
            self._scaler.step(optimizer)
            self._unscaled.discard(optimizer)
            self._scale_is_due = True
        else:
            optimizer.step()
        if self._replicas:
            self._replicas.align_buffers()
        self._backend.end_step()
        if active_profiles:
            for profile in active_profiles:
                profile.end_step(self._backend.kind)
            rehearsal.stop_if_over()

    def unscale(self, optimizer: Optimizer) -> None:
        """Undo fp16's loss scaling before you read or clip the gradients yourself. Otherwise does nothing."""
        if self._scaler and optimizer not in self._unscaled:
            self._scaler.unscale_(optimizer)
            self._unscaled.add(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        # A wrapper that only has `step` offers nothing to check.
        if hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
            moving.follow_model(optimizer, self.device, self._models)
            moving.require_on_device(optimizer, self.device)
            self._backend.tune(optimizer)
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

    def _update_scale(self) -> None:
        # Not in `step`: several optimizers may step on one backward pass, and all need its scale.
        if self._scaler and self._scale_is_due:
            self._scaler.update()
            self._scale_is_due = False

    def predict(
        self, model: nn.Module, inputs: Any, batch_size: int = 1024, *, scale_images: bool = True
    ) -> Any:
        """The model's output for every input, in order, as float32 on the CPU.

        It runs without autocast, because scores rounded to bf16 tie.
        """
        if model not in self._models:
            self._prepare_model(model)
        elif self._replicas:
            self._replicas.align_buffers()
        return prediction.predict(self._feed, model, inputs, batch_size, scale_images)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """All processes' rows, each example once and in order: of the current batch, or of the ended pass."""
        return self._feed.gather(rows)

    def mean(self, value: torch.Tensor | float) -> torch.Tensor:
        """The float32 mean over all processes' examples, of a batch mean or of what `gather` takes."""
        return self._feed.mean(torch.as_tensor(value))

    def broadcast(self, value: T) -> T:
        """The main process's value, in every process."""
        return self._group.broadcast(value)

    def sync(self) -> None:
        """Send what XLA has recorded to the device. `step` and the batch iterators do so by themselves."""
        self._backend.sync()

    def wait(self) -> None:
        """Return once the device has finished its work, as before reading a clock."""
        self._backend.wait()

    def save(self, value: Any, path: str | os.PathLike[str]) -> None:
        """Write atomically, from the main process, a file that plain `torch.load` opens on any machine."""

        def write() -> None:
            portable = to_portable(value)
            with atomic_path(path) as partial, partial.open("wb") as file:
                torch.save(portable, file)

        self._backend.sync()
        self._group.write_once(os.fspath(path), write)

    def manual_seed(self, seed: int) -> None:
        """Seed torch again, say for the next fold. Unlike `torch.manual_seed`, it also reaches XLA."""
        self._randomness.seed_torch(int(seed))

    def state_dict(self) -> dict[str, Any]:
        """The random generators and the loss scaler. Under `launch` every process must call it."""
        self._update_scale()
        scaler = self._scaler.state_dict() if self._scaler else None
        return {"version": _STATE_VERSION, "random": self._randomness.state_dict(), "scaler": scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after loading the model and the optimizer, just before training goes on."""
        if state.get("version") != _STATE_VERSION:
            raise KitError(
                f"This is not an Accelerator state of version {_STATE_VERSION}. Pass what `acc.state_dict()` "
                "returned, and update the kit if a newer one saved it."
            )
        self._update_scale()
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._randomness.load_state_dict(state["random"])

    def profile(self) -> Profile:
        """`with acc.profile() as report:` finds the lines that make a loop slow on a TPU."""
        return Profile(self._backend)
