"""Access to torch's private API, and a check that it still exists when an Accelerator is created.

`kit.pytorch.xla` uses private names directly, because each torch_xla release requires one version of
torch.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint as checkpointing
from torch import nn

from kit._lines import warn

_NAMES = (
    "torch:_foreach_mul_",
    "torch:Tensor._base",
    "torch:_C._storage_Use_Count",
    "torch:UntypedStorage._cdata",
    "torch.cpu:_is_avx512_bf16_supported",
    "torch.utils._pytree:SUPPORTED_NODES",
    "torch.utils._pytree:_get_node_type",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch._subclasses.fake_tensor:FakeTensorMode",
    "torch._subclasses.fake_tensor:DataDependentOutputException",
    "torch._subclasses.fake_tensor:DynamicOutputShapeException",
)
_SAVED_BY_LOSS = ("target", "weight", "ignore_index", "reduction")

find: Callable[[str], Any] = functools.cache(pkgutil.resolve_name)


def missing() -> list[str]:
    absent = []
    for name in _NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            absent.append(name)
    with torch.inference_mode(False), torch.device("cpu"):
        table, index = torch.zeros(1, 1, requires_grad=True), torch.zeros(1, dtype=torch.long)
        owners = [
            (nn.Module(), ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")),
            (torch.utils.data.DataLoader([0]), ("_iterator",)),  # type: ignore[arg-type]
            (
                F.nll_loss(table, index).grad_fn,
                ["_input_metadata", "_sequence_nr", *(f"_saved_{name}" for name in _SAVED_BY_LOSS)],
            ),
        ]
    return absent + [
        f"{type(each).__name__}.{n}" for each, names in owners for n in names if not hasattr(each, n)
    ]


@functools.cache
def warn_if_changed() -> None:
    if names := missing():
        warn(
            f"torch {torch.__version__} lacks {', '.join(names)}, so parts of the kit will fail. "
            "Update the kit, or choose a runtime with torch 2.8 to 2.14.",
            RuntimeWarning,
        )


def pytree_node(value: Any) -> Any:
    """Return torch's pytree entry for this type of container, or None if the type is not registered."""
    pytree = find("torch.utils._pytree")
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tensors that are the same view of the same memory."""
    place = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride())
    return *place, tensor.dtype, tensor.is_conj()


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the module's own parameters and buffers by name, without those of its children.

    The public methods are not used, because a module may override them, and because they skip a tensor that
    is registered under two names.
    """
    both = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def children(module: nn.Module) -> dict[str, Any]:
    """Return the module's children by name. `named_children` skips a layer that is used twice."""
    return dict(module._modules)


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def uncompiled(model: Any) -> Any:
    """Return the original module if `torch.compile` has wrapped it, and otherwise the model itself."""
    return getattr(model, "_orig_mod", model)


def saved_by(node: Any) -> list[Any]:
    """Return what a cross-entropy's autograd node saved, in the order of `_SAVED_BY_LOSS`."""
    return [getattr(node, f"_saved_{name}") for name in _SAVED_BY_LOSS]


def output_rank(node: Any) -> int:
    """Return the most dimensions that a result of an autograd node's operation has."""
    return max((len(each.shape) for each in node._input_metadata), default=0)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def forget_workers(loader: Any) -> None:
    vars(loader)["_iterator"] = None


def note_step(optimizer: Any) -> None:
    """Mark the optimizer as having stepped, so that its scheduler does not warn about the order of calls.

    See `_opt_called` in https://github.com/pytorch/pytorch/blob/v2.9.0/torch/optim/lr_scheduler.py
    """
    optimizer._opt_called = True


def allow_scaling_on_device(optimizer: Any) -> None:
    """Tell `GradScaler.step` whether the optimizer can skip an overflow itself, without waiting for the GPU.

    torch sets this flag only in the constructor, although added or loaded groups may not be fused:
    https://github.com/pytorch/pytorch/blob/v2.9.0/torch/amp/grad_scaler.py
    """
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        optimizer._step_supports_amp_scaling = all(group["fused"] for group in optimizer.param_groups)


def torchtpu_compiles(tpu: Any) -> int:
    """Return how many graphs TorchTPU has compiled, or 0 if a later release has no such counter."""
    return int(tpu._get_cache_misses()) if hasattr(tpu, "_get_cache_misses") else 0


def users_of(storage: torch.UntypedStorage) -> int:
    """Return how many tensors and storage objects share this memory."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def cpu_has_bf16() -> bool:
    # Other CPUs emulate bf16, which is several times slower than fp32.
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def fake_tensors() -> Any:
    return find("torch._subclasses.fake_tensor")


def dispatch_mode() -> Any:
    return find("torch.utils._python_dispatch:TorchDispatchMode")


def avoid_reentrant_checkpoints() -> None:
    """Run every reentrant checkpoint as a non-reentrant one, which computes the same gradients.

    The reentrant form runs a nested backward pass, which hides parameters from DistributedDataParallel when
    it searches for unused ones. See the note on `use_reentrant` in that class's docstring:
    https://github.com/pytorch/pytorch/blob/v2.9.0/torch/nn/parallel/distributed.py
    """
    reentrant = checkpointing.CheckpointFunction

    def apply(cls: Any, *args: Any) -> Any:
        if cls is not reentrant:
            return super(reentrant, cls).apply(*args)
        function, preserves_rng, *inputs = args
        return checkpointing.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserves_rng, determinism_check="none"
        )

    reentrant.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
