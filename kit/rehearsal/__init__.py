"""A rehearsal runs a program to its end with shortened loops. `kit run --max-steps` sets `KIT_MAX_STEPS`.

The frameworks report their batches and steps to the functions exported here, which do nothing in a real run.
`supervisor` runs in the process that starts the rehearsal, and `startup` in the program's own process.
"""

from kit.rehearsal.steps import (
    begin,
    count_backward_pass,
    count_batch,
    count_step,
    count_training_loop,
    is_active,
    iterations,
    max_steps,
    print_profile,
    shorten,
    shorten_batches,
)

__all__ = [
    "begin",
    "count_backward_pass",
    "count_batch",
    "count_step",
    "count_training_loop",
    "is_active",
    "iterations",
    "max_steps",
    "print_profile",
    "shorten",
    "shorten_batches",
]
