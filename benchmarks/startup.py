"""`import kit` against `import torch`, each in a fresh interpreter."""

from __future__ import annotations

import statistics
import subprocess
import sys

from benchmarks.timing import print_ratio

ROUNDS = 5


def _import_seconds(module: str) -> float:
    program = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def main() -> None:
    ours, torch = zip(
        *((_import_seconds("kit"), _import_seconds("torch")) for _ in range(ROUNDS)), strict=True
    )
    detail = f"{statistics.median(ours) * 1e3:.1f} ms against {statistics.median(torch) * 1e3:.0f} ms"
    print_ratio("Time of `import kit` against `import torch`", ours, torch, detail)


if __name__ == "__main__":
    main()
