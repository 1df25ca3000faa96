"""What is left to do by hand in torch_xla code."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.dataflow import Kind, Kinds
from kit.port.gpu.check_leftovers import cuda_uses
from kit.port.syntax import (
    Node,
    argument,
    find,
    is_name,
    is_under,
    label,
    method,
    name_matches,
    only_target,
    receiver,
    string,
    words,
)
from kit.port.xla.rules import (
    DATA_PARALLEL,
    GONE,
    LAUNCH,
    MOVED_FUNCTIONS,
    PARALLEL_LOADER,
    SPAWN,
    XlaProgram,
)
from kit.runtime.removed import BF16_VARIABLES, XM, XR

_TRAINERS = ("transformers.Trainer", "transformers.Seq2SeqTrainer")
_METRIC = r"(?i)(^|[_ ])(acc|accuracy|auc|score|f1|metric|val(id)?_loss)($|[_ ])"
_COLLECTIVES = tuple(f"{XM}.{name}" for name in ("mesh_reduce", "all_reduce", "all_gather"))


def check_names(program: XlaProgram) -> None:
    """Report names that today's torch_xla lacks, and the GPU half of a program written for both."""
    for gone, fix in GONE.items():
        imports = [(entry.node, entry.full) for entry in program.imported(gone)]
        for node, name in (*imports, *program.uses_under(gone)):
            hint = f"Use `{MOVED_FUNCTIONS[name]}()`." if name in MOVED_FUNCTIONS else fix
            program.todo(node, "removed", f"{name} is gone in torch_xla 2.9. {hint}")
    for node, _ in program.uses_under("torch_xla._XLAC"):
        program.warn(
            node,
            "private",
            "This is private to torch_xla, and changes without notice. Remove it; "
            "reports are in `torch_xla.debug.metrics`.",
        )
    for node in program.uses(SPAWN):
        program.todo(
            node, "spawn", "Use `torch_xla.launch(function, args=...)`: `nprocs` may only be 1 or None."
        )
    for node in program.uses(DATA_PARALLEL):
        program.todo(
            node,
            "data-parallel",
            "Threads no longer reach the cores of a TPU, so this works on one device only. "
            "Move the loop into a function of the core's index, and give that to `torch_xla.launch`.",
        )
    for call in program.calls(f"{XM}.xla_device"):
        program.todo(
            call,
            "core-number",
            "Cores are now counted from 0, and a launched process sees only its own. "
            "Use `torch_xla.device()`.",
        )
    for node in program.every(cst.SimpleString):
        if string(node) in BF16_VARIABLES:
            program.warn(
                node, "bf16", 'This rounds tensors that still say float32. Use `torch.autocast("xla")`.'
            )
        elif _is_switch(program, node):
            program.todo(
                node,
                "switch",
                "This switch turns the TPU code off, so a TPU runtime would train on its CPU. "
                "Set it to the TPU.",
            )
    for node, message in cuda_uses(program):
        is_harmless = is_under(
            program.qualified(node), "torch.backends", "torch.cuda.manual_seed", "torch.cuda.manual_seed_all"
        )
        program.report(
            node,
            "note" if is_harmless else "warning",
            "gpu-half",
            f"{message} The GPU half of a program "
            "written for both is left as it is; the TPU path must not depend on it.",
        )
    for entry in program.imported("torch_xla")[:1]:
        program.note(
            entry.node,
            "torch-xla",
            "This needs a runtime with torch_xla, such as Kaggle's TPU. Where TorchTPU has "
            "replaced it, use `kit.pytorch.Accelerator`, which runs on both.",
        )


def _is_switch(program: XlaProgram, node: cst.SimpleString) -> bool:
    is_setting = name_matches(only_target(program.parents[node]), "^(device|accelerator)$")
    return is_setting and string(node) in ("GPU", "gpu", "CPU") and not any(program.conditions(node))


def check_cores(program: XlaProgram) -> None:
    """Report what goes wrong when each core has its own process, and say how to resume."""
    if not any(program.uses_under(PARALLEL_LOADER, DATA_PARALLEL, "torch_xla.sync", "torch_xla.step")):
        for call in program.calls(f"{XM}.optimizer_step"):
            if not is_name(argument(call, 1, "barrier"), "True"):
                program.warn(
                    call,
                    "no-barrier",
                    "Nothing ends the step, so XLA compiles an ever longer graph. Add `barrier=True`.",
                )
    for call in (program.calls(f"{XM}.optimizer_step") or program.methods("backward"))[:1]:
        program.note(
            call,
            "resume",
            "To resume after the session is cut off, save the epoch's number and the `state_dict()` of the "
            "model, optimizer and scheduler with `xm.save` after each epoch, on every core. Load that file "
            "before the loop if it exists. With `kit.pytorch.Accelerator`, `acc.resume` does this for you, "
            "even in the middle of an epoch. See docs/checkpoints.md.",
        )
    launches = program.calls(LAUNCH)
    if not launches:
        return
    for call in program.calls("torch_xla.device", f"{XR}.world_size", f"{XR}.global_ordinal"):
        is_in_parent = not program.enclosing(call, cst.FunctionDef, cst.Lambda)
        if is_in_parent and program.order[call] < program.order[launches[-1]]:
            program.todo(
                call,
                "early-device",
                "This starts XLA in the parent process, and `launch` then refuses to run. "
                "Move it into the launched function.",
            )
    for call in launches[:1]:
        program.note(
            call, "one-chip", "On a TPU with one chip, such as Colab's, pass `debug_single_process=True`."
        )
    if not program.uses(*_COLLECTIVES):
        _check_metrics(program)


