"""The training loop, its updater, and the extensions and triggers around them."""

from kit.trainer.training import extension, extensions, trainer, trigger, triggers, updater, updaters
from kit.trainer.training.extension import (
    PRIORITY_EDITOR,
    PRIORITY_READER,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from kit.trainer.training.trainer import Trainer
from kit.trainer.training.trigger import IntervalTrigger, get_trigger
from kit.trainer.training.updater import StandardUpdater, Updater

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_WRITER",
    "Extension",
    "IntervalTrigger",
    "StandardUpdater",
    "Trainer",
    "Updater",
    "extension",
    "extensions",
    "get_trigger",
    "make_extension",
    "trainer",
    "trigger",
    "triggers",
    "updater",
    "updaters",
]
