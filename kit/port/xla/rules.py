"""The set-up and the rules for old torch_xla code."""

from __future__ import annotations

import libcst as cst

from kit.port.common.shell import environment_settings
from kit.port.edits import Part
from kit.port.libraries import XLA_NAMES
from kit.port.program import Program, aliased, rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    has_star,
    integer,
    is_name,
    method,
    only_target,
    receiver,
    string,
)
from kit.runtime.removed import BF16_VARIABLES, XM, XR

SPAWN = "torch_xla.distributed.xla_multiprocessing.spawn"
LAUNCH = "torch_xla.launch"
PARALLEL_LOADER = "torch_xla.distributed.parallel_loader"
DATA_PARALLEL = "torch_xla.distributed.data_parallel.DataParallel"
# Only the functions have a status.
MOVED_FUNCTIONS = {name: old.new for name, old in XLA_NAMES.items() if old.new and old.status}
MOVED_MODULES = {name: old.new for name, old in XLA_NAMES.items() if old.new and not old.status}
GONE = {name: old.fix for name, old in XLA_NAMES.items() if old.fix}
_SERIALIZATION = "torch_xla.utils.serialization"
_TRAINING_ARGUMENTS = ("transformers.TrainingArguments", "transformers.Seq2SeqTrainingArguments")


class XlaProgram(Program):
    def set_up(self) -> list[str]:
        if self.uses("kit.setup"):
            return []
        _, lines = self.kit_lines("torch")
        os = self.module_name("os") or self.free_name("os")
        settings = []
        if self.uses(SPAWN, LAUNCH):
            settings += ["# Kaggle sets these for one process, and each core's process would inherit them."]
            settings += [
                f'{os}.environ.pop("{name}", None)' for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")
            ]
        if self.imported("transformers"):
            # `from_pretrained` turns them on, and `PreTrainedModel.train` then rejects an XLA device:
            # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py
            settings += ["# transformers would look for optimized kernels, and there are none for XLA."]
            settings += [f'{os}.environ["USE_HUB_KERNELS"] = "NO"']
        return [f"import {aliased('os', os)}", "", *lines, *settings] if settings else lines


def applies(program: Program) -> bool:
    uses_xla = any(program.call_of(node) for node, _ in program.uses_under("torch_xla", "torch_xla_py"))
    return uses_xla and not program.uses("kit.pytorch.Accelerator")


@rule("torch_xla modules that have moved are imported from where they are now")
def rewrite_modules(program: XlaProgram) -> None:
    for entry in program.imported(*MOVED_MODULES):
        statement = program.parents[entry.node]
        module = statement.module if isinstance(statement, cst.ImportFrom) else entry.node.name
        keeps_its_name = module is not entry.node.name or entry.node.asname or entry.name == "torch_xla"
        if module and dotted(module) in MOVED_MODULES and keeps_its_name:
            program.edit.replace(module, MOVED_MODULES[dotted(module)])
            for node in program.every(cst.SimpleString) if "pjrt_backend" in entry.full else ():
                if string(node) == "pjrt://":
                    program.edit.replace(node, node.value.replace("pjrt", "xla"))


@rule("removed and deprecated torch_xla functions get their current names")
def rewrite_renames(program: XlaProgram) -> None:
    for old, successor in MOVED_FUNCTIONS.items():
        module, _, new = successor.rpartition(".")
        for node in program.uses(old):
            call = program.call_of(node)
            # A core's number is left: XRT counted the TPU cores from 1.
            if new == "device" and (not call or argument(call, 0, "n")):
                continue
            # These are called without arguments today; the old ones took only a default value.
            bare_call = call if module == XR or new == "device" else None
            if name := program.name_for(module, node):
                program.edit.replace(bare_call or node, f"{name}.{new}()" if bare_call else f"{name}.{new}")
    for call in program.calls("torch.set_default_tensor_type"):
        kind = argument(call, 0)
        if "torch.FloatTensor" in (string(kind), program.qualified(kind)) and program.is_statement(call):
            program.edit.remove(program.parents[call])


@rule("xmp.spawn, which now refuses nprocs=8, becomes torch_xla.launch on all available cores")
def rewrite_spawn(program: XlaProgram) -> None:
    for call in program.calls(SPAWN):
        function, arguments = argument(call, 0, "fn"), argument(call, 1, "args")
        count, start = argument(call, 2, "nprocs"), argument(call, 5, "start_method")
        is_plain = not argument(call, 3, "join") and not has_star(call)
        if not (function and is_plain and (name := program.name_for("torch_xla", call))):
            continue
        parts: list[Part] = [f"{name}.launch(", function]
        if arguments:
            parts += [", args=", arguments]
        if start or program.is_notebook:
            # A spawned process cannot find a function that was defined in a cell.
            parts += [", start_method=", start or '"fork"']
        if integer(count) == 1:
            parts += [", debug_single_process=True"]
        elif count and integer(count) is None and not is_name(count, "None"):
            parts += [", debug_single_process=", *program.edit.operand(count), " == 1"]
        program.edit.replace(call, *parts, ")")


