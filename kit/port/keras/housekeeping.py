"""Seeds, precision policies, logging and version checks."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.keras.analysis import KerasProgram
from kit.port.program import rule
from kit.port.syntax import LOOPS, is_print, label, leaves

_SEEDS = ("tensorflow.set_random_seed", "tensorflow.random.set_seed", "tensorflow.compat.v1.set_random_seed")
_IDLE = re.compile(
    r"tensorflow\.(compat\.v1\.)?(logging\.set_verbosity|(en|dis)able_(eager_execution|v2_behavior))$"
)


@rule("TensorFlow's seeds become Keras's, and its logging, session and version lines are dropped")
def rewrite_housekeeping(program: KerasProgram) -> None:
    for node in program.uses(*_SEEDS):
        program.edit.replace(node, f"{program.keras}.utils.set_random_seed")
    idle = program.calls_like(_IDLE)
    for call in filter(program.is_statement, program.scope_closers):
        is_repeated = program.enclosing(call, *LOOPS, cst.FunctionDef)
        if is_repeated or program.methods("get_layer"):
            program.edit.insert(program.parents[call], f"{program.open_scope}.__enter__()", after=True)
        else:
            idle.append(call)  # Called once, it only restarts the numbers in the layers' names.
    for call in filter(program.is_statement, idle):
        program.edit.remove(program.parents[call])
    for version in program.uses("tensorflow.__version__"):
        guard = program.statement(version)
        if isinstance(guard, cst.Assert) or all(isinstance(leaf, cst.Raise) for leaf in leaves(guard)):
            is_branch = isinstance(guard, cst.Raise) or isinstance(program.parents[guard], cst.If)
            if not is_branch and not getattr(guard, "orelse", None):
                program.edit.remove(guard)
    # Colab's TPU runtime has no TensorFlow, so it should not be imported only to be asked for its version.
    left = [(program.statement(node), name) for node, name in program.uses_under("tensorflow")]
    if all(name.endswith(".__version__") and is_print(statement) for statement, name in left):
        for statement, _ in left:
            program.edit.remove(statement)


@rule("the runtime chooses the mixed precision that suits the device")
def rewrite_precision(program: KerasProgram) -> None:
    for call in program.mixed_precision_calls:
        if label(call.func) != "Policy" and program.is_statement(call):
            program.edit.remove(program.parents[call])
