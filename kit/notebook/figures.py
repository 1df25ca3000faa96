"""A matplotlib back end for scripts under `kit run`: `plt.show()` saves the figures for the report."""

from __future__ import annotations

import os
import time
from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg

FigureCanvas = FigureCanvasAgg


def show(*, block: bool | None = None) -> None:
    from matplotlib import pyplot

    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(Path(os.environ["KIT_FIGURES"]) / f"{time.time_ns()}-{number}.png")
    pyplot.close("all")
