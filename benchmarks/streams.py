"""Compare the memory and the time to resume for a stream of Parquet shards and one ten times as long."""

from __future__ import annotations

import contextlib
import functools
import io
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch

import kit
from benchmarks.timing import print_ratio
from kit.pytorch import Accelerator

SHARDS, ROWS_PER_SHARD, BYTES_PER_ROW, BATCH, ROUNDS = 4, 1024, 8192, 64, 5


class Cut(Exception):
    pass


def write_shards(folder: Path, count: int) -> list[str]:
    generator, files = np.random.default_rng(0), [str(folder / f"{shard}.parquet") for shard in range(count)]
    for file in files:
        rows = [generator.bytes(BYTES_PER_ROW) for _ in range(ROWS_PER_SHARD)]
        datasets.Dataset.from_dict({"x": rows}).to_parquet(file, batch_size=256)
    return files


def session(files: list[str], folder: Path) -> tuple[float, int]:
    """Run into the middle of the last shard. Return the seconds to the first batch, and the peak memory."""
    last = (len(files) * ROWS_PER_SHARD - ROWS_PER_SHARD // 2) // BATCH
    stream = datasets.Dataset.from_parquet(
        files, "train", streaming=True, cache_dir=str(folder.parent / "cache")
    )
    began, seconds, memory, process = time.perf_counter(), 0.0, 0, psutil.Process()
    with contextlib.suppress(Cut), contextlib.redirect_stdout(io.StringIO()):
        checkpoints = kit.Checkpoints(folder, every=(last, "iteration"))
        run = Accelerator("cpu").resume(checkpoints, model=torch.nn.Linear(1, 1))
        for _ in run.epochs(1):
            for _ in run.batches(stream, BATCH, shuffle=True):
                seconds = seconds or time.perf_counter() - began
                memory = max(memory, process.memory_info().rss)
                if run.iteration == last:
                    raise Cut
    return seconds, memory


def main() -> None:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        files = write_shards(Path(name), 10 * SHARDS)
        short, long = (
            functools.partial(session, files[:count], Path(name, f"run-{count}"))
            for count in (SHARDS, 10 * SHARDS)
        )
        (_, least), (_, most) = short(), long()
        rounds = [(long()[0], short()[0]) for _ in range(ROUNDS)]
    shard = ROWS_PER_SHARD * BYTES_PER_ROW / 1e6
    what = f"a stream of {10 * SHARDS} shards of {shard:.0f} MB against one of {SHARDS}"
    print_ratio(f"Peak memory, {what}", [most], [least], f"{most / 1e6:.0f} MB and {least / 1e6:.0f} MB")
    above, below = zip(*rounds, strict=True)
    detail = f"{np.median(above):.2f} s and {np.median(below):.2f} s"
    print_ratio(f"Time to resume in the last shard, {what}", above, below, detail)


if __name__ == "__main__":
    main()
