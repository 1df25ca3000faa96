"""`acc.prepare(trainer)` with a `transformers.Trainer`. Each case takes an Accelerator."""

import contextlib
import io
import json
import random
import shutil
import signal
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import kit
from kit.errors import KitError
from kit.pytorch import Accelerator, bucketed
from kit.pytorch.nested import to_cpu
from tests.lifecycle.rules import contents, kaggle_version
from tests.pytorch.pretrained.tiny import WORDS, bert, gpt, library, tokenizer

QUIET = {"report_to": [], "disable_tqdm": True, "logging_steps": 2}


def texts(count):
    draw = random.Random(count)
    lengths = [draw.randint(3, 8) for _ in range(count)]
    return [{"input_ids": draw.choices(range(1, WORDS), k=n), "attention_mask": [1] * n} for n in lengths]


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(1) == results.label_ids).mean()}


def classifier(dropout=0.0, label=0, callbacks=None, **settings):
    """It takes three steps in each of two epochs, and the last batch has three rows."""
    hub, model = library("transformers"), bert()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = dropout
    rows = [{**row, "label": (number + label) % 2} for number, row in enumerate(texts(11))]
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 2}
    usual = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "eval_strategy": "epoch", **sizes, **QUIET}
    return hub.Trainer(
        model,
        hub.TrainingArguments("out", **usual | settings),
        bucketed(hub.DataCollatorWithPadding(tokenizer()), (8,)),
        rows,
        rows[:7],
        compute_metrics=accuracy,
        callbacks=callbacks,
    )


