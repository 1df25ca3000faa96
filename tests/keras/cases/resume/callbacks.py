"""The state and the files of callbacks."""

import ast
import contextlib
import inspect
import textwrap
from pathlib import Path
from unittest import mock

import keras
import pytest
from keras import callbacks

import kit
from kit.errors import KitError
from kit.keras.resume.callbacks import _STATE
from tests.keras.cases.resume.sessions import (
    At,
    Cut,
    cut_off,
    fit,
    fit_with,
    seeded,
    small,
    values,
)
from tests.keras.worker import on


@on("jax")
def case_a_best_model_from_after_the_checkpoint_is_not_replaced_by_a_worse_one(one, folder):
    path = folder / "best.keras"

    def session(scores, *more):
        score = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]))
        saver = callbacks.ModelCheckpoint(path, "score", save_best_only=True, mode="min")
        fit(small(), folder, every=(1, "hour"), epochs=4, callbacks=[score, saver, *more])

    with pytest.raises(Cut):
        session([5.0, 1.0], At(2, 0, cut_off))
    best = path.read_bytes()
    # Cut off once more, between the note of a still better model and its file.
    replace = Path.replace
    with (
        mock.patch.object(Path, "replace", lambda old, new: cut_off() if new == path else replace(old, new)),
        pytest.raises(Cut),
    ):
        session([5.0, 3.0, 0.1])
    with pytest.raises(Cut):
        session([5.0, 3.0, 2.0], At(3, 0, cut_off))
    assert path.read_bytes() == best
    record = folder / "best-models.json"
    record.write_text((whole := record.read_text())[:20])
    with pytest.raises(KitError, match=r"best-models\.json is damaged"):
        session([5.0, 3.0, 2.0, 0.5])
    record.write_text(whole)
    session([5.0, 3.0, 2.0, 0.5])
    assert int(keras.saving.load_model(path).optimizer.iterations) == 28


@on("jax")
def case_a_lost_best_model_is_an_error_unless_it_is_trained_again(one, folder):
    path = folder / "best.keras"

    def session(*more):
        saver = callbacks.ModelCheckpoint(path, "loss", save_best_only=True)
        return fit(seeded(), folder, epochs=2, callbacks=[saver, *more])[0]

    replace = Path.replace
    with (
        mock.patch.object(Path, "replace", lambda old, new: cut_off() if new == path else replace(old, new)),
        pytest.raises(Cut),
    ):
        session()
    with pytest.raises(Cut):
        session(At(1, 2, cut_off))
    for lose in (lambda: path.write_text("another model"), path.unlink):
        lose()
        with pytest.raises(KitError, match=r"best\.keras, is missing or has changed.*best-models\.json"):
            session()
    (folder / "best-models.json").unlink()
    assert session().epoch == [0, 1]


@on("jax")
def case_swapped_averages_resume(one, folder):
    def session(name, *more):
        model = seeded(keras.optimizers.SGD(0.1, use_ema=True))
        fit(model, folder / name, callbacks=[callbacks.SwapEMAWeights(swap_on_epoch=True), *more])
        return values(model)

    for step in (0, 3):
        with pytest.raises(Cut):
            session(str(step), At(1, step, cut_off))
        assert session(str(step)) == session("whole")


@on("jax")
def case_a_named_run_keeps_its_callbacks_files_with_each_experiment(one, folder):
    def session(rate):
        checkpoints = kit.Checkpoints.named("a")
        saver = callbacks.ModelCheckpoint(checkpoints.folder / "best.keras", "loss", save_best_only=True)
        logger = callbacks.CSVLogger(checkpoints.folder / "log.csv")
        model = seeded(keras.optimizers.SGD(rate))
        fit_with(model, checkpoints, epochs=1, callbacks=[saver, logger])
        assert (checkpoints.folder / "log.csv").is_file()
        return float(keras.saving.load_model(checkpoints.folder / "best.keras").optimizer.learning_rate)

    with contextlib.chdir(folder):
        assert [session(rate) for rate in (0.5, 0.25, 0.5)] == [0.5, 0.25, 0.5]


# What Keras's callbacks assign while they run, but set again before they use it, or use only to print.
NOT_STATE = {
    "CSVLogger": "append_header csv_file writer",
    "ModelCheckpoint": "_current_epoch",
    "MonitorCallback": "monitor_op min_delta",
    "TensorBoard": "_called_in_fit _previous_epoch_iterations _train_accumulated_time _batch_start_time "
    "_epoch_start_time _batch_trace_context _is_tracing _should_write_train_graph",
}


@on("jax")
def case_all_the_state_of_keras_s_own_callbacks_is_saved():
    kinds = {kind for each in vars(callbacks).values() if inspect.isclass(each) for kind in each.__mro__[:-1]}
    unsaved = []
    for kind in kinds - {callbacks.Callback, callbacks.CallbackList, callbacks.ProgbarLogger}:
        hooks = [
            each for name, each in vars(kind).items() if name.startswith("on_") and inspect.isfunction(each)
        ]
        nodes = [
            node for hook in hooks for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(hook))))
        ]
        assigned = {
            n.attr
            for n in nodes
            if isinstance(n, ast.Attribute)
            and isinstance(n.ctx, ast.Store)
            and ast.unparse(n.value) == "self"
        }
        known = {*_STATE.get(kind, ()), *NOT_STATE.get(kind.__name__, "").split()}
        # These two restore the model themselves.
        if kind.__name__ not in ("BackupAndRestore", "OrbaxCheckpoint"):
            unsaved += [f"{kind.__name__}.{name}" for name in assigned - known]
    assert not unsaved, unsaved
