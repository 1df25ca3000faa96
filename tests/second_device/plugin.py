"""Register the second device with torch, and count what a program does with it."""

import functools
import os
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch

_native, _libraries = torch.ops.second_device, []


class Counts(NamedTuple):
    reads: int  # Values that came back to the host, including the size of a result such as `nonzero`'s.
    blocking_uploads: int  # Copies to the device without `non_blocking`. On CUDA, each waits for the GPU.
    waits: int  # Calls of `synchronize`.
    last_waited: int  # The index of the device that the last of those waited for.
    cuts: int  # The graphs that TorchTPU would have started.
    longest_graph: int  # The most operations in one of them.
    graphs: int  # The different graphs, each of which TorchTPU would compile.
    bytes: int
    peak_bytes: int


def counts():
    return Counts(*_native.counts())


@contextmanager
def counting():
    """Yield an object that afterwards holds how much each of the `Counts` has grown in the block."""
    _native.reset_peaks()
    before, grown = counts(), SimpleNamespace()
    yield grown
    vars(grown).update(
        {name: now - then for name, now, then in zip(Counts._fields, counts(), before, strict=True)}
    )


def _generator(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _native.generator(torch.accelerator.current_device_index() if index is None else index)


def _device_module(name, count):
    """Return `torch.gpu` with CUDA's functions, or `torch.tpu` with the public ones of TorchTPU 0.3."""
    module = ModuleType(f"torch.{name}")
    properties = SimpleNamespace(name="a stand-in on the CPU", major=7, minor=5)  # A T4's capability.
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: count,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
        get_device_properties=lambda device=None: properties,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed=lambda seed: _generator().manual_seed(seed),
        manual_seed_all=lambda seed: [_generator(index).manual_seed(seed) for index in range(count)],
        get_rng_state=lambda device=None: _generator(device).get_state(),
        set_rng_state=lambda state, device=None: _generator(device).set_state(state),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: nullcontext(),
        current_stream=torch.accelerator.current_stream,
    )
    if name == "tpu":
        module._get_cache_misses = lambda: counts().graphs
    return module


def _register(name, key, kernel):
    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl(name, kernel, key)


def _with_casts(operation, choose, *args, **options):
    def is_eligible(value):
        is_float = torch.is_tensor(value) and value.is_floating_point() and value.dtype is not torch.float64
        return is_float and not value.is_cpu

    def cast(value):
        if isinstance(value, list | tuple):
            return [*map(cast, value)]
        return value.to(dtype) if is_eligible(value) else value

    dtype = choose([value.dtype for value in args if is_eligible(value)])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operation(*cast(args), **options)


def _add_autocast(name):
    """Cast the same operations as CUDA does. torch ships their lists in a header."""

    def refuse(*_):
        raise RuntimeError("binary_cross_entropy is unsafe to autocast.")

    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()
    for policy, choose in {
        "LOWER_PRECISION_FP": lambda _: torch.get_autocast_dtype(name),
        "FP32": lambda _: torch.float32,
        "FP32_SET_OPT_DTYPE": lambda _: torch.float32,
        "PROMOTE": lambda dtypes: functools.reduce(torch.promote_types, dtypes or [torch.float32]),
    }.items():
        listed = re.search(rf"#define AT_FORALL_{policy}\(_\)((?:.*\\\n)*.*)", header)[1]
        for function, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            operation = getattr(getattr(torch.ops.aten, function), overload or "default")
            _register(operation, "AutocastPrivateUse1", functools.partial(_with_casts, operation, choose))
    if name == "gpu":
        _register("binary_cross_entropy", "AutocastPrivateUse1", refuse)


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, update, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    new = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return new + update * (state - new), inputs


class _CrossEntropy(torch.autograd.Function):
    """TorchTPU's cross-entropy is one opaque node of the autograd graph."""

    @staticmethod
    def forward(context, scores, *others):
        with torch.enable_grad():
            context.scores, context.others = scores.detach().requires_grad_(), len(others)
            context.loss = torch.ops.aten.cross_entropy_loss.default.decompose(context.scores, *others)
        return context.loss.detach()

    @staticmethod
    def backward(context, gradient):
        return *torch.autograd.grad(context.loss, context.scores, gradient), *[None] * context.others


def load():
    name, count, library = os.environ["SECOND_DEVICE"].split(":", 2)
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, _device_module(name, int(count)))
    torch.ops.load_library(library)
    _add_autocast(name)
    # Recurrent layers use these on a device, and the CPU has no kernels for them.
    _register("_thnn_fused_lstm_cell", "AutogradPrivateUse1", _lstm_cell)
    _register("_thnn_fused_gru_cell", "AutogradPrivateUse1", _gru_cell)
    torch._C._accelerator_isAllocatorInitialized = lambda: False  # There is no cache to empty.
    torch.distributed.Backend.default_device_backend_map[name] = "gloo"
    torch.distributed.Backend.backend_capability["gloo"].append(name)
    if name == "tpu":
        _native.skip_bounds_checks()
        _register("cross_entropy_loss", "AutogradPrivateUse1", _CrossEntropy.apply)