def instructed(dtype=torch.float32, **settings):
    """LoRA with accumulation, on answers of different lengths after masked prompts."""
    hub, peft = library("transformers"), library("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    rows = [{**row, "labels": [-100, -100, *row["input_ids"][2:]]} for row in texts(16)]
    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    return hub.Trainer(
        peft.get_peft_model(gpt().to(dtype), lora),
        hub.TrainingArguments("out", learning_rate=0.01, adam_epsilon=1e-3, **usual | QUIET | settings),
        bucketed(hub.DataCollatorForSeq2Seq(tokenizer()), (8,)),
        library("datasets").Dataset.from_list(rows),
    )


@contextlib.contextmanager
def without_torch_xla():
    """Make transformers and accelerate act as on a machine that has only a CPU."""
    ours, theirs = library("transformers.utils.import_utils"), library("accelerate.utils.imports")
    with contextlib.ExitStack() as stack:
        for module, name, value in ((ours, "USE_TORCH_XLA", "0"), (theirs, "_torch_xla_available", False)):
            stack.callback(module.is_torch_xla_available.cache_clear)
            stack.enter_context(mock.patch.object(module, name, value))
            module.is_torch_xla_available.cache_clear()
        yield


def weights(trainer):
    return to_cpu(trainer.model.state_dict())


def log(trainer):
    kept = ("loss", "eval_loss", "eval_accuracy", "grad_norm", "learning_rate")
    return [[row["step"], *(row[k] for k in kept if k in row)] for row in trainer.state.log_history[:-1]]


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(weights(found), weights(expected), atol=tolerance, rtol=0)
    torch.testing.assert_close(log(found), log(expected), atol=10 * tolerance, rtol=10 * tolerance)


def at_step(number, action):
    class Callback(library("transformers").TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step + 1 == number:
                action()

    return Callback()


def session(acc, checkpoints, make=classifier, stop_at=None, **settings):
    """Return the trained Trainer and the number of its steps. `stop_at` presses the stop button."""
    trainer, before = acc.prepare(make(**settings), checkpoints=checkpoints), acc._strategy.steps
    trainer.add_callback(at_step(stop_at, lambda: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt) if stop_at else contextlib.nullcontext():
        trainer.train()
    return trainer, acc._strategy.steps - before


def case_a_classifier_equals_the_plain_trainer_and_predicts_each_row_once(acc):
    with without_torch_xla():
        (plain := classifier(use_cpu=True)).train()
        expected = plain.predict(plain.train_dataset)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        trainer, inputs = acc.prepare(classifier()), []
    trainer.model.register_forward_pre_hook(lambda _, __, named: inputs.append(named), with_kwargs=True)
    trainer.train()
    assert_same(trainer, plain)
    assert inputs[0]["input_ids"].device.type == acc.device.type
    assert ("batch size of 4 is global" in said.getvalue()) == (acc.device_count > 1)
    if acc.device_count > 1:
        assert library("kit.pytorch.xla.backend").split_axis(inputs[0]["input_ids"]) == 0
    found = trainer.predict(trainer.train_dataset)
    assert found.predictions.shape == (11, 2)
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-4)
    assert found.label_ids.tolist() == expected.label_ids.tolist()
    trainer.save_model("saved")
    torch.testing.assert_close(type(plain.model).from_pretrained("saved").state_dict(), weights(trainer))


def case_instruction_tuning_equals_the_plain_trainer_also_after_a_stop(acc):
    with without_torch_xla():
        (plain := instructed(use_cpu=True)).train()
    session(acc, kit.Checkpoints("run"), instructed, stop_at=1)
    trainer, steps = session(acc, kit.Checkpoints("run"), instructed)
    assert steps == 3
    torch.testing.assert_close(weights(trainer), weights(plain), atol=1e-5, rtol=0)
    assert all(each.any() for name, each in weights(trainer).items() if "lora_B" in name)
    # It is transformers' own format, so the plain Trainer continues it.
    with without_torch_xla():
        (resumed := instructed(use_cpu=True)).train("run/checkpoint-1")
    torch.testing.assert_close(weights(resumed), weights(plain), atol=1e-5, rtol=0)


def case_mixed_precision_trains_half_weights_and_steady_steps_compile_nothing(acc):
    acc, seen = Accelerator(acc._name, "fp16" if acc.device.type == "gpu" else "bf16"), []
    trainer = acc.prepare(instructed(torch.bfloat16, num_train_epochs=5, logging_steps=99))
    layer = trainer.model.get_output_embeddings()
    layer.register_forward_hook(lambda *call: seen.append((call[2].dtype, acc._strategy.backend.compiles())))
    trainer.train()
    assert {dtype for dtype, _ in seen} == {acc._dtype}
    assert seen[-1][1] == seen[8][1]
    adapters = [each for name, each in weights(trainer).items() if "lora_B" in name]
    assert all(each.dtype is torch.float32 and 0 < each.abs().max() < 0.1 for each in adapters)


def case_a_stopped_run_resumes_bit_for_bit_and_a_finished_one_trains_nothing(acc):
    whole, _ = session(acc, kit.Checkpoints("whole"), dropout=0.3)
    for stop_at, expected in ((2, 2), (3, 1), (None, 3), (None, 0)):
        trainer, steps = session(acc, kit.Checkpoints("cut"), stop_at=stop_at, dropout=0.3)
        assert steps == expected
    torch.testing.assert_close(weights(trainer), weights(whole), atol=0, rtol=0)
    assert [row for row in log(trainer) if len(row) == 3] == [row for row in log(whole) if len(row) == 3]
    assert sorted(path.name for path in Path("cut").iterdir()) == [
        "checkpoint-3",
        "checkpoint-6",
        "kit-run.json",
    ]
    trainer.train()  # The same cell runs again.
    torch.testing.assert_close(weights(trainer), weights(whole), atol=0, rtol=0)


def another_experiment_is_refused_or_gets_its_own_folder(acc):
    session(acc, kit.Checkpoints("run"), stop_at=2)
    before = contents("run")
    for words, edit in {
        "learning_rate was 0.01 and is now 0.02": {"learning_rate": 0.02},
        "batch size was 4 and is now 2": {"per_device_train_batch_size": 2},
        "num_train_epochs was 2 and is now 3": {"num_train_epochs": 3},
        "seed was 42 and is now 1": {"seed": 1},
        "was 0.0 and is now 0.1": {"dropout": 0.1},
        "the data": {"label": 1},
    }.items():
        with pytest.raises(KitError, match=words):
            session(acc, kit.Checkpoints("run"), **edit)
    assert contents("run") == before
    shutil.copytree("run", "copy")
    assert (
        session(acc, kit.Checkpoints("run"), logging_steps=1, dataloader_num_workers=0, run_name="a")[1] == 4
    )
    changed, _ = session(
        acc, kit.Checkpoints("copy", accept_changes=True), learning_rate=0.06, logging_steps=1
    )
    assert changed.state.log_history[1]["learning_rate"] == pytest.approx(0.04)
    named = [session(acc, kit.Checkpoints.named("a"), seed=seed)[1] for seed in (1, 2, 1)]
    assert named == [6, 6, 0]


def a_constant_rate_allows_more_epochs(acc):
    runs = [
        session(acc, kit.Checkpoints(folder), lr_scheduler_type="constant", num_train_epochs=epochs)
        for folder, epochs in (("run", 1), ("run", 2), ("whole", 2))
    ]
    assert [steps for _, steps in runs] == [3, 3, 6]
    torch.testing.assert_close(weights(runs[1][0]), weights(runs[2][0]), atol=0, rtol=0)


def kaggle_sessions_keep_the_best_model_and_the_patience(acc):
    def make():
        best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
        patience = [library("transformers").EarlyStoppingCallback(3)]
        steps = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
        return classifier(callbacks=patience, num_train_epochs=9, **best, **steps)

    with without_torch_xla():
        (plain := make()).train()
    assert (plain.state.best_global_step, plain.state.global_step) == (2, 8)
    for late_at, state in ((7, "out of time"), (None, "finished"), (None, "finished")):
        with kaggle_version(), mock.patch.object(time, "time", return_value=time.time()) as clock:
            trainer = acc.prepare(make(), checkpoints=kit.Checkpoints.named("a", hours=1, keep=1))
            trainer.add_callback(at_step(late_at, lambda: setattr(clock, "return_value", clock() + 3600)))
            trainer.train()
            assert (trainer.out_of_time, trainer.state.global_step) == (bool(late_at), late_at or 8)
            assert f'"{state}"' in json.dumps(json.loads(Path("kit-status.json").read_text()))
            kept = {path.name for path in Path("runs/a/run-1").glob("checkpoint-*")}
            assert kept == {"checkpoint-2", f"checkpoint-{late_at or 8}"}
        torch.testing.assert_close(weights(trainer), weights(plain))


def a_damaged_checkpoint_is_skipped_and_a_strangers_is_left_alone(acc):
    whole, _ = session(acc, kit.Checkpoints("run", (1, "iteration")))
    Path("run/checkpoint-6/model.safetensors").write_bytes(b"cut")
    with pytest.warns(UserWarning, match="model.safetensors is incomplete"):
        trainer, steps = session(acc, kit.Checkpoints("run"))
    assert steps == 1
    torch.testing.assert_close(weights(trainer), weights(whole), atol=0, rtol=0)
    with without_torch_xla():
        classifier().train()
    with pytest.raises(KitError, match="was not written under these checkpoints"):
        session(acc, kit.Checkpoints("out"))
    assert Path("out/checkpoint-6/optimizer.pt").exists()


def mistakes_are_named(acc):
    checkpoints = kit.Checkpoints("run")
    for objects in ([bert()], [classifier(), bert()]):
        with pytest.raises(TypeError, match="on its own"):
            acc.prepare(*objects, checkpoints=checkpoints)
    with pytest.raises(ValueError, match="resume_from="):
        acc.prepare(classifier(), checkpoints=checkpoints).train("elsewhere")
    with pytest.raises(KitError, match="diverged"), warnings.catch_warnings(action="ignore"):
        session(acc, checkpoints, learning_rate=float("inf"))


def a_rehearsal_is_short_evaluates_and_leaves_no_run(acc):
    with mock.patch.dict("os.environ", KIT_MAX_STEPS="2"):
        trainer, steps = session(acc, kit.Checkpoints("run"), eval_strategy="steps", eval_steps=99)
    assert steps == 2
    assert any("eval_accuracy" in row for row in trainer.state.log_history)
    assert not Path("run").exists()


# These do not depend on the device.
OF_THE_LIFE_CYCLE = [
    another_experiment_is_refused_or_gets_its_own_folder,
    a_constant_rate_allows_more_epochs,
    kaggle_sessions_keep_the_best_model_and_the_patience,
    a_damaged_checkpoint_is_skipped_and_a_strangers_is_left_alone,
    mistakes_are_named,
    a_rehearsal_is_short_evaluates_and_leaves_no_run,
]
