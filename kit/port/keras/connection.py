"""The lines that found a TPU and made a strategy. The set-up has done both before they would run."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.common.shell import OLD_ADDRESS
from kit.port.dataflow import Kind
from kit.port.keras.analysis import CONNECT, RESOLVER, STRATEGY, KerasProgram
from kit.port.names import Variable
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    find,
    is_name,
    is_print,
    label,
    leaves,
    only_target,
    receiver,
    statements,
    walk,
    words,
)

_RUNTIME_NAMES = {"scope": "scope", "num_replicas_in_sync": "device_count"}


@rule("keras_to_tpu_model and sync_to_cpu are removed, because one model works on every device")
def rewrite_tpu_model(program: KerasProgram) -> None:
    for call in program.calls_like(re.compile(r".*\.keras_to_tpu_model$")):
        model, statement = argument(call, 0, "model"), program.parents[call]
        if dotted(model) and dotted(model) == dotted(only_target(statement)):
            program.edit.remove(statement)
        elif model:
            program.edit.replace(call, *program.edit.operand(model))
    for call in program.methods("sync_to_cpu"):
        program.edit.replace(call, receiver(call))


@rule("the TPU's address, resolver and strategy are replaced by the kit's Keras runtime")
def rewrite_connection(program: KerasProgram) -> None:
    for attribute in program.every(cst.Attribute):
        is_old = label(attribute) in _RUNTIME_NAMES and not is_name(attribute.value, program.runtime)
        if is_old and program.kinds(attribute.value) is Kind.STRATEGY:
            program.edit.replace(attribute, f"{program.runtime}.{_RUNTIME_NAMES[label(attribute)]}")
    if not program.edit.is_busy:  # so that only the uses that will remain are counted
        _Connection(program).remove()


class _Connection:
    def __init__(self, program: KerasProgram) -> None:
        self._program = program
        # What each name that held a resolver, an address or a strategy holds from now on.
        self._successors: dict[Variable, tuple[str, str]] = {}
        self._starts: list[Node] = [*program.calls_like(CONNECT)]
        # None, not False: programs also ask `if tpu is None`.
        is_tpu = f'{program.runtime}.device == "tpu" or None'
        addresses = [
            node for node in program.every(cst.SimpleString) if OLD_ADDRESS.fullmatch(node.raw_value)
        ]
        for node in (*addresses, *program.calls_like(RESOLVER), *program.calls_like(STRATEGY)):
            self._starts.append(node)
            statement = program.statement(node)
            target, value = only_target(statement), getattr(statement, "value", None)
            if isinstance(target, cst.Name) and value and self._is_connecting(value):
                is_strategy = program.kinds(value) & Kind.STRATEGY
                successor = program.runtime if is_strategy else is_tpu
                self._successors[program.variable(target)] = target.value, successor

    def _is_connecting(self, value: Node) -> bool:
        """Whether it calls nothing but resolvers, strategies and what it takes to read an address."""
        calls = [
            call for call in find(value, cst.Call) if label(call.func) not in ("get", "getenv", "format")
        ]
        names = map(self._program.callee, calls)
        return all(RESOLVER.match(name) or STRATEGY.match(name) for name in names)

    def _held(self, node: Node | None) -> Variable | None:
        variable = self._program.variable(node) if isinstance(node, cst.Name) else None
        return variable if variable in self._successors else None

    def _mentions(self, node: Node) -> bool:
        names = filter(self._program.is_read, find(node, cst.Name))
        return any(map(self._held, names)) or bool(OLD_ADDRESS.search(words(node)))

    def _is_boilerplate(self, statement: Node) -> bool:
        value = getattr(statement, "value", None)
        if isinstance(statement, cst.If | cst.Try):
            tests = [node.test for node in find(statement, cst.If)]
            is_about_hardware = all(self._mentions(test) or "gpu" in words(test).lower() for test in tests)
            is_idle = (cst.Pass, cst.Raise)
            return is_about_hardware and all(
                is_print(leaf) or isinstance(leaf, is_idle) or self._is_boilerplate(leaf)
                for leaf in leaves(statement)
            )
        if isinstance(statement, cst.With):
            # Tutorials opened a session on the TPU's address only to list its devices.
            opened = statement.items[0].item
            is_session = self._program.callee(opened).endswith(".Session") and self._mentions(opened)
            return is_session and all(map(is_print, statements(statement.body)))
        if value is None:
            return False
        if self._held(only_target(statement)):
            return self._is_connecting(value)
        is_shown = is_print(statement) and any(self._is_queried(node) for node in walk(statement))
        return is_shown or (
            isinstance(statement, cst.Expr) and bool(CONNECT.match(self._program.callee(value)))
        )

    def _is_queried(self, node: Node) -> bool:
        """`resolver.master()`, or the list of TensorFlow's own TPUs."""
        is_listing = self._program.callee(node).endswith("list_logical_devices") and "TPU" in words(node)
        return is_listing or (isinstance(node, cst.Attribute) and bool(self._held(node.value)))

    def _widest(self, node: Node) -> Node | None:
        found = None
        for outer in (node, *self._program.ancestors(node)):
            is_branch = isinstance(self._program.parents.get(outer), cst.If) and isinstance(outer, cst.If)
            if isinstance(outer, cst.BaseSmallStatement | cst.BaseCompoundStatement) and not is_branch:
                if not self._is_boilerplate(outer):
                    break
                found = outer
        return found

    def remove(self) -> None:
        program = self._program
        for variable in self._successors:
            self._starts += [*variable.reads, *(variable.values())]
        if self._starts:
            self._starts += [call for call in program.every(cst.Call) if self._is_queried(call)]
        removed = set(filter(None, map(self._widest, self._starts)))
        needed = {
            variable
            for variable, (name, _) in self._successors.items()
            if name in program.unparsed_words
            or any(not removed & {*program.ancestors(read)} for read in variable.reads)
        }
        for statement in sorted(removed, key=program.order.__getitem__):
            bound = dict.fromkeys(self._held(only_target(leaf)) for leaf in leaves(statement))
            lines = [
                " = ".join(self._successors[variable])
                for variable in bound
                if variable and variable in needed
            ]
            program.edit.replace_lines(statement, lines)
