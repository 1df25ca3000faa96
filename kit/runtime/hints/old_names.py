"""How the names in `kit.runtime.removed` appear in errors and warnings."""

import re
from collections.abc import Iterable

from kit.runtime import removed
from kit.runtime.hints.hint import Hint

_REMOVED = removed.load_removed()
_TENSORFLOW_1 = "|".join(_REMOVED.patterns["tensorflow"].names)
_PORT = " `kit port FILE` updates an old notebook or script."


def _gone(name: str) -> str:
    return rf"(no attribute|cannot import name|unexpected keyword argument) '?({name})\b"


def _deprecated(name: str) -> str:
    return rf"{_gone(name)}|\b{name}\b\S{{0,4}}( and \S{{1,40}})? (is|are|will be|has been) (deprecated|gone)"


def _any(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names))


def _unimportable(name: str) -> str:
    parent, _, last = map(re.escape, name.rpartition("."))
    return (
        rf"No module named '?{re.escape(name)}\b|'{parent}' has no attribute '{last}'"
        rf"|cannot import name '{last}' from '{parent}'"
    )


# Each key is a pattern for the bare name, which finds the hint when a user gives only that name.
_NAMES = {
    **{
        name: Hint(
            name.replace("_", "-"),
            rf"{_deprecated(name)}|Use {re.escape(old.new)} instead",
            f"`xm.{name}` {old.status}.",
            f"Use `{old.new}()`." + _PORT,
        )
        for full, old in _REMOVED.names.items()
        if old.new and (name := full.removeprefix(f"{removed.XM}.")) != full
    },
    **{
        name: Hint(
            "keras-method",
            # scikit-learn's estimators have methods of the same names.
            rf"'(Sequential|Functional|Model)' object has {_gone(name)}",
            f"Keras 3 models have no `{name}` method.",
            fix,
        )
        for name, fix in _REMOVED.keras_methods.items()
    },
    **{
        old: Hint(
            new.replace("_", "-"),
            rf"{_gone(old)}|Invalid keyword.{{0,80}}{old}",
            f"`{old}` was renamed.",
            f"Pass `{new}` instead.",
        )
        for old, new in removed.load_arguments().keras_renamed.items()
    },
    _any(removed.BF16_VARIABLES): Hint(
        "implicit-bf16",
        r"XLA_(USE|DOWNCAST)_[BF][FP]16'? (is|will be) deprecated",
        "XLA_USE_BF16 and XLA_DOWNCAST_BF16 are deprecated. XLA_USE_BF16 rounds tensors to bfloat16 while "
        "they still report float32, and it has no effect if it is set after start-up.",
        'Remove the variable and {restart}. Use `torch.autocast("xla", dtype=torch.bfloat16)` or '
        "`acc.autocast()`.",
    ),
    _any(removed.XRT_VARIABLES): Hint(
        "xrt-variable",
        rf"KeyError: '({_any(removed.XRT_VARIABLES)})'|Missing XLA configuration",
        f"The code uses the old XRT runtime, which {' and '.join(removed.XRT_VARIABLES)} configured. "
        "torch_xla 2.1 removed that runtime.",
        'Delete the lines that use these variables. `kit.setup("torch")` finds the device automatically.',
    ),
    r"PJRT_DEVICE\W{1,6}(CUDA|GPU)": Hint(
        "xla-cuda",
        r"PJRT_DEVICE\W{1,6}(CUDA|GPU)\b.{0,40}(deprecated|not supported|no longer)"
        r"|XLA:CUDA.{0,60}(deprecated|not supported|no longer)"
        r"|(Unknown PJRT_DEVICE|No PjRtPlugin registered for).{0,6}(CUDA|GPU)",
        "torch_xla no longer supports GPUs. Version 2.8 prints a warning, and 2.9 raises an error.",
        'Remove PJRT_DEVICE and use torch\'s own `"cuda"` device.',
    ),
    "COLAB_TPU_ADDR": Hint(
        "colab-tpu-addr",
        rf"KeyError: '({_any(removed.ADDRESS_VARIABLES)})'|AssertionError: Make sure to select TPU"
        r"|Please provide a TPU Name to connect to",
        "The code looks for a remote TPU Node, whose address was in COLAB_TPU_ADDR. TPU Nodes were retired "
        "in 2024. Today's TPU is part of the machine and has no address.",
        'Delete the lookup, and use `kit.doctor()` to see the TPU. For Keras, call `kit.setup("keras")`. '
        "`TPUClusterResolver(tpu='local')` works only with tensorflow-tpu.",
    ),
    r"tf\.contrib|keras_to_tpu_model": Hint(
        "tf-contrib",
        r"tensorflow[\w.]*' has no attribute '?contrib\b|No module named '?tensorflow\.contrib"
        rf"|cannot import name 'contrib' from 'tensorflow|{_gone('keras_to_tpu_model')}|KerasTPUModel",
        "TensorFlow 2 removed `tf.contrib`, including `keras_to_tpu_model`.",
        "For a TPU, call `runtime = kit.keras.setup()`, build and compile the model in `runtime.scope()`, "
        "and train with `runtime.fit`. Replace other parts of `tf.contrib` with Keras layers or tf-slim."
        + _PORT,
    ),
    r"experimental\.TPUStrategy": Hint(
        "experimental-tpu-strategy",
        _deprecated("TPUStrategy"),
        "`tf.distribute.experimental.TPUStrategy` is an old name.",
        "Use `tf.distribute.TPUStrategy`, or `kit.keras.setup()` where TensorFlow has no TPU build.",
    ),
    "np_utils": Hint(
        "np-utils",
        _gone("np_utils") + r"|No module named '?[\w.]{0,40}keras[\w.]{0,20}\.np_utils",
        "`keras.utils.np_utils` was removed.",
        "Use `from keras.utils import to_categorical`.",
    ),
    _any(removed.KERAS_GENERATOR_METHODS): Hint(
        "fit-generator",
        _gone(_any(removed.KERAS_GENERATOR_METHODS)),
        "Keras removed `fit_generator`, `evaluate_generator` and `predict_generator`.",
        "Pass the generator to `fit`, `evaluate` or `predict`.",
    ),
    "MpModelWrapper|MpSerialExecutor|ParallelLoader|per_device_loader|data_parallel|serialization": Hint(
        "old-xla-helper",
        _gone("MpModelWrapper|MpSerialExecutor|ParallelLoader|per_device_loader")
        + r"|No module named '?torch_xla(_py|\.distributed\.data_parallel|\.utils\.serialization)",
        "This helper from early versions of torch_xla has a newer replacement.",
        "Use `MpDeviceLoader` to load batches, `torch_xla.launch` to run on several cores and `xm.save` to "
        "save checkpoints. `kit.pytorch.Accelerator` does all three.",
    ),
}

