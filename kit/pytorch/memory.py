"""Estimate whether a training step fits in an accelerator's memory, by running it on fake tensors."""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.batching.calling import Caller, loss_of
from kit.pytorch.batching.convert import scale_image
from kit.pytorch.batching.rows import Layout, count_rows
from kit.pytorch.modes import training
from kit.pytorch.moving import parameters_of
from kit.pytorch.nested import from_numpy, map_leaves, map_tensors, tensors_in
from kit.pytorch.pretrained import half
from kit.pytorch.randomness import undisturbed
from kit.runtime.choice import require_precision

_GIB = 2**30
_LEAST_ROWS = 2  # BatchNorm cannot train on a batch of one example.
# For each machine: the number of devices, and the usable GiB on each. The driver or the runtime takes the
# rest of the memory.
_MACHINES = {"T4": (1, 14.5), "2 × T4": (2, 14.5), "TPU v5e-1": (1, 15.0), "TPU v5e-8": (8, 15.0)}


class Need(NamedTuple):
    """The bytes that one device holds when the step's memory use is highest."""

    weights: float
    gradients: float
    optimizer: float
    activations: float


@dataclass(frozen=True)
class Fit:
    """The estimate for one machine. `FitReport` describes the fields."""

    need: Need
    sharded: Need
    room: float
    advice: str

    @property
    def fits(self) -> bool:
        return sum(self.need) <= self.room


class FitReport(dict[str, Fit]):
    """The result of `check_fit`, which is a dict from a machine's name to the estimate for that machine.

    The keys are "T4", "2 × T4", "TPU v5e-1" and "TPU v5e-8". Print the report to see a table in GiB. The
    attributes below belong to each of its values.

    Attributes:
        need: The bytes needed on one device if every device holds the whole model. It is a named tuple of
            `weights`, `gradients`, `optimizer` and `activations`.
        sharded: The same four numbers with `shard_weights=True`.
        room: The usable bytes on one device.
        fits: Whether the step fits without sharding.
        advice: A sentence that says either that the step fits, or what to change.

    Example:
        >>> import torch
        >>> from kit.pytorch import check_fit
        >>> model = torch.nn.Linear(1000, 1000, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> report = check_fit(model, optimizer, torch.ones(8, 1000), lambda x: model(x).mean())
        >>> fit = report["TPU v5e-8"]
        >>> fit.fits, fit.need.weights, fit.sharded.weights
        (True, 4000000, 500000.0)
    """

    def __repr__(self) -> str:
        lines = ["Estimated GiB on each device:"]
        lines.append(f"{'':<10}{''.join(f'{name:>12}' for name in (*Need._fields, 'total', 'available'))}")
        for name, fit in self.items():
            sizes = "".join(f"{size / _GIB:>12.2f}" for size in (*fit.need, sum(fit.need), fit.room))
            lines.append(f"{name:<10}{sizes}  {fit.advice}")
        return "\n".join(lines)


