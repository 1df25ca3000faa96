"""`crop_and_flip` in a training step that is split over the devices."""

import io
import logging
from pathlib import Path

import keras
import numpy as np

import kit
from tests.crops import IMAGES, moves
from tests.keras.worker import on

ROWS = np.arange(len(IMAGES), dtype="int32")
traces = []


class Keep(keras.layers.Layer):
    """Shows what the training step saw, as the gradient of its weights."""

    def build(self, shape):
        self.seen = self.add_weight(IMAGES.shape, "zeros")

    def call(self, inputs):
        images, rows = inputs
        traces.append(None)
        return keras.ops.sum(images * keras.ops.take(self.seen, rows, axis=0), (1, 2, 3))

    def compute_output_shape(self, shapes):
        return shapes[1]


def trained_on(runtime, model):
    model.layers[-1].seen.assign(np.zeros_like(IMAGES))
    runtime.fit(model, (IMAGES, ROWS), np.zeros(len(IMAGES)), batch_size=64, verbose=0)
    return tuple(moves(np.rint(model.layers[-1].seen.numpy())))


@on("jax", "tensorflow")
def case_each_image_gets_its_own_move_in_training_only_without_retracing(several, folder, patch):
    logger, logged = logging.getLogger("tensorflow"), io.StringIO()
    patch.setattr(logger, "handlers", [logging.StreamHandler(logged)])
    with several.scope():
        images, rows = keras.Input(IMAGES.shape[1:]), keras.Input((), dtype="int32")
        layer = kit.keras.crop_and_flip(padding=1)
        model = keras.Model((images, rows), Keep()((layer(images), rows)))
        model.compile(keras.optimizers.SGD(64.0), lambda _, output: -output)
        alone = keras.Sequential(
            [keras.Input(IMAGES.shape[1:]), kit.keras.crop_and_flip(padding=2, flip=False)]
        )

    first, before = trained_on(several, model), len(traces)
    second = trained_on(several, model)
    assert len(set(first)) == 18
    assert first != second
    assert len(traces) == before
    np.testing.assert_array_equal(several.predict(alone, IMAGES, batch_size=100), IMAGES)
    alone.save(Path(folder, "model.keras"))
    loaded = keras.saving.load_model(Path(folder, "model.keras"))
    assert set(moves(loaded(IMAGES, training=True), 2)) == {(*at, False) for at in np.ndindex(5, 5)}
    assert "retracing" not in logged.getvalue()
    images, masks = kit.keras.crop_and_flip(padding=1)(IMAGES, IMAGES[..., 0].astype("int32"), training=True)
    assert len(set(moves(images))) > 9
    np.testing.assert_array_equal(masks, np.asarray(images)[..., 0])