ERRORS = (
    Hint(
        "keras-name",
        r"'(Mean\w*|Sum|AUC|Precision|Recall|\w*Accuracy)' object has no attribute 'reset_states'",
        "Keras 3 renamed the `reset_states` method of metrics.",
        "Call `reset_state()` instead.",
    ),
    *_NAMES.values(),
    *(
        Hint("xla-gone", _unimportable(name), "This part of torch_xla has been removed.", old.fix + _PORT)
        for name, old in _REMOVED.xla_names.items()
        if not old.new
    ),
    Hint(
        "tensorflow-1",
        rf"module 'tensorflow' has no attribute '({_TENSORFLOW_1}|GraphDef|GPUOptions|get_\w+)'"
        r"|module 'tensorflow[\w.]*\.train' has no attribute '(\w*Optimizer|Saver)'"
        r"|No module named '?tensorflow\.examples|is not compatible with eager execution"
        r"|Tensorflow 1 is unsupported in Colab",
        "The code was written for TensorFlow 1, and this part of it is not in TensorFlow 2's main API.",
        "Rewrite that part with Keras, `tf.io` or `tf.random`. Many old names remain in `tf.compat.v1`, "
        "where sessions and placeholders also need `tf.compat.v1.disable_eager_execution()`.",
    ),
)
MENTIONS = tuple(
    hint._replace(pattern=rf"^\S{{0,60}}\b({name})\b\S{{0,40}}$") for name, hint in _NAMES.items()
)