@rule("ParallelLoader(...).per_device_loader(...) becomes MpDeviceLoader")
def rewrite_device_loader(program: XlaProgram) -> None:
    # The old object is an iterator and the new one is not.
    if program.methods("next") or any(_is_bare_next(call) for call in program.every(cst.Call)):
        return
    old = {
        call
        for call in program.calls(f"{PARALLEL_LOADER}.ParallelLoader")
        if _only_device(call) and len(call.args) == 2
    }
    for call in sorted(old, key=program.order.__getitem__):
        target = only_target(program.parents[call])
        variable = program.variable(target) if isinstance(target, cst.Name) else None
        uses = [program.method_on(node) for node in (variable.reads if variable else [call])]
        is_all_old = variable is None or all(value in old for value, _ in variable.bindings)
        if not (is_all_old and all(method(use) == "per_device_loader" for use in uses)):
            continue
        if (name := program.name_for(PARALLEL_LOADER, call)) and (device := _only_device(call)):
            program.edit.replace(call, f"{name}.MpDeviceLoader(", call.args[0].value, ", ", device, ")")
            for use in filter(None, uses):
                program.edit.replace(use, receiver(use))


def _is_bare_next(call: cst.Call) -> bool:
    return is_name(call.func, "next") and isinstance(argument(call, 0), cst.Name | cst.Attribute)


def _only_device(call: cst.Call) -> Node | None:
    devices = argument(call, 1, "devices")
    return devices.elements[0].value if isinstance(devices, cst.List) and len(devices.elements) == 1 else None


@rule("torch_xla.utils.serialization is replaced by xm.save and torch.load")
def rewrite_serialization(program: XlaProgram) -> None:
    saves, loads = program.calls(f"{_SERIALIZATION}.save"), program.calls(f"{_SERIALIZATION}.load")
    torch = program.module_name("torch")
    has_keywords = any(given.keyword for call in saves + loads for given in call.args[:2])
    # A program that only loads reads files in the old layout.
    if not saves or (loads and not torch) or has_keywords:
        return
    for call in saves:
        if name := program.name_for(XM, call):
            program.edit.replace(call.func, f"{name}.save")
    for call in loads:
        program.edit.replace(call.func, f"{torch}.load")


@rule("loops under torch_xla's DataParallel count their batches themselves, as its loader no longer does")
def rewrite_data_parallel(program: XlaProgram) -> None:
    targets = [only_target(program.parents[call]) for call in program.calls(DATA_PARALLEL)]
    names = [target for target in targets if isinstance(target, cst.Name)]
    runs = [program.call_of(read) for name in names for read in program.variable(name).reads]
    for given in [argument(run, 0) for run in runs if run]:
        for function in program.variable(given).values() if isinstance(given, cst.Name) else ():
            if isinstance(function, cst.FunctionDef) and len(function.params.params) == 4:
                for loader in program.variable(function.params.params[1].name).reads:
                    if _expects_numbers(program.parents[loader]):
                        program.edit.wrap(loader, "enumerate")


def _expects_numbers(loop: cst.CSTNode) -> bool:
    """`for step, (inputs, labels) in loader`."""
    if not (isinstance(loop, cst.For) and isinstance(loop.target, cst.Tuple)):
        return False
    return [type(element.value) for element in loop.target.elements] == [cst.Name, cst.Tuple]


@rule(
    "XLA_USE_BF16, which rounds even weights and running sums, is dropped; for bf16 put the forward pass "
    'under torch.autocast("xla", dtype=torch.bfloat16)'
)
def rewrite_bf16(program: XlaProgram) -> None:
    for statement, name, _ in environment_settings(program):
        if name in BF16_VARIABLES:
            program.edit.remove(statement)


@rule("the Trainer of transformers gets plain AdamW, because its default, fused AdamW, fails on XLA")
def rewrite_trainer(program: XlaProgram) -> None:
    """The Trainer of transformers has new defaults that do not work for old torch_xla programs.

    See `optim` and `remove_unused_columns` in
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/training_args.py.
    """
    for call in program.calls(*_TRAINING_ARGUMENTS):
        if not argument(call, None, "optim") and not has_star(call):
            program.edit.set_argument(call, None, "optim", '"adamw_torch"')
