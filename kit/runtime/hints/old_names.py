"""Names from old tutorials that are now deprecated, ignored or gone."""

from kit.runtime.hints.hint import Hint

_PORT = " `kit port FILE` updates old notebooks."


def _gone(name: str) -> str:
    return rf"(no attribute|cannot import name|unexpected keyword argument) '?({name})\b"


def _deprecated(name: str) -> str:
    return rf"{_gone(name)}|\b{name}\b\S{{0,4}}( and \S{{1,40}})? (is|are|will be|has been) (deprecated|gone)"


# Each hint comes with the bare name, which is looked up when a user gives nothing but that.
_NAMES = {
    "xrt_world_size": Hint(
        "xrt-world-size",
        _deprecated("xrt_world_size"),
        "`xm.xrt_world_size` was removed in torch_xla 2.7.",
        "Use `torch_xla.runtime.world_size()`, and `global_ordinal()` for `xm.get_ordinal`." + _PORT,
    ),
    "get_ordinal": Hint(
        "get-ordinal",
        _deprecated("get_ordinal"),
        "`xm.get_ordinal` was removed in torch_xla 2.7.",
        "Use `torch_xla.runtime.global_ordinal()`." + _PORT,
    ),
    "get_local_ordinal": Hint(
        "get-local-ordinal",
        _deprecated("get_local_ordinal"),
        "`xm.get_local_ordinal` is an old name.",
        "Use `torch_xla.runtime.local_ordinal()`.",
    ),
    "xla_device": Hint(
        "xla-device",
        _deprecated("xla_device") + r"|Use torch_xla\.device instead",
        "`xm.xla_device` is deprecated.",
        "Use `torch_xla.device()`.",
    ),
    "mark_step": Hint(
        "mark-step",
        _deprecated("mark_step") + r"|Use torch_xla\.sync instead",
        "`xm.mark_step` is deprecated.",
        "Use `torch_xla.sync()`.",
    ),
    "XLA_USE_BF16|XLA_DOWNCAST_BF16": Hint(
        "implicit-bf16",
        r"XLA_(USE|DOWNCAST)_[BF][FP]16'? (is|will be) deprecated",
        "XLA_USE_BF16 rounds tensors to bfloat16 while they still report float32, and does nothing if set "
        "after start-up. It and XLA_DOWNCAST_BF16 are deprecated.",
        'Remove the variable, restart, and use `torch.autocast("xla", dtype=torch.bfloat16)` or '
        "`acc.autocast()`.",
    ),
    "XRT_TPU_CONFIG|XLA_TENSOR_ALLOCATOR_MAXSIZE": Hint(
        "xrt-variable",
        r"KeyError: '(XRT_TPU_CONFIG|XLA_TENSOR_ALLOCATOR_MAXSIZE)'|Missing XLA configuration",
        "XRT_TPU_CONFIG and XLA_TENSOR_ALLOCATOR_MAXSIZE set up the XRT runtime, which torch_xla 2.1 "
        "dropped.",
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
        r"KeyError: '(COLAB_TPU_ADDR|TPU_NAME)'|AssertionError: Make sure to select TPU"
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
    "experimental_steps_per_execution": Hint(
        "steps-per-execution",
        _gone("experimental_steps_per_execution")
        + r"|Invalid keyword.{0,80}experimental_steps_per_execution",
        "`experimental_steps_per_execution` was renamed.",
        "Pass `steps_per_execution` to `compile`.",
    ),
    "np_utils": Hint(
        "np-utils",
        _gone("np_utils") + r"|No module named '?[\w.]{0,40}keras[\w.]{0,20}\.np_utils",
        "`keras.utils.np_utils` was removed.",
        "Use `from keras.utils import to_categorical`.",
    ),
    "(fit|evaluate|predict)_generator": Hint(
        "fit-generator",
        _gone("(fit|evaluate|predict)_generator"),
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

ERRORS = tuple(_NAMES.values())
MENTIONS = tuple(
    hint._replace(pattern=rf"^\S{{0,60}}\b({name})\b\S{{0,40}}$") for name, hint in _NAMES.items()
)
