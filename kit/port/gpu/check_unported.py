"""Say why PyTorch code was left as it is."""

from __future__ import annotations

from kit.port.gpu.check_leftovers import cuda_uses
from kit.port.gpu.program import own_trainer
from kit.port.program import Program


def check(program: Program) -> None:
    if library := own_trainer(program):
        program.todo(
            library,
            "own-trainer",
            "This library chooses the device and runs the loop itself, so nothing was "
            "rewritten. Turn on its own TPU support, or write the loop with the Accelerator.",
        )
    elif not program.uses("kit"):
        for call in program.methods("backward")[:1]:
            program.todo(
                call,
                "cpu-only",
                "This program never moves its model to a device, so it trains on the CPU. "
                'Move the model and each batch with `.to("cuda")`, and port it again.',
            )
    for node, message in cuda_uses(program):
        program.todo(node, "cuda", f"{message} It was left because the program was not ported.")
