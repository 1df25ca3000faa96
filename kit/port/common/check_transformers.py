"""Report parts of the early Trainer of transformers that version 5 does not have.

See https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py.
"""

from __future__ import annotations

import libcst as cst

from kit.port.libraries import ARGUMENTS
from kit.port.program import Program
from kit.port.syntax import Node, argument, label, string

_OLD_LABELS = ("lm_labels", "masked_lm_labels")


def check(program: Program) -> None:
    if not program.imported("transformers"):
        return
    for own in program.every(cst.ClassDef):
        if any(program.qualified(base.value) == "transformers.DataCollator" for base in own.bases):
            program.todo(
                own,
                "removed",
                "`DataCollator` is no longer a class. Remove it, and rename `collate_batch` to `__call__`.",
            )
    for call in program.methods("train"):
        if argument(call, None, "model_path"):
            program.todo(call, "removed", "Pass `resume_from_checkpoint` instead of `model_path`.")
    parameters = {parameter.name.value for parameter in program.every(cst.Param)}
    given: list[tuple[Node, str]] = [(node, label(node.keyword)) for node in program.every(cst.Arg)]
    keys = [(node, string(node.key) or "") for node in program.every(cst.DictElement)]
    # A dict's keys are sure to become the model's arguments only if a Trainer passes them.
    for node, name in (*given, *(keys if program.uses("transformers.Trainer") else ())):
        if name in _OLD_LABELS and name not in parameters:
            program.todo(node, "removed", f"The models of transformers take `labels` instead of `{name}`.")
    if program.uses("transformers.HfArgumentParser") and program.uses("transformers.TrainingArguments"):
        attributes = [(node, label(node)) for node in program.every(cst.Attribute)]
        own_fields = {label(field.target) for field in program.every(cst.AnnAssign)}
        for node, name in (*keys, *attributes):
            if (fix := ARGUMENTS.training_settings.get(name)) and name not in own_fields:
                program.todo(node, "removed", f"`TrainingArguments` has no `{name}`. {fix}")
