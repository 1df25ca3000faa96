from __future__ import annotations

import libcst as cst

from kit.port.common.environment import OLD_ADDRESS
from kit.port.keras.spellings import RESOLVER
from kit.port.program import Program
from kit.port.syntax import argument, label, words

SUMMARY = "TensorFlow's TPU calls get their current names, and look for the TPU in this machine"


def rewrite(program: Program) -> None:
    for call in program.calls(*filter(RESOLVER.match, program.references)):
        address = argument(call, 0, "tpu")
        if not call.args or (address and OLD_ADDRESS.search(words(address))):
            program.edit.set_argument(call, 0, "tpu", '"local"')
    for node in program.uses("tensorflow.distribute.experimental.TPUStrategy"):
        if isinstance(node, cst.Attribute) and isinstance(node.value, cst.Attribute):
            program.edit.replace(node.value, node.value.value)
    for node in program.every(cst.Attribute):
        if label(node) == "experimental_run_v2":
            program.edit.replace(node.attr, "run")
