"""Keras, TensorFlow and JAX on several devices."""

from kit.runtime.hints.hint import Hint

_USE_JAX = 'Restart, and call `kit.setup("keras")` before importing Keras: it reaches the TPU through JAX.'
_WEIGHTS_DESTROYED = Hint(
    "weights-destroyed",
    r"Array has been deleted|buffer has been deleted or donated",
    "An array has been freed. Keras on JAX loses a model's weights when fit, evaluate or predict fails "
    "midway.",
    "Rebuild the model or load its weights again, and mend the earlier error.",
)

ERRORS = (
    Hint(
        "tensorflow-without-tpu",
        r"No OpKernel was registered to support Op '\w*TPU|Op type not registered '\w*TPU",
        "This TensorFlow has no TPU kernels. Neither Colab nor Kaggle ships a build that does.",
        _USE_JAX,
    ),
    Hint(
        "no-tpu-in-cluster",
        r"TPUs not found in the cluster|No TPU devices? (were )?found",
        "The framework sees no TPU: none is attached, or this build cannot drive it.",
        f"Check with `kit.doctor()`. {_USE_JAX}",
    ),
    Hint(
        "dead-tpu-address",
        r"UnavailableError.{0,200}failed to connect to all addresses",
        "Nothing answers at the `grpc://` address. Remote TPU Nodes no longer exist on Colab or Kaggle.",
        f"Remove the address. {_USE_JAX}",
    ),
    Hint(
        "keras-3-tpu-strategy",
        # The same opening also reports a missing file.
        r"NotFoundError: Graph execution error(?!.{0,5000}No such file)",
        "If this is Keras 3 under `TPUStrategy`: that pairing is reported to fail so, for no confirmed "
        "reason. Off a TPU, the message's last lines name what was not found.",
        f"On a TPU, install tensorflow-cpu in place of tensorflow. {_USE_JAX}",
    ),
    Hint(
        "uneven-batch",
        r"dimension \d+ should be divisible by \d+|array axis \d+ is partitioned \d+ times|IndivisibleError",
        "JAX splits each batch evenly over the devices, and this one, probably the last, does not divide.",
        "Use `runtime.fit`, `runtime.evaluate` and `runtime.predict` from `kit.keras.setup()`, which take "
        "any number of rows. Rebuild or reload the model first: a failed evaluate or predict destroys its "
        "weights.",
    ),
    _WEIGHTS_DESTROYED,
    _WEIGHTS_DESTROYED._replace(
        pattern=r"'NoneType' object is not callable", where=r"keras/src/backend/common/variables\.py"
    ),
    Hint(
        "keras-torch-xla",
        r"no attribute '?xla_device_count",
        "Keras 3.16's torch back end calls a function that torch_xla does not have.",
        'Call `kit.setup("keras")` before importing Keras, or set KERAS_TORCH_DEVICE=cpu.',
    ),
)
