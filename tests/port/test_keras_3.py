"""Idioms of Keras 2 that fail in Keras 3 although every name in them exists."""

import pytest

from tests.port.porting import found, notebook, port_notebook, rewritten, sources

START = "import numpy as np\nimport keras\nfrom keras import layers\nmodel = keras.Sequential()\n"
ACCURACY = "model.compile(metrics=['accuracy'])\n"
SCHEDULE = "import tensorflow as tf\nkeras.callbacks.LearningRateScheduler(lambda e: "
LAYER = "class A(keras.Layer):\n    def call(self, x, training):\n        return layers.Dropout(0.1)(x, "
REWRITES = [
    ("m = 'mae'\nmodel.compile(metrics=@@)", "m", "[m]"),
    ("model.compile(weighted_metrics=@@)", "keras.metrics.AUC()", "[keras.metrics.AUC()]"),
    ("model.compile('sgd', 'mse', @@)", "['mae']", "metrics=['mae']"),
    ("model.compile(loss='@@')", "huber_loss", "huber"),
    (ACCURACY + "d = h.history\nd['val_@@'], logs.get('@@'), settings['acc']", "acc", "accuracy"),
    ("h.history['@@'], settings['lr']", "lr", "learning_rate"),
    ("model.save_weights(f'{n}@@')\nmodel.load_weights(f'{n}@@')", ".h5", ".weights.h5"),
    ("p = a + 'w@@'\nkeras.callbacks.ModelCheckpoint(p)", ".hdf5", ".keras"),
    ("model.compile(loss='mse')\nmodel.save('m@@')\nkeras.models.load_model('m@@')", ".h5", ".keras"),
    ("keras.Input(shape=@@)", "(4)", "(4,)"),
    ("keras.Input(@@)", "x.shape[1]", "(x.shape[1],)"),
    (
        "keras.Sequential([@@)])",
        "layers.Embedding(9, 2, input_length=n",
        'keras.Input(shape=(n,), dtype="int32"), layers.Embedding(9, 2',
    ),
    ("self.add_weight(@@)", "'w', (4,)", "name='w', shape=(4,)"),
    (LAYER + "@@)", "training", "training=training"),
    ("layers.Activation(@@)", "tf.nn.relu", '"relu"'),
    ("keras.losses.Huber(reduction=@@)", "keras.losses.Reduction.NONE", '"none"'),
    ("keras.optimizers.Adam(@@)", "lr=0.1, epsilon=None", "learning_rate=0.1"),
    ("for layer in model.layers: layer.@@", "output_shape", "output.shape"),
    ("keras.Model(model.@@, y)", "input", "inputs[0]"),
    ("n = @@", "x.get_shape().as_list()", "list(x.shape)"),
    ("y = @@", "model(x).numpy()", "keras.ops.convert_to_numpy(model(x))"),
    ("m = keras.metrics.Mean()\nm.@@()", "reset_states", "reset_state"),
    (
        "@@)",
        "model.fit(d, steps_per_epoch=n / 8",
        "import math\nruntime.fit(model, d, steps_per_epoch=math.ceil(n / 8)",
    ),
    ("@@)", "model.predict([10.0]", "runtime.predict(model, np.array([10.0])"),
    (SCHEDULE + "@@)", "tf.math.exp(-e)", "float(tf.math.exp(-e))"),
    ("from keras.optimizers import *\nAdam(@@=0.1)", "lr", "learning_rate"),
    ("@@f()", "assert tf.__version__ > '2'\n", ""),
]
UNCHANGED = [
    "model.compile('sgd', 'mse', [0.5, 0.5], metrics=mine)",
    "logs['lr'] = 1\nh.history['lr']",
    "model.compile(metrics=['acc'])\nh.history['acc']",
    "model.save('m.h5')",
    "keras.Input(x.shape[1:]), keras.Input(size)",
    "cfg.optimizer.lr, model.output_shape",
]
FINDINGS = [
    ("model.save_weights('w.h5')\nupload('w.h5')", "todo:file-name"),
    ("model.load_weights('w.h5')\nmodel.save_weights('w.h5')", "todo:file-name"),
    ("model.save('folder')", "todo:file-name"),
    ("model.save_weights(name())", "warning:file-name"),
    ("two = keras.Model(a, [b, c])\ntwo.compile(metrics=['mae'])", "todo:metrics"),
    ("model.fit(x, class_weight='auto')", "todo:class-weight"),
    ("model.add(layers.TextVectorization())", "todo:text-in-model"),
    ("model.add(layers.LSTM(2))\nmodel.add(layers.LSTM(2, batch_input_shape=s))", "todo:removed"),
    ("class C(keras.callbacks.Callback):\n    def f(self, m): self.model = m", "todo:removed"),
    ("def f(m): return m.predict_classes(x)", "todo:removed"),
    ("tf.saved_model.save(model, 'a')", "todo:removed"),
    ("def g(a): return tf.abs(a)\ndef f(a, b): return g(a)\nmodel.compile(loss=f)", "todo:needs-tensorflow"),
    ("model.fit(x)", "note:resume"),
]


@pytest.mark.parametrize(("code", "old", "new"), REWRITES, ids=range(len(REWRITES)))
def test_rewrite(code, old, new):
    assert rewritten(START, code.replace("@@", old)) == code.replace("@@", new)


@pytest.mark.parametrize("code", UNCHANGED, ids=range(len(UNCHANGED)))
def test_look_alikes_stay(code):
    assert rewritten(START, code) == code


@pytest.mark.parametrize(("code", "finding"), FINDINGS, ids=range(len(FINDINGS)))
def test_finding(code, finding):
    assert finding in found(START, code)


def test_a_notebook_gets_each_missing_import_once(tmp_path):
    fit = "model.fit(np.ones(8), steps_per_epoch=8 / 3)\nkeras.preprocessing.text.Tokenizer()"
    result, document = port_notebook(tmp_path, notebook(START, *[fit] * 15))
    assert not {"undefined-name", "not-rewritten"} & {finding.code for finding in result.findings}
    lines = "\n".join(sources(document)).splitlines()
    assert (lines.count("import math"), lines.count("import tensorflow")) == (1, 1)
