"""Find the data of a loop over `run.epochs` without entering it.

`run.batches` is usually called inside that loop, which a finished run never enters. The loop's source says
which variables it would pass.
"""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from kit.checkpoints.identity import Data, Described, Identity, Tree, source
from kit.checkpoints.identity.comparing import ROWS
from kit.checkpoints.identity.variables import is_about_the_machine, values_read

# This changes also when only a variable is renamed, so it counts only if no epoch is left to show the data.
LOOP = "the loop"
# These choose the folder of a named run. Otherwise the data itself is compared, if an epoch is left.
VARIABLE = "the variable "


def describe_loop(frame: FrameType, identity: Identity, run: Any, has_batches: bool) -> dict[str, Any]:
    """`has_batches` says that `run.batches` was called before the loop."""
    nodes = source.nodes_around(frame.f_code, frame.f_code.co_filename)
    loops = [
        node
        for node in nodes
        if isinstance(node, ast.For) and node.lineno <= frame.f_lineno <= (node.iter.end_lineno or 0)
    ]
    if not loops:
        return {}
    variables, whole = {**frame.f_globals, **frame.f_locals}, source.read_code(loops[-1])
    things, texts, is_complete = {}, [], has_batches
    for node in ast.walk(loops[-1]):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), "batches"), args, keywords) if (
                variables.get(owner) is run
            ):
                arguments = source.read_code(*args, *(keyword.value for keyword in keywords))
                texts.append(", ".join(map(ast.unparse, args)))
                is_complete = not any(map(whole.changes, arguments.reads))
                for chain, value in values_read(arguments.reads, variables).items():
                    name = "".join(chain)
                    if not (whole.changes(chain) or chain[0] == owner or is_about_the_machine(name, value)):
                        things[VARIABLE + name] = Data(value)
    found = {".arguments for run.batches": "; ".join(texts)} if texts else {}
    if not is_complete:
        found |= _data_in(identity.describer(LOOP).used_by(whole, variables, False))
    return things | {LOOP: Described(found)} if found else things


def _data_in(used: dict[str, Tree]) -> dict[str, Tree]:
    """Keep the variables that hold data, also inside the functions and objects that the loop uses."""
    found = {}
    for name, tree in used.items():
        if name[0] in " ." and isinstance(tree, dict):
            if tree.get(ROWS) or ".dataset" in tree:
                found[name] = tree
            elif inner := _data_in(tree):
                found[name] = inner
    return found
