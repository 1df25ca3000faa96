"""Implement `acc.prepare(trainer)` for a `transformers.Trainer`.

The Trainer is made to see one plain device, even with torch_xla. The kit splits the batches, ends the steps
and decides when to save, so every device takes the same path through transformers and accelerate.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import accelerate
import torch
import transformers
from transformers.utils import import_utils

from kit import rehearsal
from kit._signals import HeldSignals
from kit.checkpoints import Checkpoints, files, record
from kit.checkpoints.driver import Driver
from kit.checkpoints.identity import Data, Difference
from kit.checkpoints.lifecycle import LifeCycle
from kit.checkpoints.names import NamePattern
from kit.checkpoints.record import Progress
from kit.checkpoints.store import diverged
from kit.display.frontend import print_line
from kit.errors import KitError
from kit.pytorch import moving
from kit.pytorch.nested import to_cpu
from kit.pytorch.pretrained import half
from kit.pytorch.resuming import loading

if TYPE_CHECKING:
    from kit.pytorch.accelerator import Accelerator

# The kit adds two files to transformers' checkpoint. It writes one first, and one when all is complete.
_FIRST, _LAST = "kit-state.pt", "kit-checkpoint.json"
_ARGUMENTS = "TrainingArguments"
# These arguments do not change the trained model, or are compared under another name.
_IGNORED = re.compile(
    r"_|log|save_|hub_|push_|report_|trackio|ddp_|torch_|do_|dataloader_(?!drop)|per_device_|bf16|fp16|tf32|"
    r"output_dir|run_name|project|disable_tqdm|use_cpu|local_rank|debug|resume_from_checkpoint|restore_call"
)


@contextlib.contextmanager
def _replacing(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class _Saving(Driver):
    """One call of `train` with checkpoints."""

    pattern = NamePattern("checkpoint-{.iteration}/" + _LAST, SimpleNamespace(iteration=0))

    def __init__(self, trainer: Any, checkpoints: Checkpoints) -> None:
        self._trainer, args = trainer, trainer.args
        self.length = (
            (args.max_steps, "iteration") if args.max_steps > 0 else (args.num_train_epochs, "epoch")
        )
        self.cycle, self.signals = LifeCycle(checkpoints, self), HeldSignals()
        self.is_changed = self.is_finished = self.is_stopping = self.owes_save = self.is_inside_epoch = False

    def say(self, text: str) -> None:
        print_line(text)

    def known(self) -> dict[int, str]:
        return {id(self._trainer.model): "model"}

    def describe(self) -> dict[str, Any]:
        trainer, args = self._trainer, self._trainer.args
        settings = {name: value for name, value in args.to_dict().items() if not _IGNORED.match(name)}
        settings["optim"] = settings["optim"].removesuffix("_fused")
        if settings["lr_scheduler_type"] == "constant":  # Only then does the length not change the steps.
            del settings["num_train_epochs"], settings["max_steps"]
        return {
            "model": trainer.model,
            "the Trainer": type(trainer).__bases__[1],
            _ARGUMENTS: SimpleNamespace(**settings),
            "the batch size": args.train_batch_size,
            "the data": Data(trainer.train_dataset),
            "the collate function": trainer.data_collator,
            "the loss function": trainer.compute_loss_func,
            **trainer._given,
        }

    def schedules(self) -> tuple[str, ...]:
        return _ARGUMENTS, "scheduler"

    def file_name(self, at: Progress) -> str:
        return f"checkpoint-{at.iteration}/{_LAST}"

    def capture(self) -> dict[str, Any]:
        model = self._trainer.model
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if name := loading.non_finite(to_cpu(trained), model):
            raise diverged(f"model.{name}", self.progress_now().iteration)
        return {}

    def write(self, state: dict[str, Any], path: Path, then: Callable[[], None]) -> None:
        trainer = self._trainer
        path.unlink(missing_ok=True)  # It was skipped as damaged.
        trainer._acc.save({}, path.with_name(_FIRST))
        trainer._write_checkpoint()
        written = [each for each in path.parent.rglob("*") if each.is_file()]
        state["sizes"] = {each.relative_to(path.parent).as_posix(): each.stat().st_size for each in written}
        with files.writing(path) as partial:
            partial.write_text(json.dumps(state))
        then()
        # The life cycle has removed the last file of each old checkpoint. The best model is still needed.
        for folder in (each.parent for each in self.cycle.folder.glob(f"checkpoint-*/{_FIRST}")):
            if (
                not (folder / _LAST).exists()
                and folder.name != f"checkpoint-{trainer.state.best_global_step}"
            ):
                for each in [each for each in folder.rglob("*") if each.is_file()]:
                    files.discard(each)
                shutil.rmtree(folder)

    def read_file(self, path: Path) -> Any:
        state = json.loads(path.read_bytes())
        for name, size in state["sizes"].items():
            if (path.parent / name).stat().st_size != size:
                raise ValueError(f"{name} is incomplete")
            files.verify(path.parent / name)
        return state

    def restore(self, state: dict[str, Any], changes: list[Difference]) -> None:
        """The Trainer loads the files itself, once `train` is given their folder."""
        self.is_changed = bool(changes)

    def progress_now(self) -> Progress:
        return Progress(self._trainer.state.global_step, self._trainer.state.epoch or 0)

    def open(self) -> str | None:
        """Return the folder to resume from."""
        cycle = self.cycle
        cycle.open(*self.length)
        for folder in cycle.folder.glob("checkpoint-*/trainer_state.json") if cycle.is_active else ():
            if not folder.with_name(_FIRST).exists():
                raise KitError(
                    f"{folder.parent} was not written under these checkpoints, so the kit cannot tell which "
                    "experiment it belongs to. Give kit.Checkpoints another folder."
                )
        if not cycle.resumed_from:
            return None
        # The newest record also knows of an early stop, but its checkpoint may have been skipped as damaged.
        newest = record.read(cycle.resumed_from.parent.parent) or cycle.record
        is_same = (newest.iteration, newest.length) == (cycle.record.iteration, self.length[0])
        self.is_finished = newest.finished and is_same
        return str(cycle.resumed_from.parent)

    def save(self) -> None:
        if self.cycle.saved_at != self.progress_now().iteration:
            self.cycle.save(self.progress_now())

    def epoch_ends_next(self) -> bool:
        control = self._trainer.control
        is_cut = control.should_training_stop or control.should_epoch_stop
        return self.is_inside_epoch and (is_cut or not self.progress_now().epoch % 1)

    def between_steps(self) -> None:
        control, at = self._trainer.control, self.progress_now()
        is_last = control.should_training_stop or at.iteration >= self._trainer.state.max_steps
        if self.cycle.is_due(at, self.signals, is_last):
            self.save()
            self.is_finished, self.is_stopping = is_last, self.cycle.report_stop(at)
            control.should_training_stop |= self.is_stopping


class _Steps(transformers.TrainerCallback):
    """It comes after the callback that decides when to log, evaluate and save."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._strategy, self._saving = trainer, trainer._acc._strategy, trainer._saving
        self.iterations = rehearsal.iterations()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if saving := self._saving:
            state.compute_steps(args, state.max_steps)  # The checkpoint has brought its own intervals.
            saving.is_finished |= state.global_step >= state.max_steps
            saving.cycle.begin(saving.progress_now(), is_finished=saving.is_finished)
            if (best := saving.cycle.folder / f"checkpoint-{state.best_global_step}").is_dir():
                state.best_model_checkpoint = str(best)  # The run may have moved to another folder.

    def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self._is_last = next(self.iterations)
        self._strategy.backend.tune(getattr(optimizer, "optimizer", optimizer))

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._strategy.backend.sync()

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self._strategy.end_step(optimizer)
        if self._is_last:
            control.should_training_stop = control.should_log = True
            control.should_evaluate = args.eval_strategy == "steps"
        # A checkpoint at the end of an epoch must include that epoch's evaluation.
        if saving := self._saving:
            saving.is_inside_epoch = True
            if saving.epoch_ends_next():
                saving.owes_save, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if saving := self._saving:
            saving.is_inside_epoch = False
            control.should_save, saving.owes_save = control.should_save or saving.owes_save, False
            if saving.is_stopping:  # The epoch has not really ended.
                control.should_log = control.should_evaluate = control.should_save = False


