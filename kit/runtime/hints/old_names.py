"""How the names in `kit.runtime.removed` show up in errors and warnings."""

import re
from collections.abc import Iterable

from kit.runtime import removed
from kit.runtime.hints.hint import Hint

_PORT = " `kit port FILE` updates old notebooks."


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


# Each hint comes with the bare name, which is looked up when a user gives nothing but that.
_NAMES = {
    **{
        name: Hint(
            name.replace("_", "-"),
            rf"{_deprecated(name)}|Use {re.escape(successor.name)} instead",
            f"`xm.{name}` {successor.fate}.",
            f"Use `{successor.name}()`." + _PORT,
        )
        for old, successor in removed.XLA_FUNCTIONS.items()
        if (name := old.removeprefix(f"{removed.XM}.")) != old
    },
    **{
        name: Hint("keras-method", _gone(name), f"Keras 3 models have no `{name}`.", fix)
        for name, fix in removed.KERAS_METHODS.items()
    },
    **{
        old: Hint(
            new.replace("_", "-"),
            rf"{_gone(old)}|Invalid keyword.{{0,80}}{old}",
            f"`{old}` was renamed.",
            f"Pass `{new}` in its place.",
        )
        for old, new in removed.KERAS_ARGUMENTS.items()
    },
    _any(removed.BF16_VARIABLES): Hint(
        "implicit-bf16",
        r"XLA_(USE|DOWNCAST)_[BF][FP]16'? (is|will be) deprecated",
        "XLA_USE_BF16 rounds tensors to bfloat16 while they still report float32, and does nothing if set "
        "after start-up. It and XLA_DOWNCAST_BF16 are deprecated.",
        'Remove the variable, restart, and use `torch.autocast("xla", dtype=torch.bfloat16)` or '
        "`acc.autocast()`.",
    ),
    _any(removed.XRT_VARIABLES): Hint(
        "xrt-variable",
        rf"KeyError: '({_any(removed.XRT_VARIABLES)})'|Missing XLA configuration",
        f"{' and '.join(removed.XRT_VARIABLES)} set up the XRT runtime, which torch_xla 2.1 dropped.",
        'Delete the lines that use them, and call `kit.setup("torch")`. The device is found automatically.',
    ),
    r"PJRT_DEVICE\W{1,6}(CUDA|GPU)": Hint(
        "xla-cuda",
        r"PJRT_DEVICE\W{1,6}(CUDA|GPU)\b.{0,40}(deprecated|not supported|no longer)"
        r"|XLA:CUDA.{0,60}(deprecated|not supported|no longer)"
        r"|(Unknown PJRT_DEVICE|No PjRtPlugin registered for).{0,6}(CUDA|GPU)",
        "torch_xla no longer drives GPUs: 2.8 warns and 2.9 refuses.",
        'Remove PJRT_DEVICE and use torch\'s own `"cuda"` device.',
    ),
    "COLAB_TPU_ADDR": Hint(
        "colab-tpu-addr",
        rf"KeyError: '({_any(removed.ADDRESS_VARIABLES)})'|AssertionError: Make sure to select TPU"
        r"|Please provide a TPU Name to connect to",
        "The code looks for a remote TPU Node, whose address was in COLAB_TPU_ADDR. Those were retired in "
        "2024: today's TPU is part of the machine and has no address.",
        'Delete the check; `kit.doctor()` shows the TPU. For Keras call `kit.setup("keras")`. '
        "`TPUClusterResolver(tpu='local')` works only with tensorflow-tpu.",
    ),
    r"tf\.contrib|keras_to_tpu_model": Hint(
        "tf-contrib",
        r"tensorflow[\w.]*' has no attribute '?contrib\b|No module named '?tensorflow\.contrib"
        rf"|cannot import name 'contrib' from 'tensorflow|{_gone('keras_to_tpu_model')}|KerasTPUModel",
        "`tf.contrib`, with `keras_to_tpu_model`, belonged to TensorFlow 1.",
        "Call `runtime = kit.keras.setup()`, build and compile in `runtime.scope()`, and train with "
        "`runtime.fit`." + _PORT,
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
        "Keras dropped its `_generator` methods.",
        "Pass the generator to `fit`, `evaluate` or `predict`.",
    ),
    "MpModelWrapper|MpSerialExecutor|ParallelLoader|per_device_loader|data_parallel|serialization": Hint(
        "old-xla-helper",
        _gone("MpModelWrapper|MpSerialExecutor|ParallelLoader|per_device_loader")
        + r"|No module named '?torch_xla(_py|\.distributed\.data_parallel|\.utils\.serialization)",
        "This early helper of torch_xla's has a newer replacement.",
        "Use `MpDeviceLoader` to load, `torch_xla.launch` to run on several cores and `xm.save` to save; "
        "`kit.pytorch.Accelerator` does all three.",
    ),
}

ERRORS = (
    *_NAMES.values(),
    Hint(
        "xla-gone",
        "|".join(map(_unimportable, removed.XLA_GONE)),
        "This part of the old torch_xla is gone.",
        removed.XLA_GONE_FIX + _PORT,
    ),
    Hint(
        "tensorflow-1",
        rf"module 'tensorflow' has no attribute '({removed.TENSORFLOW_GONE})'",
        "This name belonged to an earlier TensorFlow.",
        removed.TENSORFLOW_GONE_FIX + _PORT,
    ),
)
MENTIONS = tuple(
    hint._replace(pattern=rf"^\S{{0,60}}\b({name})\b\S{{0,40}}$") for name, hint in _NAMES.items()
)
