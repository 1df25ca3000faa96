"""Calls and settings that transformers 5 no longer accepts."""

from __future__ import annotations

import libcst as cst

from kit.port.dataflow import Kind, Kinds
from kit.port.libraries import ARGUMENTS
from kit.port.program import Program, rule
from kit.port.syntax import (
    Node,
    argument,
    find_argument,
    is_name,
    label,
    method,
    only_target,
    receiver,
    string,
)

# The second positional argument of `batch_encode_plus` meant something else than that of a plain call.
_MAX_POSITIONAL = {"encode_plus": 2, "batch_encode_plus": 1}
_OLD_LABELS = ("lm_labels", "masked_lm_labels")


@rule("calls of tokenizers and models from transformers are updated for version 5")
def rewrite_transformers_calls(program: Program) -> None:
    for call in program.methods(*_MAX_POSITIONAL):
        positional = [given for given in call.args if not given.keyword and given.star != "**"]
        if method(call) not in program.fields and len(positional) <= _MAX_POSITIONAL[method(call)]:
            program.edit.replace(call.func, receiver(call))
            if (texts := find_argument(call, None, "batch_text_or_text_pairs")) and texts.keyword:
                program.edit.replace(texts.keyword, "text")
    for call, given in old_paddings(program):
        if is_name(given.value, "False") or argument(call, None, "padding"):
            program.edit.drop(given, call.args)
        elif is_name(given.value, "True") and not argument(call, None, "max_length"):
            program.edit.replace(given, "padding=True")
        elif is_name(given.value, "True"):
            # With the old argument, `max_length` also turned truncation on.
            truncation = "" if argument(call, None, "truncation") else ", truncation=True"
            program.edit.replace(given, f'padding="max_length"{truncation}')
    if program.imported("transformers"):
        _ask_for_tuples(program)
    for call in program.methods("parse_json_file", "parse_dict"):
        # The parser used to ignore keys that it does not know, and now raises.
        parsers = {program.callee(value) for value in program.values_of(receiver(call))}
        if parsers == {"transformers.HfArgumentParser"} and not argument(call, 1, "allow_extra_keys"):
            program.edit.set_argument(call, None, "allow_extra_keys", "True")


def old_paddings(program: Program) -> list[tuple[cst.Call, cst.Arg]]:
    """transformers 5 ignores `pad_to_max_length`, so the rows of a batch would differ in length."""
    own = {function.name.value for function in program.every(cst.FunctionDef)}
    return [
        (call, given)
        for given in program.every(cst.Arg)
        if is_name(given.keyword, "pad_to_max_length")
        and isinstance(call := program.parents[given], cst.Call)
        and label(call.func) not in own
    ]


def _ask_for_tuples(program: Program) -> None:
    """Since version 4 a model returns a dict, so `hidden, pooled = model(...)` would unpack its keys."""

    def recognise(node: Node) -> Kind | Node | None:
        name = program.callee(node)
        if name.startswith("transformers.") and ("Model" in name or "For" in name):
            return Kind.MODEL
        is_moved = method(node) in ("to", "cuda", "eval", "train")
        return receiver(node) if isinstance(node, cst.Call) and is_moved else None

    kinds = Kinds(program, recognise)
    for assign in program.every(cst.Assign):
        call = assign.value
        if not (isinstance(only_target(assign), cst.Tuple | cst.List) and isinstance(call, cst.Call)):
            continue
        if kinds(call.func) is Kind.MODEL and not argument(call, None, "return_dict"):
            program.edit.set_argument(call, None, "return_dict", "False")


def check(program: Program) -> None:
    """Report parts of the early Trainer of transformers that version 5 does not have.

    See https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py.
    """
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
