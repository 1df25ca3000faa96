"""Report whatever still names CUDA."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from kit.port.gpu.analysis import GpuProgram, gpu_expressions, own_trainer
from kit.port.program import Level, Program
from kit.port.syntax import Node, argument, integer, is_print, name_matches, string, words

_HARMLESS = re.compile(
    r"torch\.(backends\.cud|version\.cuda|cuda\.(is_available|device_count|empty_cache|(random\.)?manual_seed"
    r"|(max_)?memory_(allocated|reserved|cached)|OutOfMemoryError|amp\.custom_))"
)
_GPU_LIBRARIES = (
    *("apex", "bitsandbytes", "cudf", "cuml", "cupy", "deepspeed", "flash_attn", "numba.cuda", "nvidia"),
    *("pycuda", "pynvml", "tensorrt", "torch.utils.cpp_extension", "triton", "xformers"),
)
_DISTRIBUTED = ("torch.distributed.init_process_group", "torch.nn.parallel.DistributedDataParallel")


def check(program: GpuProgram) -> None:
    acc = program.acc
    for node, message in cuda_uses(program):
        if program.enclosing(node, cst.Comparison) and f"{acc} device type" in words(
            program.parents[program.parents[node]]
        ):
            continue  # This is the test that the message below recommends.
        name = program.qualified(node)
        if program.is_cuda_only_branch(node) or _HARMLESS.match(name) or _is_only_compared(program, node):
            program.note(node, "gpu-only", "This matters on a GPU only, and does no harm elsewhere.")
        else:
            program.todo(
                node,
                "cuda",
                f'{message} Use `{acc}.device`, or put it under `if {acc}.device.type == "cuda":`.',
            )
    for entry in program.imported(*_GPU_LIBRARIES):
        level: Level = "warning" if program.enclosing(entry.node, cst.Try) else "todo"
        program.report(
            entry.node,
            level,
            "gpu-library",
            f"{entry.full} needs an NVIDIA GPU. Replace it with plain PyTorch.",
        )
    for node in program.uses(*_DISTRIBUTED, "torch.multiprocessing.spawn"):
        is_optional = any("__name__" not in words(test) for test, _ in program.conditions(node))
        program.report(
            node,
            "warning" if is_optional else "todo",
            "distributed",
            "The ported program is one process that uses every TPU core. Do not take this path; for several "
            "GPUs, move the training into a function and give it to `kit.pytorch.launch`.",
        )
    for node in program.every(cst.SimpleString):
        if string(node) == "CUDA_VISIBLE_DEVICES":
            program.note(node, "gpu-only", "This has an effect only on a GPU, and only before the set-up.")
        elif re.search(
            r"(?m)^\s*device\s*[:=]\s*['\"]?cuda", string(node) or ""
        ) and not program.is_statement(node):
            program.note(node, "gpu-only", "This text names a device, but the Accelerator's is used instead.")
    for statement, text in program.magics():
        if re.search(r"nvidia-smi|nvcc", text):
            program.note(statement, "gpu-only", "Without a GPU this prints an error, and the run goes on.")
        elif re.search(r"^%.*(\.cuda\b|['\"]cuda)", text):
            program.todo(statement, "cuda", f"Code inside a magic is not rewritten. Use `{acc}.device`.")


def cuda_uses(program: Program) -> Iterator[tuple[Node, str]]:
    """Yield each node that needs CUDA, with a message that says why."""
    packages = ("torch.cuda", "torch.backends.cudnn", "torch.backends.cuda", "torch.version.cuda")
    for node, name in program.uses_under(*packages):
        yield node, f"{name} needs a CUDA device."
    for call in program.methods("cuda"):
        if not program.callee(call):
            yield call, "`.cuda` needs a CUDA device."
    for spelling in gpu_expressions(program):
        yield spelling, "This names a CUDA device."
    for node in program.every(cst.SimpleString):
        if (string(node) or "").startswith("torch.cuda."):
            yield node, "This names a CUDA tensor type."
    for call in program.methods("to"):
        device = argument(call, 0, "device")
        if integer(device) is not None or name_matches(device, r"(^|_)(rank|gpu|gpu_id)$"):
            yield call, "PyTorch reads a number as the index of a CUDA device."


def _is_only_compared(program: Program, node: Node) -> bool:
    call = program.passed_to(node)
    is_listed = isinstance(program.parents[node], cst.Element) and "add_argument" in words(
        program.statement(node)
    )
    is_shown = call and is_print(program.parents[call]) and isinstance(node, cst.SimpleString | cst.IfExp)
    return bool(is_listed or is_shown) or isinstance(
        program.parents[node], cst.Comparison | cst.ComparisonTarget
    )


def check_unported(program: Program) -> None:
    """Say why PyTorch code was left as it is."""
    if library := own_trainer(program):
        program.todo(
            library,
            "own-trainer",
            "This library chooses the device and runs the loop itself, so nothing was "
            "rewritten. Turn on its own TPU support, or write the loop with the Accelerator.",
        )
    elif not program.uses("kit"):
        for call in program.methods("backward")[:1]:
            program.todo(
                call,
                "cpu-only",
                "This program never moves its model to a device, so it trains on the CPU. "
                'Move the model and each batch with `.to("cuda")`, and port it again.',
            )
    for node, message in cuda_uses(program):
        program.todo(node, "cuda", f"{message} It was left because the program was not ported.")
