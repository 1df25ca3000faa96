"""Ten times the data, or the iterations: time should grow tenfold, and memory beyond the data not at all."""

from __future__ import annotations

import functools
from collections.abc import Callable

import psutil
import torch
from torch.nn.modules.module import register_module_forward_hook

from benchmarks.step import BATCH, make_data, run_accelerator, run_trainer
from benchmarks.timing import interleave, print_ratio
from kit.pytorch import Accelerator
from kit.trainer import iterators

STEPS, ROUNDS = 1000, 5


def _peak_growth(work: Callable[[], object]) -> int:
    """How far resident memory rises above its level at the start, in bytes, sampled in each forward pass."""
    process = psutil.Process()
    start = peak = process.memory_info().rss

    def sample(*_: object) -> None:
        nonlocal peak
        peak = max(peak, process.memory_info().rss)

    with register_module_forward_hook(sample):
        work()
    return int(peak - start)


def main() -> None:
    torch.set_num_threads(1)
    acc, small, large = Accelerator(precision="fp32"), make_data(STEPS), make_data(10 * STEPS)
    loops: dict[str, Callable[..., None]] = {
        "Accelerator": lambda data, epochs: run_accelerator(acc, acc.batches(data, BATCH, True), epochs),
        "Trainer": lambda data, epochs: run_trainer(acc, iterators.SerialIterator(data, BATCH), epochs),
    }
    sizes = {"base": (small, 1), "data": (large, 1), "iterations": (small, 10)}
    for name, loop in loops.items():
        contenders = {size: functools.partial(loop, *arguments) for size, arguments in sizes.items()}
        contenders["base"]()
        growth = {size: f"{_peak_growth(work) / 2**20:.0f} MiB" for size, work in contenders.items()}
        seconds = interleave(contenders, ROUNDS)
        for size in ("data", "iterations"):
            detail = f"memory beyond the data: {growth[size]} against {growth['base']}"
            print_ratio(f"Time for ten times the {size}: {name}", seconds[size], seconds["base"], detail)


if __name__ == "__main__":
    main()
