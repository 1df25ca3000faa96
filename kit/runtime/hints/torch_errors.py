"""Mistakes with tensors, devices, loaders and checkpoints in PyTorch."""

from kit.runtime.hints.hint import Hint

_ON_DEVICE = r"[\w.]{0,20}(cuda|mps|xla)"

ERRORS = (
    Hint(
        "backward-before-xla",
        r"INTERNAL ASSERT FAILED.{0,200}autograd/engine\.cpp",
        "A `backward()` ran before the XLA runtime started, so autograd has no thread for the XLA device.",
        "Call `torch.autograd.set_multithreading_enabled(False)`, or restart and create the `Accelerator` "
        "first.",
    ),
    Hint(
        "inference-mode",
        r"Cannot set version_counter for inference tensor",
        "`torch.inference_mode()` does not work on XLA.",
        "Use `torch.no_grad()`.",
    ),
    Hint(
        "bf16-to-numpy",
        r"unsupported ScalarType BFloat16",
        "NumPy has no bfloat16, which is what autocast returns.",
        "Convert first: `tensor.float().cpu().numpy()`.",
    ),
    Hint(
        "device-to-numpy",
        r"can't convert \w+(:\d+)? device type tensor to numpy",
        "NumPy can read only tensors that are on the CPU.",
        "Use `tensor.detach().cpu().numpy()`.",
    ),
    Hint(
        "xla-checkpoint",
        r"Could not run 'aten::[\w.]+' with arguments from the '(Autograd)?XLA\w*' backend"
        r"|not linked with support for xla devices",
        "XLA tensors are being created where torch_xla is not loaded, usually from a checkpoint saved on "
        "a TPU.",
        "Where it was trained, save CPU tensors with `acc.save` or `xm.save`; load those, then move the "
        "model.",
    ),
    Hint(
        "map-location",
        r"don't know how to restore data location|Attempting to deserialize object on (a )?\w+ device",
        "`torch.load` cannot put tensors on the device that the file or `map_location` names.",
        'Load with `map_location="cpu"`, then move the model.',
    ),
    Hint(
        "mixed-devices",
        r"Expected all tensors to be on the same device|is not an XLA tensor|Expected XLA tensor"
        r"|Tensor (on|for) .{0,60}is (not )?on .{0,60}(expected|device)"
        # With the same device on both sides, this message is about dtypes.
        rf"|Input type \({_ON_DEVICE}[\w.]*\) and (weight|bias) type \((?!{_ON_DEVICE})"
        rf"|Input type \((?!{_ON_DEVICE})[\w.]*\) and (weight|bias) type \({_ON_DEVICE}"
        r"|Expected object of (backend|device type) \w+ but got"
        r"|Placeholder storage has not been allocated on MPS"
        r"|indices should be either on cpu or on the same device",
        "One operation got tensors on different devices.",
        "Move the model and every input to one device. For a tensor the result must be assigned: "
        "`x = x.to(device)`. Make new tensors with `device=x.device`, and keep a module's in "
        "`register_buffer`.",
    ),
    Hint(
        "shuffle-beside-sampler",
        r"sampler option is mutually exclusive with (batch_size, )?shuffle",
        "A DataLoader takes its order from the sampler, so it refuses `shuffle=True` beside one.",
        "Remove `shuffle=True` and let the sampler shuffle. Or drop the sampler: `acc.prepare(loader)` "
        "shards and reshuffles for you.",
    ),
    Hint(
        "device-memory",
        r"(CUDA|MPS backend) out of memory|RESOURCE_EXHAUSTED.{0,300}(memory|allocat|hbm)",
        "The accelerator's memory is full.",
        "Lower the batch size, evaluate under `torch.no_grad()`, and do not keep losses that carry their "
        "graph.",
    ),
)
