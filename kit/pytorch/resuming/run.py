"""Implement `acc.resume`, which lets a plain training loop save checkpoints and continue from them."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import DataLoader

from kit._atomic import write_text
from kit._signals import HeldSignals
from kit.checkpoints import Checkpoints
from kit.checkpoints.lifecycle import LifeCycle
from kit.checkpoints.record import Progress
from kit.errors import KitError
from kit.pytorch.batching.batches import Batches, PreparedLoader
from kit.pytorch.resuming.describing import DATA, LOOP, describe_loop, of_source
from kit.pytorch.resuming.state import LoopState, loop_suffix
from kit.pytorch.strategy import Strategy

_BEST, _BEST_SCORE = "best.pt", "best.json"
_UNSEEN = "the data (call `run.batches` before `run.epochs`, or list the data in `settings`)"


def _require_parts(named: Mapping[str, Any]) -> None:
    if not named:
        raise TypeError(
            "`acc.resume` was given nothing to save. Pass the objects by name, as in "
            "`acc.resume(checkpoints, model=model, optimizer=optimizer)`."
        )
    for name, part in named.items():
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                f"{name} cannot be saved, because a {type(part).__name__} has no state_dict() and "
                "load_state_dict(). Put values that change during training in `run.values`, and fixed "
                "settings in `kit.Checkpoints(settings=...)`."
            )


class Run:
    """A training run that saves checkpoints between steps and continues from the newest one.

    `acc.resume` creates it. Use `run.epochs` in place of `range`, and `run.batches` in place of
    `acc.batches`. When the same program runs again, the two loops continue at the batch after the last
    checkpoint. Under `launch`, every process must make the same calls.

    Attributes:
        batch: The index of the current batch in its loop, from 0. Use it in place of `enumerate`, which
            starts at 0 again in a resumed epoch.
        values: A dict that is saved in every checkpoint. Put your own numbers, lists and tensors in it, such
            as a history of scores.

    Example:
        >>> import torch
        >>> import kit
        >>> from kit.pytorch import Accelerator
        >>> def train(epochs):
        ...     acc, model = Accelerator(), torch.nn.Linear(2, 1)
        ...     model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        ...     run = acc.resume(kit.Checkpoints("runs/demo"), model=model, optimizer=optimizer)
        ...     for epoch in run.epochs(epochs):
        ...         for x in run.batches(torch.ones(8, 2), 4):
        ...             optimizer.zero_grad()
        ...             acc.backward(model(x).square().mean())
        ...             acc.step(optimizer)
        ...         print("Trained epoch", epoch)
        >>> train(2)
        Trained epoch 0
        Trained epoch 1
        >>> train(3)
        Resumed from ...checkpoint-4.pt: after epoch 2, at iteration 4.
        Trained epoch 2
    """

    def __init__(
        self,
        strategy: Strategy,
        make_batches: Callable[..., Batches],
        checkpoints: Checkpoints,
        named: Mapping[str, Any],
    ) -> None:
        _require_parts(named)
        self._strategy, self._make_batches = strategy, make_batches
        self._state = LoopState(strategy, named, bool(getattr(checkpoints, "_experiments", None)))
        self._cycle = LifeCycle(checkpoints, self._state)
        self.values: dict[str, Any] = self._state.values
        self.batch = 0
        self._best: float | None = None
        self._loaders: dict[DataLoader[Any], Batches] = {}
        # The results of `batches` from outside the loop over epochs, and how many there are in this epoch.
        self._made_before: WeakValueDictionary[int, Epoch] = WeakValueDictionary()
        self._made, self._described_in = 0, -1
        # The data that is in use, and the names in it that have been compared and that have changed.
        self._data: dict[str, Any] = {}
        self._compared: set[str] = set()
        self._changed: set[str] = set()
        self._held: list[Any] = []
        self._prepared_before = set(strategy.prepared)
        self._has_begun = self._is_looping = self._has_checked_parts = False
        self._takes_steps = False  # Whether the loop is known to call `acc.step`.
        self._cycle.open()
        self._read_best()

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._state.epoch

    @property
    def iteration(self) -> int:
        """The number of completed training steps, over all epochs."""
        return self._state.iteration

    @property
    def out_of_time(self) -> bool:
        """Whether the time budget of the `kit.Checkpoints` ended the loop early."""
        return self._cycle.out_of_time

    @property
    def resumed_from(self) -> Path | None:
        """The path of the checkpoint that was loaded, or None for a new run."""
        return self._cycle.resumed_from

    def _read_best(self) -> None:
        path, self._best = self._cycle.folder / _BEST_SCORE, None
        try:
            if self.resumed_from and path.exists():
                self._best = float(json.loads(path.read_bytes())["score"])
        except (ValueError, KeyError, TypeError):
            raise KitError(
                f"{path} is damaged, so the score of the best model is unknown. Make a copy of {_BEST}, "
                "because a worse model may replace it. Then delete the damaged file, and run again."
            ) from None

    def epochs(self, count: int) -> Iterator[int]:
        """Iterate over the epochs that are not yet complete.

        A checkpoint is always saved after the last epoch. The loop ends early after `stop`, or when the time
        budget is used up. If an earlier loop was left in the middle of an epoch, for example by an interrupt,
        the run first goes back to its last checkpoint.

        This call compares the data and the count with those of the saved run. With `Checkpoints.named` it may
        therefore move to another experiment, so call it before you read `iteration` or `values`.

        Args:
            count: The total number of epochs, including those already completed. A larger count continues a
                finished run.

        Returns:
            An iterator over the index of each remaining epoch, counted from 0.

        Raises:
            ValueError: `count` is negative or not an integer.
            KitError: The saved run has other data or more epochs, an interrupted epoch has no checkpoint to
                go back to, or the checkpoint was saved in a `run.batches` loop that the program no longer
                reaches. It is also raised instead of saving weights that have diverged to NaN or infinity.
        """
        if not hasattr(count, "__index__") or count < 0:
            raise ValueError(f"count must be the run's total number of epochs, such as 12, not {count!r}.")
        state, cycle = self._state, self._cycle
        if state.loops:
            self._go_back()
        things = self._loop_things(sys._getframe(1))
        is_next_stage = self._has_begun and self.epoch >= state.count < count
        state.count = int(count)
        if is_next_stage:
            cycle.extend(state.count)
            cycle.observe(things)
        else:
            self._settle(things)
        is_finished = state.is_stopped or 0 < self.epoch >= count
        is_unseen = is_finished and DATA in cycle.record.identity and not {DATA, LOOP} & things.keys()
        self._begin(is_finished, _UNSEEN if is_unseen else "")
        return self._epochs(count)

    def _go_back(self) -> None:
        if self._strategy.group.rank == 0:
            self._state.say(
                f"Epoch {self.epoch + 1} was left unfinished, so the run goes back to its last checkpoint."
            )
        self._cycle.reopen()
        if not self.resumed_from:
            raise KitError(
                "Training was interrupted before the first checkpoint, so the run cannot go back to "
                "one. Create the model and the optimizer again, and then call `acc.resume` again."
            )

    def _loop_things(self, caller: Any) -> dict[str, Any]:
        parts, self._data = self._state.parts, {}
        if not self._has_begun:
            parts.find_prepared()
        for number, made in enumerate(self._made_before.values()):
            made.suffix = loop_suffix(number)
            self._data |= of_source(made.batches._source, made.suffix)
        self._compared.update(self._data)
        if not self._cycle.is_active:
            return {}
        # A resumed run has already filled these, so they are state and no part of its identity.
        held = [
            self.values,
            *(each for each in self.values.values() if not isinstance(each, int | float | str | None)),
        ]
        # Keep them alive, because once the loop has replaced one, new data could get its id.
        self._held += held
        self._cycle.comparison.identity.known.update(dict.fromkeys(map(id, held), "run.values"))
        loop = describe_loop(caller, self._cycle.comparison.identity, self, bool(self._data))
        self._data |= {name: thing for name, thing in loop.items() if name != LOOP}
        return {**parts.prepared, **parts.compiled_steps(), **self._data, **loop}

    def _settle(self, things: Mapping[str, Any]) -> None:
        """Compare what only the loop reveals. A named run moves to the experiment that fits."""
        state, cycle = self._state, self._cycle
        # The program may have copied loaded values, or made an EMA model from the loaded weights.
        has_copies = state.loaded and (
            state.values.was_read or set(self._strategy.prepared) - self._prepared_before
        )
        if cycle.would_move(things, state.count) and state.may_move and not has_copies:
            state.unload()
            cycle.move()
            self._read_best()
        self._changed |= {change.root for change in cycle.confirm()}

    def _begin(self, is_finished: bool = False, unknown: str = "") -> None:
        self._state.begin()
        at = Progress(self.iteration, self.epoch + (0.5 if self._state.loaded else 0))
        self._cycle.begin(at, is_finished=is_finished, unknown=unknown)
        self._has_begun = True

    def _epochs(self, count: int) -> Iterator[int]:
        state, is_finished = self._state, False
        try:
            while self.epoch < count and not (self.out_of_time or state.is_stopped):
                self._is_looping, self._made = True, len(self._made_before)
                yield self.epoch
                if state.loaded:
                    raise KitError(
                        "The checkpoint was saved inside a loop over `run.batches` that this program no "
                        "longer reaches. Restore that loop, or choose another folder to start a new run."
                    )
                if not self.out_of_time:
                    state.epoch, state.loops = state.epoch + 1, 0
                    self._pause(is_last=state.is_stopped or self.epoch == count)
            is_finished = not self.out_of_time
        finally:
            self._is_looping = False
            self._cycle.close(is_finished=is_finished)

    def stop(self) -> None:
        """End the run after the current epoch, for early stopping.

        The checkpoint records that the run is finished. After a `break`, in contrast, running the program
        again would continue training.
        """
        self._state.is_stopped = True

    def save_best(self, value: Any, score: float) -> bool:
        """Save a value to `best_path` if its score is the highest of the run so far.

        Scores from before the run was resumed count too. An epoch that the time budget cut short gets no
        score, and is saved only if there is no best value yet, so that `best_path` exists after the loop.

        Args:
            value: What to save, usually `model.state_dict()`. It is written with `acc.save`.
            score: A number for which higher is better, so negate a loss. Under `launch`, the main process's
                score is used.

        Returns:
            Whether the value was saved.
        """
        score, path = self._strategy.group.broadcast(float(score)), self._cycle.folder / _BEST_SCORE
        is_best = not self.out_of_time and score > (-math.inf if self._best is None else self._best)
        if not is_best and self._best is not None:
            return False
        self._strategy.save(value, self.best_path)
        if self._cycle.is_active and is_best:
            write_text(path, json.dumps({"version": 1, "score": score, "epoch": self.epoch}))
        elif self._cycle.is_active:
            path.unlink(missing_ok=True)
        self._best = score if is_best else None
        return True

    @property
    def best_path(self) -> Path:
        """The path of the file that `save_best` writes, which is `best.pt` in the run's folder.

        A rehearsal with `kit run --max-steps` uses `rehearsal-best.pt`, so it cannot overwrite a real result.
        """
        return self._cycle.folder / (f"rehearsal-{_BEST}" if self._cycle.is_rehearsal else _BEST)

    def batches(
        self, data: Any, batch_size: int | None = None, shuffle: bool = False, **options: Any
    ) -> Epoch:
        """Iterate over one epoch of batches, and save a checkpoint between two steps whenever one is due.

        In a resumed epoch, the batches that were already trained on are skipped. After an interrupt or
        SIGTERM, the current step finishes and a checkpoint is saved before the program stops. An epoch may
        contain several of these loops.

        Args:
            data: Anything that `acc.batches` accepts, the result of `acc.batches`, or a DataLoader.
            batch_size: The global batch size. Leave it out for a DataLoader or the result of `acc.batches`,
                and leave out the following arguments too.
            shuffle: Whether each epoch uses a new random order.
            **options: Further arguments for `acc.batches`, such as `drop_last` or `workers`.

        Returns:
            An iterable of batches on the device. Its `len()` is that of a complete epoch, even in a resumed
            one.

        Raises:
            TypeError: A DataLoader was combined with other arguments, or the data is of an unsupported type.
            ValueError: The data or an argument is invalid, as in `acc.batches`.
            KitError: During the loop, the data or the batch size differs from the checkpoint's without
                `accept_changes=True`, or the weights have diverged to NaN or infinity.
        """
        if not isinstance(data, Batches | DataLoader):
            return self._numbered(self._make_batches(data, batch_size, shuffle, **options))
        if batch_size is not None or shuffle or options:
            raise TypeError(
                "A DataLoader has its own batch size and order. Pass it alone, as in `run.batches(loader)`."
            )
        if not isinstance(data, DataLoader | PreparedLoader):
            return self._numbered(data)
        loader = data.original if isinstance(data, PreparedLoader) else data
        if (batches := self._loaders.get(loader)) is None:
            batches = self._strategy.prepare_loader(data)
            if loader.persistent_workers:
                self._loaders = {loader: batches}
        return self._numbered(batches)

    def _numbered(self, batches: Batches) -> Epoch:
        made = Epoch(self, batches, loop_suffix(self._made))
        if self._is_looping:
            self._made += 1
        else:
            self._made_before[id(made)] = made
        return made

    def _serve(self, batches: Batches, suffix: str) -> Iterator[Any]:
        state, strategy = self._state, self._strategy
        if not self._has_begun:
            self._begin()
        state.loops += 1
        if self.out_of_time or (state.loaded and state.loops < state.loaded["position"]["pass"]):
            return
        data = of_source(batches._source, suffix)
        self._data |= data
        if not self._compared.issuperset(data):
            self._compared.update(data)
            self._changed |= {change.root for change in self._cycle.observe(data)}
        batches._source.is_checkpointed = True
        batches._begin_epoch(self.epoch)
        if state.loaded:
            state.reach_position(batches, is_other_data=not self._changed.isdisjoint(data))
        with HeldSignals() as signals, closing(iter(batches)) as served:
            for batch in served:
                self.batch, steps = batches._position.served - 1, strategy.steps
                try:
                    yield batch
                finally:
                    # If the loop uses neither `acc.backward` nor `acc.step`, count every batch as a step.
                    uses_acc = self._takes_steps or strategy.steps or strategy.backward_passes
                    has_stepped = strategy.steps > steps or not uses_acc
                    if has_stepped:
                        state.iteration += 1
                if has_stepped and self._pause(batches, signals):
                    return

    def _pause(
        self, batches: Batches | None = None, signals: HeldSignals | None = None, is_last: bool = False
    ) -> bool:
        """Save a checkpoint between two steps if one is due, and return whether the loop should stop."""
        state, cycle = self._state, self._cycle
        if batches is not None and not self._has_checked_parts and self._strategy.last_stepped:
            self._has_checked_parts = True
            state.parts.require_saved(self._strategy.last_stepped())
        at = Progress(state.iteration, state.epoch + (0 if batches is None else 0.5))
        if not cycle.is_due(at, signals, is_last):
            return False
        # Describe the data again, at most once an epoch, to learn what of it changes during training.
        if self._described_in != (epoch := state.epoch - (0 if state.loops else 1)):
            self._described_in = epoch
            cycle.observe(self._data)
        state.batches = batches
        return cycle.pause(at)


class Epoch:
    """The result of `run.batches`. Its length is that of a complete epoch, even in a resumed one."""

    def __init__(self, run: Run, batches: Batches, suffix: str) -> None:
        self._run, self.batches, self.suffix = run, batches, suffix

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return self._run._serve(self.batches, self.suffix)
