"""Measure the cost of saving a 500 MB checkpoint at the default interval of ten minutes."""

from __future__ import annotations

import os
import statistics
import tempfile
from pathlib import Path

import torch

import kit
from benchmarks.timing import interleave, print_ratio
from kit.pytorch import Accelerator

ROUNDS = 5


def main() -> None:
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
