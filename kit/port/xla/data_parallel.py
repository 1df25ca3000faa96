from __future__ import annotations

import libcst as cst

from kit.port.syntax import argument, only_target
from kit.port.xla.program import DATA_PARALLEL, XlaProgram

SUMMARY = "loops under torch_xla's DataParallel count their batches themselves, as its loader no longer does"


def rewrite(program: XlaProgram) -> None:
    targets = [only_target(program.parents[call]) for call in program.calls(DATA_PARALLEL)]
    runs = [
        program.call_of(read)
        for t in targets
        if isinstance(t, cst.Name)
        for read in program.variable(t).reads
    ]
    for name in [argument(run, 0) for run in runs if run]:
        for function, _ in program.variable(name).bindings if isinstance(name, cst.Name) else ():
            if isinstance(function, cst.FunctionDef) and len(function.params.params) == 4:
                for loader in program.variable(function.params.params[1].name).reads:
                    if _expects_numbers(program.parents[loader]):
                        program.edit.replace(loader, "enumerate(", loader, ")")


def _expects_numbers(loop: cst.CSTNode) -> bool:
    """`for step, (inputs, labels) in loader`."""
    if not (isinstance(loop, cst.For) and isinstance(loop.target, cst.Tuple)):
        return False
    return [type(element.value) for element in loop.target.elements] == [cst.Name, cst.Tuple]
