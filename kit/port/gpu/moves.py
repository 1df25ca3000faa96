from __future__ import annotations

from kit.port.gpu.program import GpuProgram
from kit.port.syntax import find_argument, joined, method, receiver

SUMMARY = ".cuda() becomes a move to the Accelerator's device"


def rewrite(program: GpuProgram) -> None:
    for move in program.moves:
        options = [given for given in move.args if given is not find_argument(move, 0, "device")]
        if method(move) == "cuda" and all(given.keyword for given in options):
            program.edit.replace(move, receiver(move), f".to({program.acc}.device", *joined(options), ")")