def _launched(program: XlaProgram) -> set[Node]:
    """The functions that the launched ones lead to."""
    pending: list[Node | None] = [argument(call, 0, "fn") for call in program.calls(LAUNCH)]
    found: set[Node] = set()
    seen = set()
    for name in pending:
        if isinstance(name, cst.Name) and (variable := program.variable(name)) not in seen:
            seen.add(variable)
            for definition, _ in variable.bindings:
                if isinstance(definition, cst.FunctionDef | cst.ClassDef):
                    found.add(definition)
                    pending += [call.func for call in find(definition, cst.Call)]
    return found


def _check_metrics(program: XlaProgram) -> None:
    launched = _launched(program)
    for assign in program.every(cst.Assign):
        value = assign.value
        is_computed = isinstance(value, cst.Call | cst.BinaryOperation) and "inf" not in words(value)
        is_metric = is_computed and name_matches(only_target(assign), _METRIC)
        if is_metric and launched.intersection(program.ancestors(assign)):
            program.warn(
                assign,
                "per-core-metric",
                "Each core computes this from its own batches. Add up the sums and "
                "counts with `xm.mesh_reduce` before dividing.",
            )
    for call in program.calls(f"{XM}.save", f"{XM}.rendezvous"):
        if any(re.search(_METRIC, words(test)) for test, _ in program.conditions(call)):
            program.warn(
                call,
                "per-core-branch",
                "The cores can disagree about the test above, so the wrong model is "
                "saved or some cores wait for ever. Reduce the metric with `xm.mesh_reduce` first.",
            )


def check_loads(program: XlaProgram) -> None:
    """Report files that the program saves and that plain `torch.load` has refused since PyTorch 2.6.

    See "torch.load with weights_only=True" in https://docs.pytorch.org/docs/2.9/notes/serialization.html.
    """
    owners = (receiver(call) for call in program.methods("parameters", "state_dict"))
    models = {program.variable(owner) for owner in owners if isinstance(owner, cst.Name)}

    def recognise(node: Node) -> Kind | Node | None:
        if isinstance(node, cst.Call) and method(node) in ("map", "filter", "shuffle"):
            return receiver(node)
        is_model = isinstance(node, cst.Name) and program.variable(node) in models
        is_data = program.callee(node).startswith(("numpy.", "datasets.")) or method(node) == "numpy"
        return Kind.MODEL if is_model or is_data else None  # Here, MODEL stands for all that is refused.

    kinds, refused = Kinds(program, recognise), set()
    for call in program.calls(f"{XM}.save", "torch.save"):
        saved, path = argument(call, 0, "data", "obj"), argument(call, 1, "file_or_path", "f")
        parts = [saved, *(element.value for element in getattr(saved, "elements", ()))]
        if path and any(kinds(part) is Kind.MODEL for part in parts):
            refused.add(program.text(path))
    for call in program.calls("torch.load"):
        path = argument(call, 0, "f")
        if path and program.text(path) in refused and not argument(call, None, "weights_only"):
            program.todo(
                call,
                "load",
                "The program saves a whole model, a dataset or a NumPy value in this file, and `torch.load` "
                "has refused those since PyTorch 2.6. Save only `state_dict()` and tensors, or add "
                "`weights_only=False`, which lets the file run code.",
            )


def check_trainer(program: XlaProgram) -> None:
    trainers = program.calls(*_TRAINERS)
    if not trainers:
        return
    settings = {label(given.keyword) for given in program.every(cst.Arg)}
    settings |= {string(entry.key) or "" for entry in program.every(cst.DictElement)}
    settings |= {name for name, field in program.fields.items() if field.bindings}
    for call in trainers:
        if not settings & {"optim", "optimizers"}:
            program.todo(
                call,
                "fused-optimizer",
                'The default optimizer fails on XLA. Set `optim` to "adamw_torch" in the training arguments.',
            )
        collator = argument(call, None, "data_collator")
        maker = collator.func if isinstance(collator, cst.Call) else collator
        is_own = isinstance(maker, cst.Name) and any(
            isinstance(value, cst.ClassDef | cst.FunctionDef) for value in program.values_of(maker)
        )
        if is_own and "remove_unused_columns" not in settings:
            program.warn(
                call,
                "unused-columns",
                "The Trainer now drops columns that the model does not take. If your collator needs one, "
                "training ends at step 0 without an error. Set `remove_unused_columns` to False.",
            )
