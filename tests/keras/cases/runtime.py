"""On both back ends, several devices must equal plain Keras on one."""

import contextlib
import io

import keras
import numpy as np
import pytest
from keras import layers

import kit
from kit.errors import KitError
from tests.keras.cases.models import (
    WEIGHTS,
    X,
    Y,
    assert_close,
    assert_trains_alike,
    classifier,
    one_device,
    twins,
)
from tests.keras.worker import on


@on("jax", "tensorflow")
def case_batch_norm_when_the_last_batch_is_one_row_short():
    assert_trains_alike(lambda: classifier(layers.BatchNormalization()), X[:15], Y[:15], batch_size=8)


@on("jax", "tensorflow")
def case_uneven_last_batches_with_weights_and_batch_norm():
    def make():
        return classifier(layers.BatchNormalization(), weighted_metrics=["accuracy"])

    validation = (X[:17], Y[:17], WEIGHTS[:17])  # ends with a batch of one row
    model, _ = assert_trains_alike(
        make, X, Y, batch_size=16, sample_weight=WEIGHTS, validation_data=validation
    )
    assert not model.layers[1].get_config().get("synchronized")


@on("jax", "tensorflow")
def case_odd_batch_size_with_class_weights_and_a_split():
    # 40 training rows: three batches of 13 and one of a single row.
    assert_trains_alike(classifier, X, Y, batch_size=13, class_weight={0: 3.0, 2: 0.5}, validation_split=0.24)


@on("jax", "tensorflow")
def case_a_summed_loss_and_several_steps_to_a_call(several):
    def make():
        loss = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
        return classifier(loss=loss, steps_per_execution=2)

    model, plain = assert_trains_alike(make, X[:19], Y[:19], batch_size=7)
    with one_device():
        assert_close(several.predict(model, X[:19], batch_size=7), np.asarray(plain(X[:19])))
    assert model.steps_per_execution == 2


@on("jax", "tensorflow")
def case_evaluate_and_predict_take_any_rows(several):
    model, plain = twins(classifier)
    with one_device():
        scores = np.asarray(plain(X))
        penalty = float(plain.losses[0])
    for rows, batch_size in [(53, 16), (53, 1024), (1, 16)]:
        assert_close(several.predict(model, X[:rows], batch_size), scores[:rows])
        expected = {
            "loss": penalty - np.log(scores[np.arange(rows), Y[:rows]]).mean(),
            "accuracy": (scores.argmax(1) == Y)[:rows].mean(),
        }
        assert_close(several.evaluate(model, X[:rows], Y[:rows], batch_size=batch_size), expected)
    assert several.predict(model, X[:0]).shape == (0, 3)


@on("jax", "tensorflow")
def case_several_inputs_and_outputs(several):
    class Penalty(layers.Layer):
        def call(self, rows):
            self.add_loss(keras.ops.mean(rows**2))  # NaN on a device without rows
            return rows

    def make():
        inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
        joined = Penalty()(layers.Dense(4)(layers.Concatenate()(list(inputs.values()))))
        model = keras.Model(inputs, {name: layers.Dense(1, name=name)(joined) for name in ("p", "q")})
        model.compile("sgd", {"p": "mse", "q": "mae"})
        return model

    x, y = {"a": X[:17, :2], "b": X[:17, 2:]}, {"p": X[:17, :1], "q": WEIGHTS[:17, None]}
    model, plain = twins(make)
    several.fit(model, x, y, batch_size=16, shuffle=False, verbose=0)
    with one_device():
        plain.fit(x, y, batch_size=16, shuffle=False, verbose=0)
        # In one batch, since plain Keras on TensorFlow averages each output's loss by batches, not rows.
        expected = plain.evaluate(x, y, batch_size=17, verbose=0, return_dict=True)
        outputs = plain.predict(x, verbose=0)
    assert_close(several.evaluate(model, x, y, batch_size=16), expected)
    assert_close(several.predict(model, x, batch_size=16), outputs)


@on("jax", "tensorflow")
def case_early_stopping_sees_exact_metrics_and_the_dashboard_counts_rows(several):
    from kit.display import Dashboard

    with several.scope():
        model = classifier()
    stop = keras.callbacks.EarlyStopping(min_delta=10, patience=2, restore_best_weights=True)
    counted, printed, advance = [], io.StringIO(), Dashboard.advance

    def spy(board, examples, *, steps):
        counted.append((examples, steps))
        advance(board, examples, steps=steps)

    options = {"validation_data": (X[:19], Y[:19]), "callbacks": [stop, kit.keras.dashboard()]}
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(printed):
        patch.setattr(Dashboard, "advance", spy)
        history = several.fit(model, X, Y, 16, 9, **options).history
    assert len(history["loss"]) == 3
    assert_close(several.evaluate(model, X[:19], Y[:19], batch_size=16)["loss"], history["val_loss"][0])
    assert np.sum(counted, axis=0).tolist() == [3 * 53, 3 * 4]
    assert f"val_loss {history['val_loss'][2]:.4f}" in printed.getvalue()
    assert "Epoch 1/9" not in printed.getvalue()


@on("jax", "tensorflow")
def case_failures_leave_the_weights(several):
    class Fail(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            raise ZeroDivisionError

    with several.scope():
        model = classifier()
    before = model.get_weights()
    for call in (several.fit, several.evaluate):
        with pytest.raises((ValueError, RuntimeError), match="shape"):  # by Keras's version
            call(model, X[:, :4], Y, verbose=0)
    with pytest.raises(ValueError, match="shape"):
        several.predict(model, X[:, :4])
    with pytest.raises(ZeroDivisionError):
        several.evaluate(model, X[:8], Y[:8], callbacks=[Fail()])
    assert_close(model.get_weights(), before)
    assert np.isfinite(several.evaluate(model, X[:8], Y[:8])["loss"])


@on("jax", "tensorflow")
def case_mistakes_are_named(several):
    with one_device():
        stray = classifier()
    with pytest.raises(KitError, match=r"inside `with runtime\.scope"):
        several.fit(stray, X, Y)
    with several.scope():
        model = classifier()
    if several.backend == "jax":
        with one_device():
            model.compile("adam", "sparse_categorical_crossentropy")
        with pytest.raises(KitError, match="and compile it, inside"):
            several.fit(model, X, Y)
        assert several.predict(model, X).shape == (53, 3)
    with pytest.raises(ValueError, match="batch_size is 0"):
        several.fit(model, X, Y, batch_size=0)
    with pytest.raises(ValueError, match="no rows"):
        several.evaluate(model, X[:0], Y[:0])
    with pytest.raises(TypeError, match=r"keras\.Model first"):
        several.predict(X, model)
    legacy = type("Adam", (), {"__module__": "tf_keras.src.optimizers.adam"})()
    with pytest.raises(KitError, match=r"tf_keras \(Keras 2\)"), several.scope():
        model.compile(legacy, "mse")
    with pytest.raises(KitError, match=r"tf_keras \(Keras 2\)"):
        several.fit(legacy, X, Y)
    other = "jax" if several.backend == "tensorflow" else "tensorflow"
    with pytest.raises(KitError, match=f"already imported with the {several.backend} back end"):
        kit.keras.setup(other)


@on("jax_with_others", "tensorflow")
def case_tf_data(several):
    tf = pytest.importorskip("tensorflow")

    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    unknown_length = rows.take(19).filter(lambda *_: True).batch(16)
    model, plain = assert_trains_alike(classifier, rows.batch(16), validation_data=unknown_length)
    with one_device():
        assert_close(several.predict(model, rows.batch(16)), np.asarray(plain(X)))
