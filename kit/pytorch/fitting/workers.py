"""Run `acc.fit` on every device, and bring the result back from the workers that trained copies of it."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch.optim.lr_scheduler import LRScheduler

from kit.checkpoints import comparison
from kit.pytorch.fitting import loop
from kit.pytorch.fitting.job import History, Job
from kit.pytorch.fitting.weights import changing_state, load_changing_state
from kit.pytorch.launching import messages
from kit.pytorch.nested import map_tensors, to_cpu
from kit.pytorch.resuming.loading import load_optimizer
from kit.pytorch.resuming.plain import without_functions

if TYPE_CHECKING:
    from kit.pytorch.accelerator import Accelerator


def train_everywhere(acc: Accelerator, job: Job, processes: int | Literal["auto"] | None) -> History:
    from kit.pytorch.launcher import count_processes, launch

    if acc.process_count > 1 or (count := count_processes(acc, processes)) == 1:
        return loop.train(acc, job)
    # The result comes back in a file, because an interrupted `launch` returns nothing.
    with tempfile.TemporaryDirectory(prefix="kit-fit-") as folder:
        path = Path(folder, "result")
        try:
            return launch(functools.partial(_in_worker, job, _context(acc, job), path), count, device=acc)
        finally:
            if path.exists():
                _take_result(acc, job, messages.read(path))


def _trained(job: Job) -> list[Any]:
    return [*job.modules.values(), job.optimizer]


def _context(acc: Accelerator, job: Job) -> dict[str, Any]:
    """Return what a process knows besides the job: its generators, and which runs have trained the model."""
    return {"accelerator": acc.state_dict(), "trained_by": list(map(comparison.trained_by, _trained(job)))}


def _enter_context(acc: Accelerator, job: Job, context: dict[str, Any]) -> None:
    acc.load_state_dict(context["accelerator"])
    for part, run in zip(_trained(job), context["trained_by"], strict=True):
        comparison.note_trained(part, run)


def _in_worker(job: Job, context: dict[str, Any], path: Path, acc: Accelerator) -> History:
    _enter_context(acc, job, context)
    try:
        history = loop.train(acc, job)
    except KeyboardInterrupt:
        _leave_result(acc, job, path)
        raise
    _leave_result(acc, job, path)
    return history


def _leave_result(acc: Accelerator, job: Job, path: Path) -> None:
    scheduler, strategy = job.scheduler, acc._strategy
    result = {
        "modules": {name: changing_state(module) for name, module in job.modules.items()},
        "optimizer": map_tensors(strategy.whole, job.optimizer.state_dict()),
        "scheduler": without_functions(scheduler.state_dict())
        if isinstance(scheduler, LRScheduler)
        else None,
        "folder": job.checkpoints and job.checkpoints.folder,
        **_context(acc, job),
    }
    strategy.group.write_once(str(path), lambda: messages.write(path, to_cpu(result)))


def _take_result(acc: Accelerator, job: Job, result: dict[str, Any]) -> None:
    if not job.shard_weights:  # A sharded model may not fit on this process's one device.
        loop.prepare(acc, job)
    for name, module in job.modules.items():
        load_changing_state(module, result["modules"][name])
    load_optimizer(job.optimizer, result["optimizer"])
    if isinstance(job.scheduler, LRScheduler):
        job.scheduler.load_state_dict(result["scheduler"])
    if job.checkpoints:
        job.checkpoints.folder = result["folder"]
    _enter_context(acc, job, result)
