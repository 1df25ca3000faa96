"""Old Keras TPU code becomes Keras 3 code for `kit.keras`."""

from kit.port.keras import (
    arguments,
    check_names,
    check_tensorflow,
    connection,
    fit,
    housekeeping,
    imports,
    local_tpu,
    optimizers,
    precision,
    tpu_model,
)
from kit.port.keras.check_tensorflow import needs_tensorflow
from kit.port.keras.program import KerasProgram, applies

__all__ = [
    "CHECKS",
    "RULES",
    "TENSORFLOW_CHECKS",
    "TENSORFLOW_RULES",
    "KerasProgram",
    "applies",
    "needs_tensorflow",
]

RULES = (tpu_model, connection, precision, optimizers, housekeeping, imports, arguments, fit)
CHECKS = (check_names,)
TENSORFLOW_RULES = (local_tpu,)
TENSORFLOW_CHECKS = (check_tensorflow,)
