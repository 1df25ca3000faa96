"""The torch_xla back end, which records operations lazily and uses all cores from one process (SPMD).

Import torch_xla through this module, which sets its variables first. That does not start the XLA runtime.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from kit._lines import warn
from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.backend import Backend
from kit.runtime import xnnpack
from kit.runtime.tpu import find_tpu

if find_tpu() is None:
    os.environ.setdefault("PJRT_DEVICE", "CPU")
# Without this, XLA logs the same deprecation notice whenever it compiles for several cores.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

try:
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics
    import torch_xla.distributed.spmd as spmd
    import torch_xla.runtime as xr
except ImportError as error:
    raise KitError(
        f"torch_xla cannot be imported ({error}). The usual cause is that its version differs from torch's. "
        'Run `kit.doctor()` to check the versions, and `kit.setup("torch")` to fix them.'
    ) from error

native = torch_xla._XLAC
_TILES = re.compile(r"\{devices=\[([\d,]+)\](.*)\}")
# On a CPU, the new fusion emitters in torch_xla 2.9 double the time of a compile and of a step with dropout.
_OLDER_CPU_LOOPS = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=1"
_uploads = 0


class Counters(NamedTuple):
    compiles: int
    executions: int
    waits: int


def _samples(name: str) -> int:
    data = metrics.metric_data(name)
    return data[0] if data else 0


def _seconds(name: str) -> float:
    data = metrics.metric_data(name)
    return data[1] / 1e9 if data else 0.0


def _tensors_made() -> int:
    """Count the tensors that may have traced something, which an upload has not."""
    return (metrics.counter_value("CreateXlaTensor") or 0) - _uploads


def count_upload() -> None:
    global _uploads
    _uploads += 1


def counters() -> Counters:
    """Return how often this process has compiled, run a program and read from the device."""
    executions = _samples("ExecuteTime") + _samples("ExecuteReplicatedTime")
    return Counters(_samples("CompileTime"), executions, _samples("TransferFromDeviceTime"))


def is_pending(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Return for each tensor whether it has only been traced, and not computed yet."""
    return native._check_tensor_need_materialization(list(tensors))


