from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from kit.port.common.installs import commands
from kit.port.program import Program
from kit.port.syntax import Node, argument, label, leaves, method, only_target, string, words
from kit.runtime.removed import ADDRESS_VARIABLES, XRT_VARIABLES

SUMMARY = "settings and assertions for TPU runtimes that no longer exist are dropped"

OLD_ADDRESS = re.compile(rf"\b({'|'.join(ADDRESS_VARIABLES)})\b")


def rewrite(program: Program) -> None:
    for statement, name, value in settings(program):
        is_ignored = name in XRT_VARIABLES or name.startswith("XRT_")
        if is_ignored or (name == "PJRT_DEVICE" and value in ("CUDA", "GPU")):
            program.edit.remove(statement)
    for assertion in program.every(cst.Assert):
        if OLD_ADDRESS.search(words(assertion.test)):
            program.edit.remove(assertion)
    for choice in program.every(cst.If):
        if OLD_ADDRESS.search(words(choice.test)) and all(type(leaf) is cst.Raise for leaf in leaves(choice)):
            program.edit.remove(choice)
    for call in program.calls("os.environ.pop"):
        if len(call.args) == 1 and re.search("TPU", string(call.args[0].value) or ""):
            program.edit.replace(call.args[0], call.args[0], ", None")


def settings(program: Program) -> Iterator[tuple[Node, str, str]]:
    """Statements that set an environment variable, with its name and value."""
    for environ in program.uses("os.environ"):
        statement, call = program.statement(environ), program.method_on(environ)
        if isinstance(statement, cst.Assign) and only_target(statement) is program.parents[environ]:
            yield statement, label(program.parents[environ]), string(statement.value) or ""
        elif call and method(call) == "setdefault" and program.is_statement(call):
            yield statement, string(argument(call, 0)) or "", string(argument(call, 1)) or ""
    for statement, command in commands(program):
        if match := re.fullmatch(r"(?:export|env|set_env) (\w+) ?[= ] ?(\S*)", command):
            yield statement, match[1], match[2].strip("\"'")
