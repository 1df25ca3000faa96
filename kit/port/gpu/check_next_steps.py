"""Say how the ported training loop gets checkpoints, and how it gets a compiled step if it has none."""

from __future__ import annotations

from kit.port.gpu.program import GpuProgram


def check(program: GpuProgram) -> None:
    steps, acc = program.acc_calls("step"), program.acc
    if not steps:
        return
    if not program.acc_calls("resume"):
        program.note(
            steps[0],
            "resume",
            f'To resume after the session is cut off, put `run = {acc}.resume(kit.Checkpoints.named("NAME"), '
            "model=model, optimizer=optimizer)` before the loop over epochs, and name any scheduler too. "
            "Then loop over `run.epochs(count)` and `run.batches(loader)`. See docs/checkpoints.md.",
        )
    if not program.compiled_steps:
        program.note(
            steps[0],
            "fast-path",
            "A TPU may wait for Python to trace this step. To avoid that, move the lines from the forward "
            f"pass to `{acc}.step` into a function with `@{acc}.compile`, and leave `.item()`, printing and "
            "the scheduler outside it. See docs/compile.md.",
        )
