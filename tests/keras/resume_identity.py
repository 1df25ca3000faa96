"""What Keras's own objects add to a run's identity and state, on both back ends."""

import ast
import contextlib
import inspect
import textwrap

import keras
import pytest
from keras import callbacks, layers

import kit
from kit.errors import KitError
from kit.keras.resume.callbacks import _STATE
from tests.keras import resume_cases, resuming
from tests.keras.resume_cases import Cut, cut_off
from tests.keras.resume_stories import fit, in_a_folder, seeded
from tests.keras.resuming import LOSS, At, values


def functional(skip=True, factor=0.5, activation=keras.ops.tanh, width=5):
    with resume_cases.runtime.scope():
        inputs = keras.Input((5,))
        base = keras.Sequential([layers.Dense(width, activation), layers.Dense(5)])
        base.trainable = False
        hidden = layers.Lambda(lambda x: x + 1)(base(inputs))
        outputs = layers.Dense(3, "softmax")(factor * hidden + (inputs if skip else hidden))
        model = keras.Model(inputs, outputs)
        model.compile("sgd", LOSS)
    return model


@in_a_folder
def case_a_functional_model_is_known_by_its_connections_and_not_by_its_names(folder):
    fit(functional(), folder, epochs=1)
    assert "already finished" in (said := fit(functional(), folder, epochs=1)[1])
    assert "Not compared" not in said, said
    for change in ({"skip": False}, {"factor": 0.25}, {"activation": lambda x: x * x}):
        with pytest.raises(KitError, match=r"connections|activation"):
            fit(functional(**change), folder, epochs=1)


@in_a_folder
def case_frozen_weights_are_written_once(folder):
    fit(trained := functional(width=40_000), folder, epochs=1)
    (frozen,) = folder.glob("frozen-*.npz")
    assert max(path.stat().st_size for path in folder.glob("checkpoint-*")) < frozen.stat().st_size / 20
    fit(model := functional(width=40_000), folder, epochs=1)
    assert values(model) == values(trained)


@in_a_folder
def case_swapped_averages_resume(folder):
    def session(name, *more):
        model = seeded(keras.optimizers.SGD(0.1, use_ema=True))
        fit(model, folder / name, callbacks=[callbacks.SwapEMAWeights(swap_on_epoch=True), *more])
        return values(model)

    for step in (0, 3):
        with pytest.raises(Cut):
            session(str(step), At(1, step, cut_off))
        assert session(str(step)) == session("whole")


@in_a_folder
def case_a_named_run_keeps_its_callbacks_files_with_each_experiment(folder):
    def session(rate):
        checkpoints = kit.Checkpoints.named("a")
        saver = callbacks.ModelCheckpoint(checkpoints.folder / "best.keras", "loss", save_best_only=True)
        logger = callbacks.CSVLogger(checkpoints.folder / "log.csv")
        model = seeded(keras.optimizers.SGD(rate))
        resuming.fit(resume_cases.runtime, model, checkpoints, epochs=1, callbacks=[saver, logger])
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