def fetch(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy tensors to the CPU, waiting for the device once instead of once per tensor. Ties are kept."""
    axes = [split_axis(tensor) for tensor in tensors]
    if any(is_pending(_chosen(tensors, axes, split=True))):
        _sync()
        axes = [split_axis(tensor) for tensor in tensors]
    # Clone the results, because torch_xla may return its own cached CPU copy. See `FetchTensors` in
    # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/csrc/xla_graph_executor.cpp
    whole = iter(native._xla_get_cpu_tensors(_chosen(tensors, axes, split=False)))
    copies = []
    tied: dict[Any, torch.Tensor] = {}
    for tensor, axis in zip(tensors, axes, strict=True):
        copy = next(whole).detach().clone() if axis is None else _joined(tensor, axis)
        # Tied weights share all their memory. So do a square matrix and its transpose, hence the comparison.
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            first = tied.setdefault(private.view_of(tensor), copy)
            copy = first if first is not copy and torch.equal(first, copy) else copy
        copies.append(copy)
    return copies


def _chosen(tensors: list[torch.Tensor], axes: list[int | None], split: bool) -> list[torch.Tensor]:
    return [tensor for tensor, axis in zip(tensors, axes, strict=True) if (axis is not None) == split]


def _joined(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """Copy the shards of a split tensor to the CPU and concatenate them there.

    torch_xla would instead compile a program for each tensor to gather it. See `ReplicateShardedData` in
    https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/csrc/runtime/pjrt_computation_client.cpp
    """
    xm.wait_device_ops()
    shards = [shard for shard, _ in native._get_local_shards([tensor])[0]]
    return torch.cat(shards, axis).narrow(axis, 0, tensor.shape[axis]).contiguous()


def _sync() -> None:
    # A sync also advances the seed. Restore it, so that dropout masks do not depend on when a run logs or
    # saves. See `MarkStep` in
    # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/csrc/xla_graph_executor.cpp
    seed = xm.get_rng_state()
    torch_xla.sync()
    xm.set_rng_state(seed)


@functools.cache
def _mesh() -> Any:
    return spmd.get_1d_mesh()


def core_count() -> int:
    return xr.global_runtime_device_count() if xr.is_spmd() else 1


def split_axis(tensor: torch.Tensor) -> int | None:
    """Return the axis along which the tensor is split across all cores in their order, or None."""
    if tensor.device.type != "xla" or not (tiles := _TILES.match(native._get_xla_sharding_spec(tensor))):
        return None
    counts, order = [int(count) for count in tiles[1].split(",")], tiles[2]
    in_turn = order in (f"<=[{max(counts)}]", ",".join(map(str, range(max(counts)))))
    return counts.index(max(counts)) if in_turn else None


def split(tensor: torch.Tensor, axis: int | None) -> None:
    """Split a tensor along `axis` unless it is already split. With None, every core holds a full copy."""
    if "devices" not in native._get_xla_sharding_spec(tensor):
        axes = tuple(0 if each == axis else None for each in range(tensor.ndim))
        # The public `mark_sharding` imports jax, which takes seconds and draws from NumPy's generator:
        # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/distributed/spmd/xla_sharding.py
        native._xla_mark_sharding(tensor, _mesh().get_op_sharding(axes))


def keep_rows_split(tensor: torch.Tensor | None) -> None:
    """Keep an activation and its gradient split along the batch axis.

    Without this annotation, the partitioner may gather the whole batch on every core.
    """
    if (
        tensor is not None
        and tensor.device.type == "xla"
        and tensor.ndim > 1
        and 1 < core_count() <= len(tensor)
    ):
        split(tensor, 0)
        if tensor.requires_grad:
            tensor.register_hook(keep_rows_split)


def _claim_cores() -> int:
    """Turn SPMD on if there are several cores and XLA is still unused. Return the number of usable cores."""
    cores: int = xr.global_runtime_device_count()
    if cores == 1 or xr.is_spmd():
        return cores
    if native._xla_get_spmd_config_is_locked():
        # `use_spmd` would accept the late switch, but the process then crashes a few steps into training:
        # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/runtime.py
        warn(
            f"TRAINING ON 1 OF {cores} CORES: XLA was used before the Accelerator was created. To use them "
            "all, restart the kernel and create the Accelerator before any other use of an XLA device.",
            RuntimeWarning,
        )
        return 1
    xr.use_spmd()
    return cores


class XlaBackend(Backend):
    lazy = True
    kind = "xla"
    places_from_threads = True

    def __init__(self) -> None:
        if os.environ.get("PJRT_DEVICE") == "CPU" and xnnpack.is_faulty("torch_xla"):
            with xnnpack.switched_off(_OLDER_CPU_LOOPS):
                xr.global_runtime_device_count()  # This call starts XLA, which reads its flags only once.
        if xr.process_count() > 1:
            raise KitError(
                "The Accelerator uses every XLA core from one process, so it cannot run under "
                "`torch_xla.launch` or `launch_per_core`. Use `kit.pytorch.launch(train)`."
            )
        self.cores = _claim_cores()
        # If a backward pass ran on the CPU before XLA started, autograd has no thread for the XLA device and
        # fails an internal assertion: https://github.com/pytorch/xla/issues/4174
        torch.autograd.set_multithreading_enabled(False)
        self.device: torch.device = torch_xla.device()
        self.accelerated: bool = xr.device_type() != "CPU"
        if find_tpu() and not self.accelerated:
            warn(
                "XLA runs on the CPU although this machine has a TPU. Run `kit.doctor()` to see the cause "
                "and the fix.",
            )
        self._mesh = _mesh() if self.cores > 1 else None
        self._by_rank: dict[int, Any] = {}
        self._synced_at = -1
        self.is_tracing = False  # While a step is recorded, a sync would split it into two programs.

    def hardware(self) -> str:
        tpu = find_tpu()
        return f"TPU {tpu.generation}" if tpu and self.accelerated else f"XLA on the {xr.device_type()}"

    def best_precision(self) -> str:
        return "bf16" if self.accelerated else "fp32"

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._mesh is None or not tensor.is_cpu or not tensor.ndim or not tensor.numel():
            return tensor.to(self.device)
        # A ShardingSpec applies only to tensors of its own rank. Tensors of other ranks would be copied in
        # full to every core. See `can_apply` in
        # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/distributed/spmd/xla_sharding.py
        if tensor.ndim not in self._by_rank:
            self._by_rank[tensor.ndim] = spmd.ShardingSpec(self._mesh, (0, *[None] * (tensor.ndim - 1)))
        plain = tensor.as_subclass(torch.Tensor).contiguous()
        placed: torch.Tensor = xm.send_cpu_data_to_device(plain, self.device, self._by_rank[tensor.ndim])[0]
        return placed

    def replicate(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy that every core holds in full. Reading a split tensor would compile every time."""
        if self._mesh is None or tensor.is_cpu or not tensor.ndim:
            return tensor
        # Make a new tensor, because the sharding of a tensor that is already split cannot be changed.
        split(whole := torch.cat([tensor]), None)
        return whole

    def lay_out(self, model: torch.nn.Module) -> None:
        """Mark weights and buffers that have no sharding yet as replicated.

        Otherwise the first step would mark them, and the second step would compile again.
        """
        for tensor in (*model.parameters(), *model.buffers()) if self._mesh else ():
            if not native._get_xla_sharding_spec(tensor):
                split(tensor, None)

    def tune(self, optimizer: Optimizer) -> None:
        """Turn off the optimizer's `fused` option, which a checkpoint from a GPU may have set.

        torch has no fused optimizer kernels for XLA, whose compiler fuses operations anyway. See
        `_get_fused_kernels_supported_devices` in
        https://github.com/pytorch/pytorch/blob/v2.9.0/torch/utils/_foreach_utils.py
        """
        for group in optimizer.param_groups:
            if group.get("fused"):
                group["fused"] = None
                for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
                    if "step" in state:
                        state["step"] = state["step"].cpu()

    def sync(self) -> None:
        if self.is_tracing:
            return
        _sync()
        self.note_synced()

    def note_synced(self) -> None:
        """Tell `sync_if_traced` that no tensor so far needs a sync."""
        self._synced_at = _tensors_made()

    def sync_if_traced(self) -> None:
        """Sync only if tensors were created since the last sync, because a sync visits every live tensor."""
        if _tensors_made() != self._synced_at:
            self.sync()

    @contextmanager
    def tracing_nothing(self) -> Iterator[None]:
        """Tell `sync_if_traced` that the tensors created in this block need no sync."""
        before = _tensors_made()
        yield
        self._synced_at += _tensors_made() - before

    def wait(self) -> None:
        self.sync()
        xm.wait_device_ops()

    def seed(self, seed: int) -> None:
        self.set_rng_state(seed)

    def get_rng_state(self) -> Any:
        return xm.get_rng_state()

    def set_rng_state(self, state: Any) -> None:
        xm.set_rng_state(state)

    def compiles(self) -> int:
        return metrics.counter_value("UncachedCompile") or 0

    @staticmethod
    def seconds_spent() -> tuple[float, float]:
        """Return the total seconds that this process has spent compiling and running programs."""
        return _seconds("CompileTime"), _seconds("ExecuteTime") + _seconds("ExecuteReplicatedTime")

    @staticmethod
    def fallbacks() -> dict[str, int]:
        """Return how often each operation that XLA does not implement has run on the CPU instead."""
        return {name: metrics.counter_value(name) for name in metrics.executed_fallback_ops()}


def fork_per_core(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    if native._xla_runtime_is_initialized() or xr.is_spmd():
        raise KitError(
            "This process has already used XLA, so new processes cannot open the TPU's cores. Restart the "
            "kernel and use XLA only inside the launched function, or use `kit.pytorch.launch(train)`, "
            "which does not have this restriction."
        )
    # Kaggle sets these variables for a single process. Every child would inherit the same values and fail to
    # initialise the TPU: https://github.com/huggingface/transformers/issues/28204
    for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"):
        os.environ.pop(name, None)
    # Fork, because a spawned child cannot import a function that was defined in a notebook cell.
    torch_xla.launch(function, args=args, start_method="fork")
