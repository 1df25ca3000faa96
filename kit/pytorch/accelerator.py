"""The Accelerator, which gives a training loop the same interface on every kind of hardware."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from kit import rehearsal
from kit.checkpoints import Checkpoints
from kit.checkpoints.identity import attributes_of
from kit.pytorch import prediction, private
from kit.pytorch.backend import Backend, GpuBackend
from kit.pytorch.batching.batches import Batches, PreparedLoader, source_of
from kit.pytorch.batching.images import Scaling
from kit.pytorch.batching.rows import Layout
from kit.pytorch.batching.sources import IndexedSource, Loading
from kit.pytorch.devices import count_eager_devices, resolve_device
from kit.pytorch.fitting.fit import fit
from kit.pytorch.modes import evaluating
from kit.pytorch.pretrained import half
from kit.pytorch.profiling import Profile
from kit.pytorch.randomness import Seed
from kit.pytorch.resuming.run import Run
from kit.pytorch.strategy import Strategy
from kit.pytorch.tpu.strategy import TorchTpuStrategy
from kit.runtime.choice import require_precision

T = TypeVar("T")

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_BATCH_SIZE = prediction.DefaultBatchSize(1024)


class _NoAutocast(nullcontext[None], ContextDecorator):
    """A context manager and decorator that does nothing. It is cheaper than a disabled `torch.autocast`."""


_NO_AUTOCAST = _NoAutocast()


def _start(device: str, precision: str, seed: Seed, channels_last: bool) -> Strategy:
    if device == "tpu":
        return TorchTpuStrategy(precision, seed)
    if device != "xla":
        backend = Backend(device) if device in ("cpu", "mps") else GpuBackend(device)
        return Strategy(backend, precision, seed, channels_last and device != "mps")
    from kit.pytorch.xla.strategy import XlaStrategy

    return XlaStrategy(precision, seed)


class Accelerator:
    """Run one PyTorch training loop on a CPU, a GPU or a TPU.

    `fit` trains a model in one call. To write the loop yourself, pass the model and the optimizer to
    `prepare`, and take batches from `batches`. Then call `acc.backward(loss)` in place of `loss.backward()`,
    and `acc.step(optimizer)` in place of `optimizer.step()`.

    Every batch size is global: it counts the examples on all devices together. With torch_xla, one
    Accelerator uses all TPU cores from the current process, so create it before anything else uses an XLA
    device. Several GPUs or TorchTPU chips need one process each, which `launch` starts.

    Args:
        device: "auto", "cpu", "cuda", "cuda:N", "mps", "xla" or "tpu". "auto" uses the environment variable
            `KIT_DEVICE` if it is set, and otherwise prefers a TPU, then a GPU, then the CPU. "tpu" uses
            torch_xla or TorchTPU, whichever is installed. On a machine without a TPU, "xla" runs XLA on the
            CPU.
        precision: The precision inside `acc.autocast()`, which is "auto", "fp32", "bf16" or "fp16". "auto"
            chooses bf16 on hardware that supports it, fp16 with loss scaling on GPUs such as the T4, and fp32
            elsewhere.
        seed: The seed for the random generators of Python, NumPy, torch and the device. "auto" uses the seed
            that you have given to `torch.manual_seed`, and otherwise 0. With None, a single process leaves
            the generators as they are.
        channels_last: Whether `prepare` converts models to the channels-last memory format on a CPU or a CUDA
            GPU. This makes convolutions faster, but breaks models that call `.view` on their activations.

    Attributes:
        device: The `torch.device` on which this process trains.
        device_count: The number of devices or TPU cores that train, counted over all processes.
        process_count: The number of processes that train. It is 1 unless `launch` started several.
        is_main: Whether this is the main process. Use it to print or write a file only once.
        accelerated: Whether the device is a real GPU or TPU. It is False for XLA on the CPU.
        precision: The precision in use, which is "fp32", "bf16" or "fp16".

    Raises:
        ValueError: The device or the precision is unknown, or fp16 was requested on XLA or a TPU.
        KitError: The device is missing, or its library is not installed or cannot be imported. It is also
            raised inside a process that `torch_xla.launch` started.

    Example:
        >>> import torch
        >>> import torch.nn.functional as F
        >>> from kit.pytorch import Accelerator
        >>> acc = Accelerator()
        >>> inputs = torch.randn(200, 2)
        >>> labels = (inputs[:, 0] > 0).long()
        >>> model = torch.nn.Linear(2, 2)
        >>> model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
        >>> for epoch in range(3):
        ...     for x, y in acc.batches((inputs, labels), 32, shuffle=True):
        ...         optimizer.zero_grad()
        ...         with acc.autocast():
        ...             loss = F.cross_entropy(model(x), y)
        ...         acc.backward(loss)
        ...         acc.step(optimizer)
        >>> acc.predict(model, torch.tensor([[-2.0, 0.0], [2.0, 0.0]])).argmax(1)
        tensor([0, 1])
    """

    def __init__(
        self,
        device: str | torch.device = "auto",
        precision: str = "auto",
        seed: int | Literal["auto"] | None = "auto",
        *,
        channels_last: bool = False,
    ) -> None:
        require_precision(precision)
        private.warn_if_changed()
        self._name = name = resolve_device(device)
        if precision == "fp16" and name in ("xla", "tpu"):
            raise ValueError('TPUs do not support fp16. Use precision="bf16", which needs no loss scaling.')
        self._strategy = strategy = _start(name, precision, seed, channels_last)
        self.device: torch.device = strategy.device
        self.device_count: int = strategy.backend.cores * strategy.group.size
        self.process_count: int = strategy.group.size
        self.is_main: bool = strategy.group.rank == 0
        self.accelerated: bool = strategy.backend.accelerated
        self.precision: str = strategy.precision
        self._dtype, self._layout = _DTYPES[self.precision], Layout()
        rehearsal.begin(self.profile, is_main=self.is_main)

    def __repr__(self) -> str:
        backend = self._strategy.backend
        unit = "core" if backend.lazy else "device"
        count = f"1 {unit}" if self.device_count == 1 else f"{self.device_count} {unit}s"
        text = f"Device: {backend.kind} ({backend.hardware()}), {count}, {self.precision}"
        if (present := count_eager_devices(backend.kind)) > self.device_count:
            text += f". `kit.pytorch.launch` would use all {present}"
        return text

    fit = fit

    def prepare(
        self,
        *objects: Any,
        scale_images: Scaling | None = None,
        shard_weights: bool = False,
        checkpoints: Checkpoints | None = None,
    ) -> Any:
        """Move models and optimizers to the device, and wrap DataLoaders so that their batches arrive there.

        Models and optimizers are changed in place. Tied weights stay tied, and an optimizer that was built
        before the move updates the moved weights. Trainable weights that were loaded in half precision are
        converted to float32.

        Args:
            *objects: Models, optimizers, schedulers and DataLoaders, in any order. Schedulers and None are
                returned unchanged. A DataLoader's batch size counts as the global batch size. You can also
                pass a `transformers.Trainer` on its own, which then trains on this Accelerator's device.
            scale_images: Whether a DataLoader's uint8 images are converted to float NCHW tensors with values
                from 0 to 1, as `batches` does. By default they are not converted, and a loader that was
                already prepared keeps its setting.
            shard_weights: Whether to split the weights, gradients and optimizer state across the devices, so
                that a larger model fits. It has no effect on a machine with one device.
            checkpoints: For a `transformers.Trainer`, a `kit.Checkpoints`. Its `train` then saves there,
                resumes from there, and stops before the session ends.

        Returns:
            The prepared objects as a tuple in the same order, or the object itself if you passed only one.

        Raises:
            TypeError: An object is of another type. Pass arrays and Datasets to `batches` instead. It is also
                raised for `checkpoints` without a Trainer, and for a Trainer with anything else.
            KitError: `shard_weights=True` was used outside `launch` on a machine with several GPUs or
                TorchTPU chips, or a Trainer was passed inside `launch`.
        """
        library = sys.modules.get("transformers.trainer")
        if checkpoints is not None or (
            library and any(isinstance(each, library.Trainer) for each in objects)
        ):
            is_alone = len(objects) == 1 and not (scale_images or shard_weights)
            if not (is_alone and library and isinstance(objects[0], library.Trainer)):
                raise TypeError(
                    "Prepare a transformers.Trainer on its own, as `acc.prepare(trainer, checkpoints=...)`. "
                    "For other training, pass the checkpoints to `acc.fit` or `acc.resume`."
                )
            from kit.pytorch import transformers_trainer

            return transformers_trainer.prepare(self, objects[0], checkpoints)
        # Move the models first, whatever the order of the arguments, because the optimizers must be pointed
        # at the moved parameters.
        for model in objects:
            if isinstance(model, nn.Module):
                half.make_trainable(model, self._dtype)
                self._strategy.prepare_model(model, shard_weights)
        prepared = tuple(self._prepare_other(item, scale_images) for item in objects)
        for item in objects:
            if hasattr(item, "state_dict") and not isinstance(item, DataLoader | PreparedLoader):
                self._strategy.prepared[id(item)] = item
        return prepared[0] if len(prepared) == 1 else prepared

    def _prepare_other(self, item: Any, scale_images: Scaling | None) -> Any:
        if isinstance(item, DataLoader | PreparedLoader):
            return self._strategy.prepare_loader(item, scale_images)
        if isinstance(item, Optimizer):
            self._strategy.prepare_optimizer(item)
        elif not (item is None or isinstance(item, nn.Module) or hasattr(item, "optimizer")):
            raise TypeError(
                "`prepare` takes models, optimizers, schedulers and DataLoaders, but it was given an "
                f"object of type {type(item).__name__}. Pass arrays and Datasets to `acc.batches` instead."
            )
        return item

    def batches(
        self,
        data: Any,
        batch_size: int,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        scale_images: Scaling = True,
        workers: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Batches:
        """Split data into batches and deliver them on the device.

        Batches of arrays keep the structure of the data, so a tuple of arrays gives tuples of tensors.
        NumPy's float64 arrays become float32, and its one-dimensional integer arrays become int64. Under
        `launch`, each process receives only its own part of every batch.

        Args:
            data: An array or tensor with one row per example, a tuple or dict of such arrays, a Dataset, or a
                list of examples. To use a DataLoader, pass it to `prepare` instead.
            batch_size: The number of examples in a batch, on all devices together. It does not have to be a
                multiple of the number of devices.
            shuffle: Whether each epoch uses a new random order. A stream is shuffled in blocks of rows.
            drop_last: Whether to skip the last batch if it is smaller than `batch_size`.
            scale_images: Whether the input, if it is four-dimensional uint8 data (NHWC or NCHW), is converted
                on the device to float NCHW tensors with values from 0 to 1. If other items may be images too,
                pass "all", or a list of the positions or names of the items to convert.
            workers: The number of worker processes that load a Dataset in the background. By default, a slow
                Dataset is loaded ahead if that gives the same batches.
            collate_fn: A function that turns a list of examples into a batch, as in a DataLoader.

        Returns:
            An iterable over the batches of one epoch. Iterate over it again for the next epoch. It supports
            `len()`, and its `state_dict()` and `load_state_dict()` save and restore the position in the
            epoch.

        Raises:
            TypeError: The data is of an unsupported type or has no numeric array, or `collate_fn` was given
                with a tuple or dict of arrays.
            ValueError: The data is empty, its arrays differ in length, or `drop_last` would drop all of it.
                It is also raised if `batch_size` or `workers` is invalid, or if an IterableDataset is
                combined with `workers`. The loop raises it for uint8 data that could be images or masks.

        Example:
            >>> import numpy as np
            >>> from kit.pytorch import Accelerator
            >>> images, labels = np.zeros((5, 28, 28, 1), np.uint8), np.arange(5)
            >>> for x, y in Accelerator().batches((images, labels), 3):
            ...     print(tuple(x.shape), x.dtype, y.tolist())
            (3, 1, 28, 28) torch.float32 [0, 1, 2]
            (2, 1, 28, 28) torch.float32 [3, 4]
        """
        shuffler = self._strategy.randomness.shuffler if shuffle else None
        source = source_of(data, batch_size, shuffler, drop_last, Loading(workers, collate_fn))
        source.scales_images = scale_images
        if isinstance(source, IndexedSource):
            source.settle(self._strategy.backend)
        return Batches(self._strategy.dispatcher, source)

    def shard(self, batch: Any) -> Any:
        """Put a batch that you built yourself on the device.

        Args:
            batch: A global batch, which is a tensor, an array, or any nesting of tuples, lists and dicts of
                them. Under `launch`, every process must pass the same batch. Images are not scaled.

        Returns:
            This process's part of the batch, on the device and with the same structure.
        """
        return self._strategy.dispatcher.deliver(self._layout.cut(batch, self._strategy.group))

    @property
    def batch_rows(self) -> int:
        """The number of examples in the current batch, on all devices together.

        It is 0 before the first batch and after a loop over the batches has finished.
        """
        rows = self._strategy.gatherer.current
        return rows.total if rows else 0

    def autocast(self, enabled: bool = True) -> torch.autocast | _NoAutocast:
        """Return a context manager that runs the forward pass and the loss in the Accelerator's precision.

        Args:
            enabled: Pass False to turn mixed precision off for a block inside another `autocast` block.

        Returns:
            A `torch.autocast` for the device. With fp32 it is a context manager that does nothing.
        """
        return _NO_AUTOCAST if self._dtype is None else torch.autocast(self.device.type, self._dtype, enabled)

    def backward(
        self, loss: torch.Tensor, *, weight: torch.Tensor | float | None = None, **options: Any
    ) -> None:
        """Compute the gradients of a loss. Use this method in place of `loss.backward()`.

        With fp16 it scales the loss, and under `launch` it averages the gradients over all processes. To
        accumulate gradients, call it several times before one `step`.

        Args:
            loss: A scalar tensor that is a mean over the batch.
            weight: The number that a hand-written mean was divided by, if that is not the number of examples,
                such as `mask.sum()`. `launch` needs it to combine the gradients of several processes, and a
                single process does not use it. `cross_entropy` and `nll_loss` need none, even with class
                weights or ignored labels.
            **options: Further arguments for `Tensor.backward`, such as `retain_graph`.

        Raises:
            ValueError: `weight` is a tensor with more than one element.
            KitError: Under `launch`, the processes are at different batches, or their losses have different
                cross-entropy terms.
        """
        if torch.is_tensor(weight) and weight.numel() != 1:
            raise ValueError(
                f"weight must be one number, but it has the shape {tuple(weight.shape)}. Pass its `.sum()`."
            )
        self._strategy.backward(loss, weight, options)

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
            IndexError: On a TPU or XLA, a label or an embedding index was out of range in this step or an
                earlier one.
        """
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm!r}.")
        self._strategy.step(optimizer, clip_norm, closure)

    def unscale(self, optimizer: Optimizer) -> None:
        """Undo fp16 loss scaling, so that you can read or clip the gradients yourself before `step`.

        It is safe to call this method more than once. With other precisions it does nothing.

        Args:
            optimizer: The optimizer whose gradients are unscaled.
        """
        self._strategy.unscale(optimizer)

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
        return self._strategy.compile(function)

    def predict(
        self,
        model: Callable[..., Any],
        inputs: Any,
        batch_size: int = _BATCH_SIZE,
        *,
        scale_images: Scaling = True,
    ) -> Any:
        """Run a model on all inputs, in evaluation mode and without gradients.

        A model that has not been prepared is moved to the device first. Afterwards every layer returns to the
        mode that it had before. A model with float32 weights runs without autocast, because rounding to bf16
        would make many scores equal. Under `launch`, every process must call this method, and each receives
        the complete result.

        Args:
            model: A module, or any function that takes a batch.
            inputs: Anything that `batches` accepts, the result of `batches`, or a DataLoader. If the examples
                include labels, the model receives only the items that it needs.
            batch_size: The global batch size. A DataLoader or the result of `batches` keeps its own batch
                size unless you pass this argument.
            scale_images: Whether uint8 images in arrays and Datasets are scaled as in `batches`. A
                DataLoader's images are scaled only if it was prepared with `scale_images=True`.

        Returns:
            The model's output on the CPU, with one row for each input. The rows are in the order of the data,
            even if a DataLoader shuffles. Floating-point tensors are float32, and an output that is a tuple
            or dict keeps its structure.

        Raises:
            ValueError: The inputs are empty, the batch size is invalid, or the model does not return one row
                for each input.
            TypeError: The inputs are of an unsupported type.

        Example:
            >>> import torch
            >>> from kit.pytorch import Accelerator
            >>> Accelerator().predict(torch.nn.Linear(4, 3), torch.randn(10, 4), batch_size=8).shape
            torch.Size([10, 3])
        """
        with self._evaluating(model):
            return prediction.predict(self._strategy, model, inputs, batch_size, scale_images)

    def generate(self, model: nn.Module, inputs: Any, max_new_tokens: int, **options: Any) -> Any:
        """Generate tokens with a transformers or peft model.

        Use this method in place of `model.generate`, which on a TPU compiles a new program for every token.
        Here the shapes stay fixed, so the number of compiled programs does not grow with the number of
        tokens.

        Args:
            model: A model that has a `generate` method.
            inputs: The output of a tokenizer as PyTorch tensors, or a tensor of token ids.
            max_new_tokens: The maximum number of tokens to generate.
            **options: Further arguments for the model's `generate`, such as `do_sample` or `num_beams`.

        Returns:
            The result of the model's `generate`, on the CPU.

        Raises:
            TypeError: The model has no `generate` method.
            ValueError: On XLA, the inputs contain more than `input_ids` and `attention_mask`, an
                encoder's input is longer than the model allows, or the model uses one of peft's
                prompt-learning methods.
        """
        if not hasattr(model, "generate"):
            raise TypeError("`generate` takes a transformers or peft model that has a `generate` method.")
        inputs = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
        with self._evaluating(model):
            return self._strategy.generate(model, inputs, max_new_tokens, options)

    @contextmanager
    def _evaluating(self, model: Callable[..., Any]) -> Iterator[None]:
        modules = prediction.modules_of(model)
        for module in modules:
            if module not in self._strategy.models:
                self._strategy.prepare_model(module)
        if self._strategy.replicas:
            self._strategy.replicas.align_buffers()
        # Half-precision weights need autocast to work with float32 inputs or layers. On XLA, the kit uses
        # autocast only for bf16.
        dtype = next(filter(None, map(half.half_type, modules)), None)
        has_autocast = dtype is torch.bfloat16 or (dtype is not None and not self._strategy.backend.lazy)
        with (
            evaluating(*(modules if isinstance(model, nn.Module) else self._strategy.models)),
            torch.autocast(self.device.type, dtype) if has_autocast else nullcontext(),
        ):
            yield
        self._strategy.finish()

    def gather(self, rows: Any) -> Any:
        """Collect per-example values, such as predictions or labels, from all processes.

        Under `launch`, every process must call this method. On XLA, call it before you copy a batch's results
        to the CPU, because copying a tensor that is split across the cores compiles a program each time.

        Args:
            rows: A tensor, array or list with one row for each of this process's examples, or a tuple or dict
                of them. Inside the loop over the batches, pass the rows of the current batch. After the loop,
                pass the rows of all its batches, concatenated.

        Returns:
            The rows of all processes. Each example appears once, in the order of the global batches. Tensors
            keep their gradients, so a loss that is computed from the result trains as on one device.

        Raises:
            ValueError: Under `launch`, the number of rows differs from the number of examples that the
                process received.
        """
        return self._strategy.gatherer.gather(rows)

    def mean(self, value: Any, *, weight: torch.Tensor | float | None = None) -> Any:
        """Average a value over the examples of all processes.

        Under `launch`, every process must call this method, and all receive the same result.

        Args:
            value: A mean over this process's part of the current batch, such as the loss. It can also be a
                tensor with one row per example, as for `gather`, or a dict of either kind.
            weight: The number that this process's mean was divided by, as in `backward`. The default is the
                divisor of a cross-entropy that was computed with gradients, and otherwise the process's
                number of examples.

        Returns:
            A detached float32 scalar tensor, or a dict of them if `value` is a dict.

        Raises:
            ValueError: Under `launch`, a tensor is neither a scalar nor has one row per example.
        """
        if isinstance(value, Mapping):
            return {name: self.mean(each, weight=weight) for name, each in value.items()}
        return self._strategy.mean(torch.as_tensor(value), weight)

    def broadcast(self, value: T) -> T:
        """Send a value from the main process to all processes. Under `launch`, every process must call it.

        Args:
            value: Any object that can be pickled. Only the main process's value is used.

        Returns:
            The value that the main process passed.
        """
        return self._strategy.group.broadcast(value)

    def sync(self) -> None:
        """Start the operations that torch_xla or TorchTPU has recorded, without waiting for the results.

        You rarely need this method, because `step` and the batch iterators call it. On other devices it does
        nothing.
        """
        self._strategy.backend.sync()

    def wait(self) -> None:
        """Block until the device has finished all pending work. Call it before you measure time."""
        self._strategy.wait()

    def save(self, value: Any, path: str | os.PathLike[str]) -> None:
        """Save a value to a file that `torch.load` can open on any machine, without the kit or torch_xla.

        Tensors are copied to the CPU, and NumPy values and paths become tensors or plain Python values. The
        file is written atomically, so an interruption never leaves half a file. Under `launch`, only the main
        process writes, and any other process that calls this method waits for the file.

        A whole module can be loaded only with `weights_only=False`. The same is true of other custom objects,
        for which this method gives a warning.

        Args:
            value: What to save, usually a state dict or a dict of state dicts.
            path: The file to write.

        Raises:
            OSError: The file cannot be written.

        Example:
            >>> import torch
            >>> from kit.pytorch import Accelerator
            >>> Accelerator().save(torch.nn.Linear(4, 3).state_dict(), "model.pth")
            >>> list(torch.load("model.pth"))
            ['weight', 'bias']
        """
        self._strategy.save(value, path)

    def resume(self, checkpoints: Checkpoints, /, **parts: Any) -> Run:
        """Load the newest checkpoint, if there is one, and return a run that saves further checkpoints.

        Call this method after `prepare`, and write the training loop with the run's `epochs` and `batches`.
        `Run` has an example.

        Args:
            checkpoints: A `kit.Checkpoints`, which says where and how often to save.
            **parts: The objects that training changes, under names of your choice, such as `model=model,
                optimizer=optimizer, scheduler=scheduler`. Each needs `state_dict()` and `load_state_dict()`.
                Anything else that was prepared before the loop, such as an EMA model, is saved too.

        Returns:
            A `Run` that continues from the checkpoint, or starts at epoch 0 if there is none.

        Raises:
            TypeError: `checkpoints` is not a `kit.Checkpoints`, no part was given, or a part lacks one of the
                two methods.
            KitError: The checkpoint is of another experiment, or another run is using the folder.
        """
        return Run(self._strategy, self.batches, checkpoints, parts)

    def manual_seed(self, seed: int) -> None:
        """Seed torch, the device and the shuffling of `batches` again, for example before the next fold.

        Use this method in place of `torch.manual_seed`, which does not seed dropout on XLA. It does not seed
        Python's or NumPy's generator.

        Args:
            seed: The new seed.
        """
        self._strategy.randomness.seed_torch(int(seed))

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the random generators and of the fp16 loss scaler.

        You need it only if you write checkpoints yourself, because `resume` saves it for you. Under `launch`,
        every process must call this method.

        Returns:
            A dict that you can save with `save` and restore with `load_state_dict`.
        """
        return self._strategy.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the random generators and the fp16 loss scaler.

        Call this method after you have loaded the model and the optimizer, just before training continues.

        Args:
            state: A dict that `state_dict` returned.

        Raises:
            KitError: The dict is not an Accelerator's state, or a newer version of the kit saved it in
                another format.
        """
        self._strategy.load_state_dict(state)

    def profile(self) -> Profile:
        """Find the lines of a training loop that make it slow on a TPU.

        Run a few steps inside `with acc.profile() as report:`, and then print the report. `Profile` has an
        example.

        Returns:
            A `Profile`, which is both the context manager and the report.
        """
        return Profile(self._strategy.backend)


# Its device and its counts differ between the sessions of a run.
attributes_of.register(Accelerator, lambda acc: dict(acc._strategy.asked))
