"""What Keras's own objects add to a run's identity."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from keras.optimizers import SGD, schedules
from PIL import Image

from kit.errors import KitError
from tests.keras.cases import devices
from tests.keras.cases.models import LOSS, X, Y
from tests.keras.cases.resume.sessions import At, Cut, cut_off, fit, small
from tests.keras.worker import on


@on("jax")
def case_changes_are_named_and_once_accepted_they_win(one, folder):
    with pytest.raises(Cut):
        fit(small(), folder, callbacks=[At(1, 3, cut_off)])
    for model, data, options, message in [
        (small(SGD(0.5)), (), {}, "learning_rate was 0.1 and is now 0.5"),
        (small(SGD(schedules.CosineDecay(0.1, 9))), (), {}, "is now CosineDecay"),
        (small(SGD(0.1, momentum=0.5)), (), {}, "optimizer's momentum was 0.0"),
        (small(), (), {"batch_size": 4}, "batch_size was 8 and is now 4"),
        (small(), (X[::-1], Y), {"batch_size": 8}, "x has other contents"),
        (small(units=4), (), {"accept_changes": True}, r"another model.*\(5, 3\).*\(5, 4\)"),
    ]:
        before = model.get_weights()
        with pytest.raises(KitError, match=message):
            fit(model, folder, *data, **options)
        np.testing.assert_equal(model.get_weights(), before)
    model, at = small(SGD(0.5)), At()
    history, said = fit(model, folder, batch_size=16, accept_changes=True, callbacks=[at])
    assert (float(model.optimizer.learning_rate), history.epoch) == (0.5, [0, 1, 2])
    assert at.steps == [(epoch, step) for epoch in (1, 2) for step in range(4)]
    assert (int(model.optimizer.iterations), "new settings" in said) == (18, True)
    assert "already finished" in fit(small(SGD(0.5)), folder, batch_size=16)[1]


@on("jax")
def case_changed_schedules_are_named(one, folder):
    def rising(top):
        class Rising(schedules.LearningRateSchedule):
            def __call__(self, step):
                return top * keras.ops.cast(step, "float32")

        return small(SGD(Rising()))

    fit(rising(0.01), folder / "steps", epochs=1)
    with pytest.raises(KitError, match=r"top was 0\.01 and is now 0\.02"):
        fit(rising(0.02), folder / "steps")
    with pytest.raises(Cut):
        fit(small(), folder, callbacks=[callbacks.LearningRateScheduler(lambda _: 0.5), At(0, 3, cut_off)])
    options = {"epochs": 1, "callbacks": [callbacks.LearningRateScheduler(lambda _: 0.25)]}
    with pytest.raises(KitError, match=r"LearningRateScheduler\[0\] has other code"):
        fit(small(), folder, **options)
    assert fit(small(), folder, accept_changes=True, **options)[0].history["learning_rate"] == [0.25]


def functional(skip=True, factor=0.5, activation=keras.ops.tanh, width=5):
    with devices.latest.scope():
        inputs = keras.Input((5,))
        base = keras.Sequential([layers.Dense(width, activation), layers.Dense(5)])
        base.trainable = False
        hidden = layers.Lambda(lambda x: x + 1)(base(inputs))
        outputs = layers.Dense(3, "softmax")(factor * hidden + (inputs if skip else hidden))
        model = keras.Model(inputs, outputs)
        model.compile("sgd", LOSS)
    return model


@on("jax")
def case_a_functional_model_is_known_by_its_connections_and_not_by_its_names(one, folder):
    fit(functional(), folder, epochs=1)
    assert "already finished" in (said := fit(functional(), folder, epochs=1)[1])
    assert "Not compared" not in said, said
    for change in ({"skip": False}, {"factor": 0.25}, {"activation": lambda x: x * x}):
        with pytest.raises(KitError, match=r"connections|activation"):
            fit(functional(**change), folder, epochs=1)


@on("tensorflow")
def case_a_tf_data_pipeline_is_known_by_its_tensors_and_its_functions(one, folder):
    import tensorflow as tf

    def pipeline(y=Y, scale=2.0, size=8):
        rows = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(53)
        return rows.map(lambda x, y: (scale * x, y), tf.data.AUTOTUNE).batch(size)

    fit(small(), folder, pipeline(), epochs=1, shuffle=False)
    said = fit(small(), folder, pipeline().prefetch(2), epochs=1, shuffle=False)[1]
    assert "already finished" in said
    assert "Not compared" not in said, said
    relabelled = Y.copy()
    relabelled[50] = (Y[50] + 1) % 3
    for change, words in [
        ({"y": relabelled}, "other contents"),
        ({"scale": 3.0}, "scale was"),
        ({"size": 4}, "rows"),
    ]:
        with pytest.raises(KitError, match=words):
            fit(small(), folder, pipeline(**change), epochs=1, shuffle=False)


@on("tensorflow")
def case_a_folder_of_images_is_known_by_its_files_and_not_by_their_order(one, folder):
    def session(name, shade):
        for number in range(6):
            (path := folder / name / f"{number % 2}/{number}.bmp").parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2), (shade * (number == 5), 0, 0)).save(path)
        images = keras.utils.image_dataset_from_directory(folder / name, image_size=(2, 2), verbose=False)
        model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return fit(model, folder / "run", images, epochs=1, shuffle=False)[1]

    session("here", 0)
    assert "already finished" in session("there", 0)
    with pytest.raises(KitError, match="other contents"):
        session("here", 9)
