"""Measure the cost of saving a 500 MB checkpoint at the default interval, and of hashing the data."""

from __future__ import annotations

import hashlib
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import kit
from benchmarks.timing import interleave, print_ratio
from kit.checkpoints.identity import Describer
from kit.pytorch import Accelerator

ROUNDS = 5


def compare_hashing(array: np.ndarray) -> None:
    seconds = interleave(
        {"kit": lambda: Describer().describe(array), "plain": lambda: hashlib.sha256(array.data).digest()},
        ROUNDS,
    )
    detail = f"{array.nbytes / 1e6:.0f} MB in {statistics.median(seconds['kit']):.2f} s"
    print_ratio(
        f"Time to describe {array.dtype} data against SHA-256", seconds["kit"], seconds["plain"], detail
    )


def main() -> None:
    images = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    compare_hashing(images)
    compare_hashing(images[:20_000] / np.float32(255))
    acc = Accelerator(precision="fp32")
    # Adam keeps two more numbers for each weight.
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(10)))
    model, optimizer = acc.prepare(model, torch.optim.Adam(model.parameters()))
    acc.backward(model(acc.shard(torch.randn(8, 2048))).mean())
    acc.step(optimizer)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = kit.Checkpoints(Path(folder, "run"))
        run = acc.resume(checkpoints, model=model, optimizer=optimizer)

        def with_kit() -> None:
            run._state.iteration += 1
            list(run.epochs(run.epoch + 1))  # This empty epoch only saves a checkpoint.

        def by_hand() -> None:
            with Path(folder, "by-hand.pt").open("wb") as file:
                torch.save([model.state_dict(), optimizer.state_dict()], file)
                os.fsync(file.fileno())

        seconds = interleave({"kit": with_kit, "hand": by_hand}, ROUNDS)
        size = max(path.stat().st_size for path in checkpoints.folder.iterdir())
    detail = f"{size / 1e6:.0f} MB in {statistics.median(seconds['kit']):.2f} s"
    interval = [checkpoints.every[0] * 60] * ROUNDS
    print_ratio("Time for a checkpoint against the training between two", seconds["kit"], interval, detail)
    print_ratio("Time for a checkpoint against torch.save and fsync", seconds["kit"], seconds["hand"])


if __name__ == "__main__":
    main()
