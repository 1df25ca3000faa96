"""Calls around the training loop: seeds, memory, options, summaries and plots."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.dataflow import Kind, Kinds
from kit.port.gpu.analysis import GpuProgram
from kit.port.libraries import DATA_LOADERS
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    is_name,
    is_print,
    label,
    method,
    name_matches,
    only_target,
    receiver,
    string,
)

_NEEDLESS = ("empty_cache", "set_device", "ipc_collect", "init")
_REPORTS = r"memory|mem_get_info|current_device|get_device_(properties|capability)"
_SEEDS = ("torch.manual_seed", "torch.random.manual_seed")
_CUDA_SEEDS = ("torch.cuda.manual_seed", "torch.cuda.manual_seed_all", "torch.cuda.random.manual_seed")


@rule("calls such as empty_cache and synchronize are removed, replaced, or run only on a GPU")
def rewrite_housekeeping(program: GpuProgram) -> None:
    acc, edit = program.acc, program.edit
    answers = {"synchronize": f"{acc}.wait()", "device_count": f"{acc}.device_count"}
    for node, name in program.uses_under("torch.cuda", "torch.accelerator"):
        call, name = program.call_of(node), name.rpartition(".")[2]
        if call is None:
            continue
        statement = program.statement(call)
        if name in _NEEDLESS and program.is_statement(call):
            edit.remove(statement)
        elif program.is_cuda_only_branch(call) and name != "synchronize":
            continue
        elif name in answers:
            edit.replace(call, answers[name])
        elif name == "get_device_name":
            edit.replace(call, f"str({acc})")
        elif name == "current_device" and _is_device_argument(program, call):
            edit.replace(call, f"{acc}.device")
        elif _only_reports(program, call, name) and edit.has_own_line(statement):
            edit.replace(statement, f'if {acc}.device.type == "cuda": ', statement)
    for call in program.methods("pin_memory"):
        if not call.args and not program.is_cuda_only_branch(call):
            edit.replace(call, receiver(call))


def _is_device_argument(program: GpuProgram, call: cst.Call) -> bool:
    taker = program.passed_to(call)
    is_moved_to = taker is not None and label(taker.func) == "to"
    return is_moved_to or label(only_target(program.parents[call])) == "device"


def _only_reports(program: GpuProgram, call: cst.Call, name: str) -> bool:
    is_idle = is_print(program.statement(call)) or program.is_statement(call)
    return is_idle and bool(re.search(_REPORTS, name))


@rule("seeds are also set for XLA's random generator, which torch.manual_seed does not do")
def rewrite_seeding(program: GpuProgram) -> None:
    seeds_all = program.calls(*_SEEDS)
    for call in seeds_all:
        seed = argument(call, 0, "seed")
        # If the call is not a statement, the program uses the generator that it returns.
        if seed and program.is_statement(call) and not _is_for_workers(program, call):
            program.edit.replace(call, f"{program.acc}.manual_seed(", seed, ")")
    for call in program.calls(*_CUDA_SEEDS) if seeds_all or program.acc_calls("manual_seed") else ():
        if program.is_statement(call):
            program.edit.remove(program.parents[call])


def _is_for_workers(program: GpuProgram, call: cst.Call) -> bool:
    """Whether this runs in a DataLoader worker, which must not touch the device."""
    function = program.enclosing(call, cst.FunctionDef)
    return function is not None and name_matches(
        function.name, "worker|__getitem__|__iter__|__call__|collate"
    )


# On XLA it raises "Cannot set version_counter for inference tensor":
# https://github.com/cambrian-mllm/cambrian/issues/76
@rule("inference_mode, which fails on XLA, becomes no_grad")
def rewrite_inference_mode(program: GpuProgram) -> None:
    torch = program.module_name("torch")
    for node in program.uses("torch.inference_mode") if torch else ():
        call = program.call_of(node)
        if call is None:
            program.edit.replace(node, f"{torch}.no_grad")
        elif all(is_name(given.value, "True") for given in call.args):
            program.edit.replace(call, f"{torch}.no_grad()")


@rule("pinned memory, fused optimizers and torch.compile are switched off where they do not work")
def rewrite_gpu_options(program: GpuProgram) -> None:
    optimizers = program.calls("torch.optim.Adam", "torch.optim.AdamW", "torch.optim.SGD")
    for calls, option in ((program.calls(*DATA_LOADERS), "pin_memory"), (optimizers, "fused")):
        for call in calls:
            if is_name(argument(call, None, option), "True"):
                program.edit.set_argument(call, None, option, f'{program.acc}.device.type == "cuda"')
    for entry in program.every(cst.DictElement):
        if string(entry.key) == "pin_memory" and is_name(entry.value, "True"):
            program.edit.replace(entry.value, f'{program.acc}.device.type == "cuda"')
    for call in program.calls("torch.compile"):
        if not argument(call, None, "disable", "backend"):
            program.edit.set_argument(call, None, "disable", f'{program.acc}.device.type in ("xla", "tpu")')


@rule("a summary of the layers uses a copy of the model on the CPU, since its library cannot use a TPU")
def rewrite_summaries(program: GpuProgram) -> None:
    """The libraries that print a model's layers know only CUDA and the CPU.

    Without CUDA, torchsummary passes CPU inputs to the model, and torchinfo moves the model to the CPU:
    https://github.com/sksq96/pytorch-summary/blob/master/torchsummary/torchsummary.py
    https://github.com/TylerYep/torchinfo/blob/main/torchinfo/torchinfo.py
    """
    for call in program.calls("torchsummary.summary", "torchinfo.summary"):
        model, makes_inputs = argument(call, 0, "model"), argument(call, 1, "input_size")
        if model and makes_inputs and method(model) != "cpu" and (copy := program.name_above("copy", call)):
            program.edit.replace(model, f"{copy}.deepcopy(", model, ").cpu()")
            position = 3 if program.callee(call) == "torchsummary.summary" else 8
            program.edit.set_argument(call, position, "device", '"cpu"')


@rule("accuracies are stored as numbers, since matplotlib cannot plot tensors on a device")
def rewrite_plotted(program: GpuProgram) -> None:
    """Follow `correct.double() / count`, where `correct` is a running sum, into a list that is plotted."""
    plotted = {program.text(given.value) for call in program.methods("plot") for given in call.args}

    def recognise(node: Node) -> Kind | None:
        return Kind.BATCH if _is_accuracy(program, node) else None  # Here, BATCH stands for such a tensor.

    kinds = Kinds(program, recognise)
    for call in program.methods("append") if plotted else ():
        value = argument(call, 0)
        if value and program.text(receiver(call)) in plotted and kinds(value) is Kind.BATCH:
            program.edit.wrap(value, "float")


def _is_accuracy(program: GpuProgram, node: Node) -> bool:
    if not (isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Divide)):
        return False
    if not (isinstance(node.left, cst.Call) and method(node.left) in ("double", "float")):
        return False
    total = receiver(node.left)
    return isinstance(total, cst.Name) and program.variable(total) in program.updated


def check(program: GpuProgram) -> None:
    for node in program.uses("torch.inference_mode"):
        program.todo(node, "inference-mode", "This fails on XLA. Use `torch.no_grad()`.")
    for call in program.calls("torch.set_default_device"):
        program.warn(
            call,
            "default-device",
            "Loaders and samplers then make their tensors on the "
            "device too, which fails or is slow. Pass `device=` where it is needed instead.",
        )
