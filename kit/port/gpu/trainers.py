"""Programs that leave their loop to a Trainer."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.common.imports import move_imports
from kit.port.gpu.analysis import AVAILABLE, TRANSFORMERS_TRAINER, GpuProgram
from kit.port.names import Import
from kit.port.program import rule
from kit.port.syntax import argument, dotted, has_star, is_name, joined, only_target

# pytorch-trainer has a module for each class. In `kit.trainer`, the package above it has the class.
_ONE_CLASS_MODULE = re.compile(
    r"(?<=\.iterators)\.\w+_iterator\b|(?<=\.updaters)\.standard_updater\b|(?<=\.triggers)\.\w+_trigger\b"
    r"|(?<=\.training)\.util\b|(?<=\.extensions)\.(util|evaluator|fail_on_nonnumber|micro_average"
    r"|progress_bar|value_observation|\w+_shift|\w+_report)\b"
)


def _current(name: str) -> str:
    name = re.sub(r"^pytorch_trainer\b", "kit.trainer", name)
    return _ONE_CLASS_MODULE.sub("", name) if name.startswith("kit.trainer.") else name


@rule("pytorch_trainer becomes kit.trainer, on the Accelerator's device")
def rewrite_pytorch_trainer(program: GpuProgram) -> None:
    def new_name(entry: Import) -> str:
        name = _current(entry.meaning if entry.name == "pytorch_trainer" else entry.full)
        is_unused = not program.is_used(entry.name, program.variable_of(entry))
        return "" if name == "kit.trainer.dataset.convert._call_converter" and is_unused else name

    move_imports(program, new_name)
    for statement, module in program.star_imports:
        if isinstance(statement, cst.ImportFrom) and statement.module and _current(module) != module:
            program.edit.replace(statement.module, _current(module))
    for name, nodes in program.references.items():
        is_module = _current(name) == _current(name.rpartition(".")[0])
        for node in nodes if _current(name).startswith("kit.trainer.") else ():
            call = program.call_of(node)
            if is_module and isinstance(node, cst.Attribute):
                program.edit.replace(node, node.value)
            elif name.endswith("._call_converter") and call and (converter := argument(call, 0)):
                given = joined([each.value for each in call.args[1:]])[1:]
                program.edit.replace(call, *program.edit.operand(converter), "(", *given, ")")
    for kind, position in (("StandardUpdater", 4), ("Evaluator", 3)):
        for call in _calls_of(program, re.compile(rf"pytorch_trainer\..*\.{kind}$")):
            own = program.kinds.definition(call.func)
            inits = program.fields["__init__"].values() if own else []
            has_signature = not any(program.enclosing(init, cst.ClassDef) is own for init in inits)
            if argument(call, None, "device") or (has_signature and not has_star(call)):
                program.edit.set_argument(
                    call, position if has_signature else None, "device", f"{program.acc}.device"
                )


@rule("a transformers.Trainer is prepared, so that it splits each batch over all cores")
def rewrite_transformers_trainer(program: GpuProgram) -> None:
    for call in transformers_trainers(program):
        statement = program.parents[call]
        if name := dotted(only_target(statement)):
            following = (getattr(each, "value", None) for each in program.siblings(statement, 1))
            prepared = [
                each for each in following if type(each) is cst.Call and program.is_acc(each, "prepare")
            ]
            if not any(dotted(given.value) == name for each in prepared for given in each.args):
                program.edit.insert(statement, f"{name} = {program.acc}.prepare({name})", after=True)
        elif not program.is_acc(program.passed_to(call), "prepare"):
            program.prepare(call)
    for call in program.calls("transformers.TrainingArguments", "transformers.Seq2SeqTrainingArguments"):
        # With fp16 on a TPU, accelerate raises while the Trainer is being created, before `prepare`.
        half, on_gpu = argument(call, None, "fp16"), f'{program.acc}.device.type == "cuda"'
        if half and (is_name(half, "True") or program.callee(half) in AVAILABLE):
            program.edit.replace(half, on_gpu)
        elif half and not is_name(half, "False") and on_gpu not in program.text(half):
            program.edit.replace(half, f"{on_gpu} and ", *program.edit.operand(half))


def note_resume(program: GpuProgram) -> None:
    if not any(argument(call, None, "checkpoints") for call in program.acc_calls("prepare")):
        for call in transformers_trainers(program)[:1]:
            program.note(
                call,
                "resume",
                'To resume after the session is cut off, add `checkpoints=kit.Checkpoints.named("NAME")` to '
                f"the `{program.acc}.prepare` of this trainer. See docs/pretrained.md.",
            )


def transformers_trainers(program: GpuProgram) -> list[cst.Call]:
    return _calls_of(program, TRANSFORMERS_TRAINER)


def updaters(program: GpuProgram) -> list[cst.Call]:
    return _calls_of(program, re.compile(r"kit\.trainer\..*\.StandardUpdater$"))


def _calls_of(program: GpuProgram, pattern: re.Pattern[str]) -> list[cst.Call]:
    """The calls of the classes whose names match, and of the program's subclasses of them."""
    own = {each for each in program.every(cst.ClassDef) if any(map(pattern.match, program.bases_of(each)))}
    calls = program.every(cst.Call) if own else ()
    return [
        *program.calls_like(pattern),
        *(call for call in calls if program.kinds.definition(call.func) in own),
    ]
