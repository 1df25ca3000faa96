"""The object that a training loop talks to, whatever the hardware."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from kit.checkpoints import Checkpoints
from kit.errors import KitError
from kit.pytorch import prediction, private, saving
from kit.pytorch.backends import moving, start_backend
from kit.pytorch.backends.devices import count_eager_devices, resolve_device
from kit.pytorch.batching.batches import Batches, PreparedLoader
from kit.pytorch.batching.choice import source_of
from kit.pytorch.batching.feed import Feed
from kit.pytorch.batching.sources import IndexedSource, Loading
from kit.pytorch.launching.group import current_group
from kit.pytorch.modes import evaluating
from kit.pytorch.nested import map_tensors
from kit.pytorch.pretrained import adapters, generation, half
from kit.pytorch.profiling import rehearsal
from kit.pytorch.profiling.profile import Profile
from kit.pytorch.randomness import Randomness
from kit.pytorch.resuming.run import Run
from kit.pytorch.stepping import Stepping

T = TypeVar("T")

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_STATE_VERSION = 1
_BATCH_SIZE = prediction.DefaultBatchSize(1024)


class _NoAutocast(nullcontext[None], ContextDecorator):
    """Used like a disabled `torch.autocast`, at a fraction of its cost."""


_NO_AUTOCAST = _NoAutocast()


class Accelerator(Stepping):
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
        private.warn_if_changed()
        name = resolve_device(device)
        if precision == "fp16" and name in ("xla", "tpu"):
            raise ValueError('TPUs have no fp16. Use precision="bf16", which needs no loss scaling.')
        backend, group = start_backend(name), current_group()
        self.device_count: int = backend.cores * group.size
        self.process_count: int = group.size
        self.is_main: bool = group.rank == 0
        self.accelerated: bool = backend.accelerated
        self.precision: str = backend.best_precision() if precision == "auto" else precision

        self._dtype = _DTYPES[self.precision]
        self._channels_last = channels_last and backend.kind in ("cpu", "cuda")
        self._randomness = Randomness(backend, group, seed)
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        super().__init__(Feed(backend, group, self._randomness), scales_loss=self.precision == "fp16")
        rehearsal.begin_if_asked(backend)

    def __repr__(self) -> str:
        unit = "core" if self._backend.lazy else "device"
        count = f"{self.device_count} {unit}{'s' * (self.device_count > 1)}"
        text = f"Device: {self._backend.kind} ({self._backend.hardware()}), {count}, {self.precision}"
        if (present := count_eager_devices(self._backend.kind)) > self.device_count:
            text += f". `kit.pytorch.launch` would use all {present}"
        return text

    def prepare(self, *objects: Any, scale_images: bool | None = None, shard_weights: bool = False) -> Any:
        """Get models, optimizers and DataLoaders ready for the device, and return them in the same order.

        Models and optimizers are changed in place. Schedulers need nothing, and are passed through.
        With `scale_images`, a loader's uint8 images are scaled as those of `batches` are.
        With `shard_weights`, each device holds only a part of the weights, gradients and optimizer state.
        Half-precision weights that train become float32.
        """
        # Models first, whatever their position: optimizers follow them.
        for model in objects:
            if isinstance(model, nn.Module):
                half.make_trainable(model, self._dtype)
                self._prepare_model(model, shard_weights)
        prepared = tuple(self._prepare_other(item, scale_images) for item in objects)
        return prepared[0] if len(prepared) == 1 else prepared

    def _prepare_model(self, model: nn.Module, shard_weights: bool = False) -> None:
        adapters.adapt(model, self._backend.lazy)
        if shard_weights:
            self._sharding.add_model(model)
        moving.move_model(model, self.device)
        self._backend.lay_out(model)
        if self._channels_last and model not in self._sharding.models:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self._replicas:
            self._replicas.add(model)
        self._models[model] = None
        for optimizer in self._optimizers:
            moving.follow_model(optimizer, self.device, ())
        self._stepped_after.clear()
        if self._feed.indices:
            self._feed.indices.forget()

    def _prepare_other(self, item: Any, scale_images: bool | None) -> Any:
        if isinstance(item, PreparedLoader):
            scale_images = item._source.scales_images if scale_images is None else scale_images
            item = item.original
        if isinstance(item, DataLoader):
            return PreparedLoader(self._feed, item, bool(scale_images))
        if isinstance(item, Optimizer):
            moving.follow_model(item, self.device, self._models)
            self._backend.tune(item)
            self._sharding.add_optimizer(item)
            self._optimizers.add(item)
            if self._scaler:
                self._scaler.optimizers.add(item)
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
        workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Batches:
        """One epoch of an array, a tuple or dict of arrays, or a Dataset. `batch_size` is global.

        Four-dimensional uint8 arrays are images, and become float NCHW from 0 to 1 on the device.
        `workers` is the number of processes that load a Dataset in the background, and `collate_fn` makes
        a batch of its examples, as a DataLoader's does.
        """
        shuffler = self._randomness.shuffler if shuffle else None
        source = source_of(data, batch_size, shuffler, drop_last, Loading(workers, collate_fn))
        source.scales_images = scale_images
        if isinstance(source, IndexedSource):
            source.settle(self._backend)
        return Batches(self._feed, source)

    def shard(self, batch: Any) -> Any:
        """This process's rows of a global batch that you made yourself, on the device."""
        return self._feed.deliver(self._feed.layout.cut(batch, self._group))

    @property
    def batch_rows(self) -> int:
        """The number of rows in the current global batch."""
        return self._feed.current.total if self._feed.current else 0

    def autocast(self, enabled: bool = True) -> torch.autocast | _NoAutocast:
        """Run the forward pass and the loss inside this, in the chosen precision."""
        return (
            _NO_AUTOCAST if self._dtype is None else torch.autocast(self._backend.kind, self._dtype, enabled)
        )

    def predict(
        self,
        model: Callable[..., Any],
        inputs: Any,
        batch_size: int = _BATCH_SIZE,
        *,
        scale_images: bool = True,
    ) -> Any:
        """The output of a model or function for every input, in order, as float32 on the CPU.

        A loader keeps its batch size unless one is given. Float32 weights get no autocast, since
        scores that are rounded to bf16 tie.
        """
        with self._evaluating(model):
            return prediction.predict(self._feed, self._replayed, model, inputs, batch_size, scale_images)

    def generate(self, model: nn.Module, inputs: Any, max_new_tokens: int, **options: Any) -> Any:
        """A transformers model's `generate` for a tokenizer's output, with the result on the CPU.

        On XLA the number of programs does not grow with the number of tokens.
        """
        if self.process_count > 1 and self._sharding.models:
            options.setdefault("synced_gpus", True)
        with self._evaluating(model):
            return generation.generate(self._feed, self._replayed, model, inputs, max_new_tokens, options)

    @contextmanager
    def _evaluating(self, model: Callable[..., Any]) -> Iterator[None]:
        modules = prediction.modules_of(model)
        for module in modules:
            if module not in self._models:
                self._prepare_model(module)
        if self._replicas:
            self._replicas.align_buffers()
        # Only autocast lets half-precision weights meet float32 inputs or layers. XLA has it for bf16 alone.
        dtype = next(filter(None, map(half.half_type, modules)), None)
        has_autocast = dtype is torch.bfloat16 or (dtype is not None and not self._backend.lazy)
        with (
            evaluating(*(modules if isinstance(model, nn.Module) else self._models)),
            torch.autocast(self._backend.kind, dtype) if has_autocast else nullcontext(),
        ):
            yield

    def gather(self, rows: Any) -> Any:
        """All processes' rows, each example once and in order: of the current batch, or of the ended pass."""
        return self._feed.gather(rows)

    def mean(self, value: Any, *, weight: torch.Tensor | float | None = None) -> Any:
        """The float32 mean over all processes' examples: of a batch mean, of rows, or of a dict of those."""
        if isinstance(value, Mapping):
            return {name: self.mean(each, weight=weight) for name, each in value.items()}
        return self._feed.mean(torch.as_tensor(value), weight)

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
        self._backend.sync()
        value = map_tensors(self._sharding.whole, value) if self._sharding.models else value
        self._group.write_once(os.fspath(path), lambda: saving.save(value, path))

    def resume(self, checkpoints: Checkpoints, /, **parts: Any) -> Run:
        """Load the newest checkpoint into the `parts`, and return the run, whose loops write the next ones.

        Name everything with a `state_dict()` that training changes: `model=`, `optimizer=`, `scheduler=`.
        """
        return Run(self, checkpoints, parts)

    def manual_seed(self, seed: int) -> None:
        """Seed torch again, say for the next fold. Unlike `torch.manual_seed`, it also reaches XLA."""
        self._randomness.seed_torch(int(seed))

    def state_dict(self) -> dict[str, Any]:
        """The random generators and the loss scaler. Under `launch` every process must call it."""
        scaler = self._scaler.state_dict() if self._scaler else None
        return {"version": _STATE_VERSION, "random": self._randomness.state_dict(), "scaler": scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after loading the model and the optimizer, just before training goes on."""
        if state.get("version") != _STATE_VERSION:
            raise KitError(
                f"This is not an Accelerator state of version {_STATE_VERSION}. Pass what `acc.state_dict()` "
                "returned, and update the kit if a newer one saved it."
            )
        if self._scaler:
            self._scaler.load_state_dict(state["scaler"])
        self._randomness.load_state_dict(state["random"])

    def profile(self) -> Profile:
        """`with acc.profile() as report:` finds the lines that make a loop slow on a TPU."""
        return Profile(self._backend)
