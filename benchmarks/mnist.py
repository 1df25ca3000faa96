"""Time to 99% on all of MNIST: the fast recipe against the classic one in plain Keras.

Every run has a fresh process, and is timed from its first step, so compilation counts.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

import kit
from benchmarks.timing import print_ratio, seconds_of

GOAL, SEEDS, BATCH = 0.99, range(5), 192
Progress = list[tuple[float, float]]  # training seconds so far, and test accuracy


def fast_in_torch(data: Any, seed: int) -> Progress:
    import torch

    from benchmarks.torch_recipes import accuracy, fast_cnn, kit_epoch
    from kit.pytorch import Accelerator

    acc = Accelerator(seed=seed, channels_last=True)
    model = acc.prepare(fast_cnn())
    batches = acc.batches((data.x_train, data.y_train), BATCH, shuffle=True, drop_last=True)
    fused = acc.device.type in ("cpu", "cuda")
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.99), weight_decay=0.2, fused=fused)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        adamw, 0.012, len(batches), pct_start=0.2, anneal_strategy="linear", cycle_momentum=False
    )
    seconds = seconds_of(lambda: kit_epoch(acc, model, adamw, batches, 0.2, schedule.step))
    return [(seconds, accuracy(acc, model, data.x_test, data.y_test))]


def _keras_accuracy(scores: np.ndarray, data: Any) -> float:
    return float((scores.argmax(1) == data.y_test).mean())


def fast_in_keras(data: Any, seed: int) -> Progress:
    runtime = kit.keras.setup(seed=seed)
    from benchmarks.keras_recipes import fast_cnn

    rows = len(data.x_train) // BATCH * BATCH
    with runtime.scope():
        model = fast_cnn(rows // BATCH)
    one_hot = np.eye(10, dtype="float32")[data.y_train]
    seconds = seconds_of(lambda: runtime.fit(model, data.x_train[:rows], one_hot[:rows], BATCH, verbose=0))
    return [(seconds, _keras_accuracy(runtime.predict(model, data.x_test, 1000), data))]


def classic_in_plain_keras(data: Any, seed: int) -> Progress:
    # Only to choose the back end: the model is built outside the runtime's scope.
    kit.keras.setup(precision="fp32", seed=seed)
    from benchmarks.keras_recipes import classic_cnn

    model, seconds, progress = classic_cnn(), 0.0, []
    for _ in range(12):
        began = time.perf_counter()
        model.fit(data.x_train, data.y_train, 1024, verbose=0)
        seconds += time.perf_counter() - began
        progress.append((seconds, _keras_accuracy(model.predict(data.x_test, 1000, verbose=0), data)))
    return progress


def _in_fresh_process(recipe: Any, seed: int) -> Progress:
    command = [sys.executable, "-m", "benchmarks.mnist", recipe.__name__, str(seed)]
    progress: Progress = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    return progress


def main() -> None:
    fast: dict[Any, Progress] = {fast_in_torch: [], fast_in_keras: []}
    for seed in SEEDS:
        # The classic recipe takes minutes, so it runs once, in the middle.
        if seed == len(SEEDS) // 2:
            classic = _in_fresh_process(classic_in_plain_keras, 0)
        for recipe, runs in fast.items():
            runs += _in_fresh_process(recipe, seed)
    whole, final = classic[-1]
    reached = [f"{seconds:.0f} s" for seconds, accuracy in classic if accuracy >= GOAL]
    detail = f"{whole:.0f} s, {final:.2%}; first at 99.0%: {reached[0] if reached else 'never'}"
    print(f"| Classic recipe, 12 epochs in plain Keras | 1× | one run | {detail} |")
    for name, runs in zip(("PyTorch", "Keras"), fast.values(), strict=True):
        seconds, accuracies = zip(*runs, strict=True)
        detail = (
            f"{statistics.median(seconds):.2f} s; {', '.join(f'{accuracy:.2%}' for accuracy in accuracies)}"
        )
        print_ratio(
            f"Sooner than the classic recipe: fast recipe in {name}", [whole] * len(runs), seconds, detail
        )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(globals()[sys.argv[1]](kit.data.load("mnist"), int(sys.argv[2]))))
