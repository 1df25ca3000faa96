"""`runtime.fit` against plain `Model.fit`, on the back end that KERAS_BACKEND names."""

from __future__ import annotations

import functools
import os

import kit
from benchmarks.timing import interleave, print_ratio

ROUNDS = 7


def main() -> None:
    runtime = kit.keras.setup(os.environ.get("KERAS_BACKEND", "auto"))
    import keras

    from benchmarks.keras_recipes import classic_cnn, mlp

    data = kit.data.load("mnist", sample=True)
    cnn_rows = 4096 if runtime.accelerated else 384
    for name, build, rows, batch_size, epochs in (
        ("small MLP", mlp, 4992, 32, 5),
        ("classic CNN", classic_cnn, cnn_rows, 128, 1),
    ):
        keras.config.set_dtype_policy("float32")
        plain = build()
        with runtime.scope():
            ours = build()
        arguments = data.x_train[:rows], data.y_train[:rows], batch_size, epochs, 0
        contenders = {
            "plain": functools.partial(plain.fit, *arguments),
            "kit": functools.partial(runtime.fit, ours, *arguments),
        }
        seconds = interleave(contenders, ROUNDS)
        print_ratio(
            f"Examples per second against `Model.fit`, {name}", seconds["plain"], seconds["kit"], str(runtime)
        )


if __name__ == "__main__":
    main()