class _Prepared(transformers.Trainer):
    """It goes in front of the Trainer's own class, so that a subclass's methods are wrapped too."""

    _acc: Accelerator
    _checkpoints: Checkpoints | None
    _precision: str
    _saving: Any = None
    out_of_time = False

    @contextlib.contextmanager
    def _on_one_device(self) -> Iterator[None]:
        plain = {"distributed_type": accelerate.DistributedType.NO, "device": self._acc.device}
        with contextlib.ExitStack() as stack:
            stack.callback(import_utils.is_torch_xla_available.cache_clear)
            stack.enter_context(_replacing(import_utils, USE_TORCH_XLA="0"))
            import_utils.is_torch_xla_available.cache_clear()
            stack.enter_context(_replacing(accelerate.PartialState(), **plain))
            precision = self._precision.replace("fp32", "no")
            stack.enter_context(_replacing(self.accelerator.state, **plain, _mixed_precision=precision))
            yield
        self._acc._strategy.finish()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        with self._on_one_device(), contextlib.ExitStack() as stack:
            if self._checkpoints:
                if resume_from_checkpoint not in (None, False, True) or args[:1] or options.get("trial"):
                    raise ValueError(
                        "With `checkpoints`, `train` finds its checkpoint itself, and takes neither a folder "
                        "nor a trial. To resume from another folder, use `kit.Checkpoints(resume_from=...)`."
                    )
                saving = self._saving = _Saving(self, self._checkpoints)
                stack.enter_context(saving.signals)
                stack.callback(setattr, self, "_saving", None)
                stack.callback(lambda: saving.cycle.close(is_finished=saving.is_finished))
                needed = {"save_only_model": False, "restore_callback_states_from_checkpoint": True}
                stack.enter_context(_replacing(self.args, save_total_limit=None, **needed))
                resume_from_checkpoint = saving.open()
            self.add_callback(steps := _Steps(self))
            stack.callback(self.remove_callback, steps)
            stack.callback(getattr(steps.iterations, "close", int))
            output = super().train(resume_from_checkpoint, *args, **options)
            self.out_of_time = bool(self._saving and self._saving.cycle.out_of_time)
        return output

    def evaluate(self, *args: Any, **options: Any) -> Any:
        with self._on_one_device():
            return super().evaluate(*args, **options)

    def predict(self, *args: Any, **options: Any) -> Any:
        with self._on_one_device():
            return super().predict(*args, **options)

    def save_model(self, *args: Any, **options: Any) -> None:
        self._acc._strategy.finish()
        with self._on_one_device():
            super().save_model(*args, **options)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        half.make_trainable(model, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._precision))
        self._acc._strategy.prepare_model(model)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(self._acc.shard(inputs))

    def prediction_step(self, *args: Any, **options: Any) -> Any:
        results = super().prediction_step(*args, **options)
        if self._acc.device.type not in ("xla", "tpu"):
            return results
        # The Trainer joins the results after every batch, which a TPU would compile for each new length.
        self._acc.sync()
        return to_cpu(results)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        if self._saving and self._saving.is_finished:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **options)

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **options)
        if self._saving and not (self._saving.is_stopping or self._saving.epoch_ends_next()):
            self._saving.between_steps()

    def _get_output_dir(self, trial: Any) -> Any:
        return str(self._saving.cycle.folder) if self._saving else super()._get_output_dir(trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._saving:
            self._saving.save()
        else:
            super()._save_checkpoint(model, trial)

    def _write_checkpoint(self) -> None:
        super()._save_checkpoint(self.model, None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._acc.save(self.optimizer.state_dict(), Path(output_dir, "optimizer.pt"))
        self._acc.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        parts = {"optimizer": self.lr_scheduler.optimizer, "scheduler": self.lr_scheduler}
        with loading.keeping_new(parts, parts if self._saving and self._saving.is_changed else ()):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self._acc.save(self._acc.state_dict(), Path(output_dir, _FIRST))  # It includes a TPU's generator.

    def _load_rng_state(self, checkpoint: Any) -> None:
        super()._load_rng_state(checkpoint)
        if checkpoint and Path(checkpoint, _FIRST).exists():
            self._acc.load_state_dict(torch.load(Path(checkpoint, _FIRST)))


def prepare(acc: Accelerator, trainer: Any, checkpoints: Checkpoints | None) -> Any:
    args, strategy, is_tpu = trainer.args, acc._strategy, acc.device.type in ("xla", "tpu")
    overridden = {name for name, each in vars(_Prepared).items() if callable(each)}
    if lacking := sorted(overridden - {"_on_one_device", "_write_checkpoint", *dir(transformers.Trainer)}):
        raise KitError(
            f"The Trainer of transformers {transformers.__version__} lacks {lacking[0]}, which the kit "
            "needs. Use transformers 5.15 to 5.27, or update the kit."
        )
    if acc.process_count > 1 or args.fsdp or args.deepspeed:
        raise KitError("Prepare a transformers.Trainer in one process, without `launch`, fsdp or deepspeed.")
    asked = args.mixed_precision.replace("no", "")
    if asked == "fp16" and is_tpu:
        raise ValueError("TPUs do not support fp16. Remove `fp16=True` from the TrainingArguments.")
    if not isinstance(trainer, _Prepared):
        trainer.__class__ = type(type(trainer).__name__, (_Prepared, type(trainer)), {})
        trainer._given = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    trainer._acc, trainer._checkpoints, trainer._precision = acc, checkpoints, asked or acc.precision
    trainer._given["the precision"] = asked or strategy.asked["precision"]

    vars(args)["_setup_devices"] = acc.device
    if acc._name != "cuda":  # With several GPUs, the Trainer goes on using DataParallel.
        args._n_gpu, trainer._train_batch_size = 1, args.per_device_train_batch_size
    args.dataloader_pin_memory = trainer.accelerator.device_placement = False  # `acc.shard` does both.
    args.logging_nan_inf_filter &= not is_tpu  # It reads the loss in every step.
    trainer.accelerator.native_amp = trainer._precision != "fp32"
    trainer.accelerator.scaler = (
        torch.amp.GradScaler(acc.device.type) if trainer._precision == "fp16" else None
    )
    # A quantised model, or one that was loaded onto several GPUs, must stay as it is.
    if not (trainer.is_model_parallel or getattr(trainer.model, "is_quantized", False)):
        trainer._move_model_to_device(trainer.model, acc.device)
    if trainer.optimizer:
        moving.follow_model(trainer.optimizer, acc.device, [trainer.model])
    strategy.backend.seed(args.seed)
    if acc.device_count > 1:
        print_line(
            f"The batch size of {args.train_batch_size} is global: each batch is split over the "
            f"{acc.device_count} cores, so the results are those of one device."
        )
    return trainer
