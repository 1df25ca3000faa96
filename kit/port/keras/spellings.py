"""Where things were in TensorFlow 1 and 2 and in Keras 2, and where they are in Keras 3."""

from __future__ import annotations

import re

RESOLVER = re.compile(r"tensorflow\..*\.TPUClusterResolver(\.connect)?$")
STRATEGY = re.compile(r"tensorflow\..*\.((TPU|TPUDistribution|Mirrored|OneDevice)Strategy|get_strategy)$")
CONNECT = re.compile(
    r"tensorflow\..*\.(experimental_connect_to_(cluster|host)|(initialize|shutdown)_tpu_system)$"
)

_HOMES = re.compile(r"(tensorflow(\.python|\.compat\.v[12]|\.contrib)?\.)?keras\b")
_MOVED = {
    r"\.layers\.(core|convolutional|pooling|normalization|recurrent|embeddings|merge|wrappers|noise"
    r"|advanced_activations|experimental\.preprocessing)\b": ".layers",
    r"\.utils\.(np_utils|vis_utils|data_utils|generic_utils)\b": ".utils",
    r"\.engine\.(\w+\.)?(?=(Layer|InputSpec|Input|Model)$)": ".",
    r"\.optimizers\.(legacy|experimental)\b": ".optimizers",
    r"\.mixed_precision\.experimental\b": ".mixed_precision",
    r"\.Convolution([123]D)$": r".Conv\1",
}
# What keras.backend still has. The rest were TensorFlow operations.
_BACKEND = (
    "backend|clear_session|epsilon|floatx|image_data_format|is_keras_tensor|set_\\w+(?<!value)(?<!session)$"
)
_GONE = re.compile(
    rf"keras\.(backend\.(?!{_BACKEND})|preprocessing\.(text\b|image\.(ImageDataGenerator|\w*Iterator)"
    r"|sequence\.(?!pad_sequences))|experimental|engine|estimator|wrappers\.scikit_learn"
    r"|layers\.(CuDNN|LocallyConnected)|utils\.multi_gpu_model)"
)


def in_keras_3(name: str) -> str:
    """The Keras 3 spelling of a name from any Keras; empty for a name from elsewhere."""
    if not (home := _HOMES.match(name)):
        return ""
    name = "keras" + name[home.end() :]
    for old, new in _MOVED.items():
        name = re.sub(old, new, name)
    return name


def is_gone(name: str) -> bool:
    """Whether only tf.keras still has this, if anything does."""
    return bool(_GONE.match(in_keras_3(name)))