class _Timeline(private.dispatch_mode()):  # type: ignore[misc]
    """Records when each tensor storage is allocated and when it is freed."""

    def __init__(self, existing: Any) -> None:
        super().__init__()
        # Each event is a storage's number and the bytes allocated, which are negative when it is freed.
        self.events: list[tuple[int, int]] = []
        self.numbers = {id(tensor.untyped_storage()): -1 for tensor in tensors_in(existing)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in self.numbers:
                self.numbers[id(storage)] = number = len(self.events)
                self.events.append((number, storage.nbytes()))
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return result

    def _free(self, key: int, size: int) -> None:
        self.events.append((self.numbers.pop(key), -size))

    def peak(self, gradients: set[int], their_share: float) -> float:
        held = peak = 0.0
        for number, size in self.events:
            held += size * (their_share if number in gradients else 1)
            peak = max(peak, held)
        return peak


class _Step(nn.Module):
    """The forward and backward pass as one module, so that `functional_call` covers both.

    The backward pass needs the fake weights too, because gradient checkpointing runs the layers again.
    """

    def __init__(self, model: nn.Module, loss_func: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model, self._call, self._dtype = model, Caller(loss_func or model), dtype
        self.saved: set[int] = set()  # The storages that autograd saved for the backward pass.

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved.add(id(tensor.untyped_storage()))
        return tensor.detach()

    def forward(self, batch: Any) -> None:
        # Count the full attention matrix, because XLA and some GPU kernels store it in memory.
        with sdpa_kernel(SDPBackend.MATH):
            with (
                torch.autocast("cpu", self._dtype, enabled=self._dtype is not None),
                saved_tensors_hooks(self._note, lambda each: each),
            ):
                loss = loss_of(self._call(batch))
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise TypeError(
                    "The model did not return a scalar loss for this batch. Pass a function that computes "
                    "the loss, such as `loss_func=lambda x, y: F.cross_entropy(model(x), y)`."
                )
            loss.backward()


def _state_per_byte(optimizer: torch.optim.Optimizer) -> float:
    """Measure the bytes of optimizer state per byte of weights, with one step on a small matrix."""
    weight = nn.Parameter(torch.ones(256, 256))
    taken = inspect.signature(type(optimizer)).parameters.keys() - {"fused", "capturable"}
    twin = type(optimizer)([weight], **{k: v for k, v in optimizer.defaults.items() if k in taken})
    weight.grad = torch.ones_like(weight)
    twin.step(lambda: 0.0)
    return sum(tensor.nbytes for tensor in tensors_in(twin.state[weight])) / weight.nbytes


def _needs(step: _Step, optimizer: Any, batch: Any, devices: int, has_buckets: bool) -> tuple[Need, Need]:
    """Return the memory that one device needs, first without and then with sharded weights."""
    optimized = set(map(id, parameters_of(optimizer)))
    types = {id(each): half.stored_type(each, trains, step._dtype) for each, trains in half.tensors_of(step)}
    named = dict((*step.named_parameters(), *step.named_buffers()))
    with private.fake_tensors().FakeTensorMode(allow_non_fake_inputs=True):
        empty = {
            name: torch.empty(each.shape, dtype=types[id(each)], requires_grad=each.requires_grad)
            for name, each in named.items()
        }
        step.saved.clear()
        with _Timeline(empty) as timeline:
            inputs = map_tensors(lambda each: scale_image(torch.empty(each.shape, dtype=each.dtype)), batch)
            torch.func.functional_call(step, empty, (inputs,))
    gradients = [each.grad for each in empty.values() if each.grad is not None]
    numbers = {timeline.numbers[id(each.untyped_storage())] for each in gradients}
    weights, gradient_bytes = (sum(each.nbytes for each in part) for part in (empty.values(), gradients))
    state = _state_per_byte(optimizer) * sum(
        empty[name].nbytes for name in named if id(named[name]) in optimized
    )
    activations = timeline.peak(numbers, 1) - gradient_bytes
    if has_buckets:
        # DDP's buckets hold the gradients throughout the step, and each new gradient is copied into them.
        activations = timeline.peak(numbers, 0) + max((each.nbytes for each in gradients), default=0)
    whole = Need(weights, gradient_bytes, state, activations)
    if devices == 1:
        return whole, whole
    # The current layer and the next one are gathered in full. So are the weights that XLA keeps for the
    # backward pass.
    gathered = 2 * max(each.nbytes for each in empty.values())
    gathered += sum(each.nbytes for each in empty.values() if id(each.untyped_storage()) in step.saved)
    activations = timeline.peak(numbers, 1 / devices) - gradient_bytes / devices + gathered
    return whole, Need(weights / devices, gradient_bytes / devices, state / devices, activations)


def _advice(needs: Callable[[int], tuple[Need, Need]], rows: int, devices: int, room: float) -> str:
    """Say that the step fits, or name the first fix that helps. `rows` is the batch size per device."""
    need, sharded = needs(rows)
    if sum(need) <= room:
        return "It fits."
    if sum(sharded) <= room:
        return "It fits with shard_weights=True."
    also = " Use shard_weights=True as well." * (devices > 1)
    spare, least = room - sum(sharded[:3]), sum(needs(_LEAST_ROWS)[1])
    part = (room - least) / (sum(sharded) - least) if least <= room else None
    most_rows = 0 if part is None else int(_LEAST_ROWS + part * (rows - _LEAST_ROWS)) * devices
    if most_rows:
        return (
            "Turn gradient checkpointing on, or use gradient accumulation and accumulate batches of about "
            f"{most_rows} examples.{also}"
        )
    if spare > 0:
        return f"Turn gradient checkpointing on, and if that is not enough, use shorter inputs.{also}"
    if sharded.gradients > sharded.weights / 2 and sharded.weights / 2 < room:
        return (
            f"Train fewer weights, for example with LoRA, and load the frozen ones in half precision.{also}"
        )
    return "The weights are too large. Choose a smaller model, or a machine with more devices."


def check_fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Any,
    loss_func: Callable[..., Any] | None = None,
    *,
    precision: str = "auto",
) -> FitReport:
    """Estimate whether a training step fits in the memory of Colab's and Kaggle's accelerators.

    The step runs on tensors that have shapes but no values. It therefore needs no accelerator and does not
    change the model, which may even be on the `meta` device. The estimate leaves out a TPU's padding of
    arrays and a GPU's memory fragmentation.

    Args:
        model: The model to train.
        optimizer: The model's optimizer, which determines the size of the optimizer state.
        batch: Your largest global batch. A tuple is passed as positional arguments, and a dict as keyword
            arguments.
        loss_func: A function that takes the batch and returns the loss. Without it, the model receives the
            batch and must return the loss, or an output with a `loss` field.
        precision: The precision that the Accelerator will use. "auto", "bf16" and "fp16" are estimated as
            16-bit mixed precision, and "fp32" as full precision.

    Returns:
        A `FitReport` with the memory needed on each machine, and advice if the step does not fit.

    Raises:
        ValueError: The precision is unknown.
        TypeError: The step does not return a scalar loss.
        KitError: The step depends on the values of tensors, for example through `.item()` or boolean
            indexing.

    Example:
        >>> import torch
        >>> from kit.pytorch import check_fit
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device="meta") for _ in range(20)))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> report = check_fit(model, optimizer, torch.ones(64, 8192), lambda x: model(x).mean())
        >>> report["T4"].fits
        False
        >>> report["TPU v5e-8"].advice
        'It fits with shard_weights=True.'
    """
    require_precision(precision)
    step = _Step(model, loss_func, None if precision == "fp32" else torch.bfloat16)
    batch = map_leaves(from_numpy, tuple(batch) if isinstance(batch, list) else batch)
    rows, report, fake_tensor = count_rows(batch), FitReport(), private.fake_tensors()

    @functools.cache
    def needs(devices: int, has_buckets: bool, share: int) -> tuple[Need, Need]:
        part = Layout().select(batch, rows, slice(max(share, _LEAST_ROWS)))
        return _needs(step, optimizer, part, devices, has_buckets)

    try:
        with undisturbed(), training(model), torch.enable_grad():
            for name, (devices, gib) in _MACHINES.items():
                here = functools.partial(needs, devices, devices > 1 and "TPU" not in name)
                share, room = math.ceil(rows / devices), gib * _GIB
                report[name] = Fit(*here(share), room, _advice(here, share, devices, room))
    except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException) as error:
        raise KitError(
            f"The step depends on the values of its tensors ({error}), so its memory cannot be estimated "
            "from their shapes. Remove `.item()` and boolean indexing from the function that you pass."
        ) from error
    return report
