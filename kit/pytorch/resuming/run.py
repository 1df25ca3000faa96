"""`acc.resume`: a plain loop that saves between its steps and starts where the last one ended."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.data import DataLoader

from kit._atomic import write_text
from kit._signals import HeldSignals
from kit.checkpoints import Checkpoints
from kit.checkpoints.budget import note_stop
from kit.checkpoints.keeper import Keeper
from kit.display.frontend import print_line
from kit.errors import KitError
from kit.pytorch.batching.batches import Batches, PreparedLoader
from kit.pytorch.resuming.parts import Parts, keys_on_device, refill
from kit.pytorch.resuming.passes import Passes
from kit.pytorch.resuming.plain import from_plain, read_plain, to_plain

FORMAT, FORMAT_VERSION = "kit.run", 1
_BEST, _BEST_SCORE = "best.pt", "best.json"


class Run:
    """`epoch` and `iteration` count what is done, and `batch` numbers the current batch of its loop from 0.

    Whatever the loop puts into `values` is saved with the run.
    """

    def __init__(self, acc: Any, checkpoints: Checkpoints, named: Mapping[str, Any]) -> None:
        self._acc, self._group, self._keeper = acc, acc._group, Keeper(checkpoints, ".pt")
        self._parts = Parts(named, checkpoints.folder)
        self._settings = {**self._parts.settings, **checkpoints._settings}
        self.epoch = self.iteration = self.batch = 0
        self.values: dict[str, Any] = {}
        self.out_of_time = self._is_stopped = self._has_checked_parts = False
        self._best = -math.inf
        self._loaders: dict[DataLoader[Any], Batches] = {}
        self._open()

    def _open(self) -> None:
        self._passes = Passes(self._keeper)
        # A state from inside an epoch, until the loop is there.
        self._unfinished: dict[str, Any] | None = None
        self._changes: Mapping[str, str] = {}
        path = self._keeper.open(read_plain, self._take) if self._acc.is_main else None
        self.resumed_from: Path | None = self._group.broadcast(path)
        if self.resumed_from:
            if not self._acc.is_main:
                self._take(read_plain(self.resumed_from))
            place = f"in epoch {self.epoch + 1}" if self._unfinished else f"after epoch {self.epoch}"
            self._say(f"Resumed from {self.resumed_from}: {place}, at iteration {self.iteration:,}.")
            self._announce(self._changes)
            if (score := self._keeper.folder / _BEST_SCORE).exists():
                self._best = json.loads(score.read_text())["score"]
        self._keeper.begin(self.iteration, self.epoch)

    def _say(self, text: str) -> None:
        if self._acc.is_main:
            print_line(text)

    def _announce(self, changes: Mapping[str, str]) -> None:
        if changes:
            self._say(f"Going on with the new settings: {'; '.join(changes.values())}.")

    def _take(self, state: Any) -> None:
        if not isinstance(state, dict) or (state.get("format"), state.get("version")) != (
            FORMAT,
            FORMAT_VERSION,
        ):
            raise KitError(
                f"It is no checkpoint of `acc.resume` in version {FORMAT_VERSION}. If a newer kit wrote it, "
                "update the kit; else choose another folder."
            )
        self._parts.require_same(state["parts"], state["types"])
        self._changes = self._keeper.changes(state["settings"], self._settings)
        self.epoch, self.iteration, self._is_stopped = state["epoch"], state["iteration"], state["stopped"]
        self._passes = Passes(self._keeper, state["data"])
        self._restore(state, self._changes)
        if state["position"]:
            self._unfinished = {**state, "parts": to_plain(self._parts.state())} if self._changes else state

    def _restore(self, state: Mapping[str, Any], changes: Mapping[str, str]) -> None:
        self._parts.load(from_plain(state["parts"]), changes)
        self._parts.load_gradients(state["gradients"], self._acc._sharding)
        values = state["values"][self._group.rank if len(state["values"]) == self._group.size else 0]
        refill(self.values, from_plain(values), state["values_on_device"], self._acc.device)
        self._acc.load_state_dict(state["accelerator"])

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs that are left of `count`, numbered from 0. The last is always saved."""
        if not hasattr(count, "__index__") or count < 0:
            raise ValueError(f"Give the whole run's number of epochs, such as 12, not {count!r}.")
        if self._passes.begun:
            self._say(
                f"Epoch {self.epoch + 1} was left unfinished, so the run goes back to its last checkpoint."
            )
            self._open()
            if not self.resumed_from:
                raise KitError(
                    "There is no checkpoint yet. Build the model again, and call `acc.resume` again."
                )
        self._keeper.begin(self.iteration, self.epoch)
        self.out_of_time, first = False, self.epoch
        if self._is_stopped or 0 < self.epoch >= count:
            self._say(f"Epoch {self.epoch} has finished this run. To train afresh, choose another folder.")
        has_ended = False
        try:
            while self.epoch < count and not (self.out_of_time or self._is_stopped):
                yield self.epoch
                if self._unfinished:
                    raise KitError(
                        "The checkpoint is from a loop over `run.batches` that this program does not reach. "
                        "Undo that change, or choose another folder."
                    )
                if not self.out_of_time:
                    self.epoch, self._passes.begun = self.epoch + 1, 0
                    self._pause(None, is_last=self._is_stopped or self.epoch == count)
            has_ended = self.out_of_time or self.epoch > first
        finally:
            self._keeper.close(flush=has_ended)

    def stop(self) -> None:
        """Make this epoch the last, as in early stopping. Unlike `break`, that is saved."""
        self._is_stopped = True

    def save_best(self, value: Any, score: float) -> bool:
        """Write `value` to best.pt in the run's folder if `score` is the highest so far, in any session."""
        score, folder = self._acc.broadcast(float(score)), self._keeper.folder
        # An epoch that the time budget cut short will be scored when it is whole.
        if self.out_of_time or not score > self._best:
            return False
        self._acc.save(value, self.best_path)
        if self._acc.is_main and not self._keeper.is_rehearsal:
            write_text(folder / _BEST_SCORE, json.dumps({"version": 1, "score": score, "epoch": self.epoch}))
        self._best = score
        return True

    @property
    def best_path(self) -> Path:
        return self._keeper.folder / (f"rehearsal-{_BEST}" if self._keeper.is_rehearsal else _BEST)

    def batches(
        self, data: Any, batch_size: int | None = None, shuffle: bool = False, **options: Any
    ) -> Epoch:
        """As `acc.batches`, or a DataLoader without the other arguments. It saves between steps."""
        if not isinstance(data, Batches | DataLoader):
            return Epoch(self, self._acc.batches(data, batch_size, shuffle, **options))
        if batch_size is not None or shuffle or options:
            raise TypeError("A DataLoader has its own batch size and order. Pass it alone.")
        if type(data) is Batches:
            return Epoch(self, data)
        loader: Any = data.original if isinstance(data, PreparedLoader) else data
        if (batches := self._loaders.get(loader)) is None:
            batches = self._acc.prepare(data)
            batches._source.is_checkpointed = True
            if loader.persistent_workers:
                self._loaders = {loader: batches}
        return Epoch(self, batches)

    def _serve(self, batches: Batches) -> Iterator[Any]:
        self._passes.begun += 1
        state, acc = self._unfinished, self._acc
        if self.out_of_time or (state and self._passes.begun < state["position"]["pass"]):
            return
        changes = self._passes.compare(batches._source, state and state["position"]["data"])
        self._announce(changes)
        batches._begin_epoch(self.epoch)
        if state:
            # Again, to undo what the epoch's first lines have now done twice.
            self._restore(state, {})
            self._unfinished = None
            if not changes:
                batches.load_state_dict(state["position"]["batches"])
        with HeldSignals() as signals, closing(iter(batches)) as served:
            for batch in served:
                self.batch, steps = batches._position.served - 1, acc._steps
                try:
                    yield batch
                finally:
                    # A loop that calls neither `acc.backward` nor `acc.step` is taken to step on each batch.
                    has_stepped = acc._steps > steps or (acc._steps, acc._backward_passes) == (0, 0)
                    self.iteration += has_stepped
                if has_stepped and self._pause(batches, signals):
                    return

    def _pause(
        self, batches: Batches | None, signals: HeldSignals | None = None, is_last: bool = False
    ) -> bool:
        """Between two steps: save if that is due, and say whether to stop."""
        keeper, received = self._keeper, signals.received if signals else 0
        if not self._has_checked_parts and self._acc._last_stepped:
            self._has_checked_parts = True
            self._parts.warn_of_unsaved(self._acc._last_stepped())
        everyones = self._group.gather_objects(
            (keeper.is_due(self.iteration, self.epoch), keeper.is_out_of_time(), received)
        )
        (is_due, is_late, _), received = everyones[0], max(verdict[2] for verdict in everyones)
        self.out_of_time = is_late and not is_last
        if not (is_due or is_late or received or is_last):
            return False
        path = self._save(batches)
        if signals and received:
            signals.received = received
            self._say(f"Stopped at iteration {self.iteration:,}. Saved {path}.")
        elif self.out_of_time:
            note_stop()
            self._say(f"The time budget is used up. Saved {path}; the same program goes on from it.")
        return bool(self.out_of_time or received)

    def _save(self, batches: Batches | None) -> Path:
        passes = self._passes
        self._acc.sync()
        state = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "epoch": self.epoch,
            "iteration": self.iteration,
            "stopped": self._is_stopped and batches is None,
            "position": None
            if batches is None
            else {"pass": passes.begun, "batches": batches.state_dict(), "data": passes.current},
            "data": passes.known,
            "settings": self._settings,
            "types": self._parts.types,
            "values": self._group.gather_objects(to_plain(self.values)),
            "values_on_device": keys_on_device(self.values),
            "accelerator": self._acc.state_dict(),
        }

        # In every process, since sharded parts are gathered. An epoch may end inside an accumulation.
        is_accumulating = self._acc._backward_passes > self._acc._passes_at_step
        gradients = list(map(self._acc._sharding.whole, self._parts.gradients())) if is_accumulating else None
        state.update(parts=self._parts.state(), gradients=gradients)

        def write(file: BinaryIO) -> None:
            plain = to_plain(state)
            self._parts.require_finite(plain["parts"], self.iteration)
            torch.save(plain, file)

        # The others wait for the name: if one ended first, `launch` would stop the writer.
        path: Path = self._group.broadcast(self._keeper.save(self.iteration, self.epoch, write))
        return path


class Epoch:
    """`len()` is that of a whole epoch, also when a resumed one has fewer batches left."""

    def __init__(self, run: Run, batches: Batches) -> None:
        self._run, self._batches = run, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return self._run._serve(self._batches)
