"""Time to 99% accuracy on all of MNIST: the notebooks' fast recipe against the classic one in plain Keras.

Every run has a new process, and includes compilation. The classic recipe is timed on part of an epoch.
"""

from __future__ import annotations

import importlib
import json
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

import kit
from benchmarks.notebooks import definitions
from benchmarks.timing import print_ratio, say

GOAL, SEEDS = 0.99, range(5)
CLASSIC_EPOCHS, CLASSIC_BATCH = 12, 1024
CLOCKS = {"CPU time": time.process_time, "wall time": time.perf_counter}
Result = dict[str, float]  # The seconds on each clock, and the test accuracy if the recipe ran to the end.


def _now() -> np.ndarray:
    return np.array([clock() for clock in CLOCKS.values()])


def _result(seconds: np.ndarray, **more: float) -> Result:
    return dict(zip(CLOCKS, seconds.tolist(), strict=True), **more)


def _accuracy(scores: np.ndarray, data: Any) -> float:
    return float((scores.argmax(1) == data.y_test).mean())


def fast_in_torch(data: Any, seed: int) -> Result:
    from kit.pytorch import Accelerator

    importlib.import_module("torch._dynamo")  # The first optimizer imports it, and imports are not timed.
    acc = Accelerator(seed=seed, channels_last=True)
    notebook = definitions("cnn_pytorch_xla", acc=acc)
    began = _now()
    model = notebook.train_fast(data.x_train, data.y_train, classes=10, epochs=1, processes=None)
    seconds = _now() - began
    return _result(seconds, accuracy=_accuracy(acc.predict(model, data.x_test).numpy(), data))


def fast_in_keras(data: Any, seed: int) -> Result:
    runtime = kit.keras.setup(seed=seed)
    notebook = definitions("cnn_keras_tpu", runtime=runtime)
    began = _now()
    model = notebook.train_fast(data.x_train, data.y_train, classes=10, epochs=1)
    seconds = _now() - began
    scores = runtime.predict(model, data.x_test, 1000)
    return _result(seconds, accuracy=_accuracy(scores, data))


def classic_in_plain_keras(data: Any, seed: int) -> Result:
    """Estimate the total time from the first step, which compiles, and the speed of the next few steps."""
    # This call only chooses the back end. The model is built outside the runtime's scope.
    runtime = kit.keras.setup(precision="fp32", seed=seed)
    import keras

    from benchmarks.keras_recipes import classic_cnn

    model, rows = classic_cnn(), CLASSIC_BATCH * (58 if runtime.accelerated else 4)
    ends: list[np.ndarray] = []

    class Stopwatch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            ends.append(_now())

    began = _now()
    model.fit(data.x_train[:rows], data.y_train[:rows], CLASSIC_BATCH, verbose=0, callbacks=[Stopwatch()])
    others = CLASSIC_EPOCHS * len(data.x_train) / CLASSIC_BATCH - 1
    return _result(ends[0] - began + others * np.median(np.diff(ends, axis=0), axis=0))


def _in_fresh_process(recipe: Any, seed: int) -> Result:
    say(f"{recipe.__name__.replace('_', ' ')}, seed {seed + 1} of {len(SEEDS)}")
    command = [sys.executable, "-m", "benchmarks.mnist", recipe.__name__, str(seed)]
    result: Result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    return result


def main() -> None:
    recipes = fast_in_torch, classic_in_plain_keras, fast_in_keras
    rounds = [[_in_fresh_process(recipe, seed) for recipe in recipes] for seed in SEEDS]
    in_torch, classic, in_keras = zip(*rounds, strict=True)
    for name, runs in (("PyTorch", in_torch), ("Keras", in_keras)):
        accuracies = ", ".join(f"{run['accuracy']:.2%}" for run in runs)
        missed = "" if all(run["accuracy"] > GOAL for run in runs) else f"; NOT ALL ABOVE {GOAL:.1%}"
        for clock in CLOCKS:
            slow, fast = ([run[clock] for run in each] for each in (classic, runs))
            times = f"{statistics.median(fast):.2f} s against an estimated {statistics.median(slow):.0f} s"
            measure = f"Sooner than the classic recipe, in {clock}: fast recipe in {name}"
            print_ratio(measure, slow, fast, f"{times}; {accuracies}{missed}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(globals()[sys.argv[1]](kit.data.load("mnist"), int(sys.argv[2]))))
