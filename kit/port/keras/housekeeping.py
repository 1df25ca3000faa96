from __future__ import annotations

import libcst as cst

from kit.port.keras.program import KerasProgram
from kit.port.syntax import LOOPS, is_print

SUMMARY = "TensorFlow's seeds go to Keras; its logging, session and version lines are dropped"

_SEEDS = ("tensorflow.set_random_seed", "tensorflow.random.set_seed", "tensorflow.compat.v1.set_random_seed")


def rewrite(program: KerasProgram) -> None:
    for node in program.uses(*_SEEDS):
        program.edit.replace(node, f"{program.keras}.utils.set_random_seed")
    idle = program.calls("tensorflow.logging.set_verbosity", "tensorflow.enable_eager_execution")
    if program.methods("__enter__") and not program.methods("get_layer"):
        # It would close the open scope. Outside a loop or function it only restarts the layers' numbering.
        repeated = (*LOOPS, cst.FunctionDef)
        clears = program.keras_calls(r"keras\.(backend|utils)\.clear_session")
        idle += [call for call in clears if not any(isinstance(o, repeated) for o in program.ancestors(call))]
    for call in filter(program.is_statement, idle):
        program.edit.remove(program.parents[call])
    # Colab's TPU runtime has no TensorFlow, so it should not be imported only to be asked for its version.
    left = [(program.statement(node), name) for node, name in program.uses_under("tensorflow")]
    if all(name.endswith(".__version__") and is_print(statement) for statement, name in left):
        for statement, _ in left:
            program.edit.remove(statement)
