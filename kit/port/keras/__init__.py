"""Old Keras TPU code becomes Keras 3 code for `kit.keras`."""

from kit.port.keras import (
    arguments,
    attributes,
    check_names,
    compiling,
    connection,
    files,
    fit,
    housekeeping,
    imports,
    layers,
    tensorflow_only,
)
from kit.port.keras.analysis import KerasProgram, applies
from kit.port.keras.tensorflow_only import needs_tensorflow

__all__ = [
    "CHECKS",
    "RULES",
    "TENSORFLOW_CHECKS",
    "TENSORFLOW_RULES",
    "KerasProgram",
    "applies",
    "needs_tensorflow",
]

RULES = (
    connection.rewrite_tpu_model,
    connection.rewrite_connection,
    housekeeping.rewrite_precision,
    arguments.rewrite_optimizers,
    housekeeping.rewrite_housekeeping,
    arguments.rewrite_arguments,
    attributes.rewrite_attributes,
    imports.rewrite_imports,
    compiling.rewrite_compiling,
    layers.rewrite_layers,
    files.rewrite_files,
    fit.rewrite_fit,
    fit.rewrite_fit_arguments,
)
CHECKS = (
    check_names.check,
    check_names.check_buckets,
    compiling.check,
    layers.check_layers,
    attributes.check,
    files.check,
    fit.check,
)
TENSORFLOW_RULES = (tensorflow_only.rewrite_local_tpu,)
TENSORFLOW_CHECKS = (tensorflow_only.check, check_names.check_buckets)
