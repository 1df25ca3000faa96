"""Extensions for evaluation, logging, snapshots and learning rate schedules."""

from kit.trainer.training.extensions import snapshot_writers
from kit.trainer.training.extensions.evaluator import Evaluator
from kit.trainer.training.extensions.log_report import LogReport, TrackReport
from kit.trainer.training.extensions.observers import FailOnNonNumber, MicroAverage, observe_lr, observe_value
from kit.trainer.training.extensions.schedulers import LRScheduler
from kit.trainer.training.extensions.shifts import (
    ExponentialShift,
    InverseShift,
    LinearShift,
    MultistepShift,
    PolynomialShift,
    StepShift,
    WarmupShift,
)
from kit.trainer.training.extensions.snapshots import snapshot, snapshot_object
from kit.trainer.training.extensions.views import PlotReport, PrintReport, ProgressBar

__all__ = [
    "Evaluator",
    "ExponentialShift",
    "FailOnNonNumber",
    "InverseShift",
    "LRScheduler",
    "LinearShift",
    "LogReport",
    "MicroAverage",
    "MultistepShift",
    "PlotReport",
    "PolynomialShift",
    "PrintReport",
    "ProgressBar",
    "StepShift",
    "TrackReport",
    "WarmupShift",
    "observe_lr",
    "observe_value",
    "snapshot",
    "snapshot_object",
    "snapshot_writers",
]
