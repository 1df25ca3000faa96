"""Starting the TPU, and starting processes from a notebook."""

from kit.runtime.hints.hint import Hint

_LAUNCH = "`kit.pytorch.launch(train)`"
_SPMD_FIRST = "Restart. Create the `Accelerator`, or call `xr.use_spmd()`, before any `torch_xla.device()`."

ERRORS = (
    Hint(
        "worker-addresses",
        r"Expected \d+ worker addresses, got \d+|slice_builder_worker_addresses",
        "The workers inherited a layout that is not theirs: Kaggle presets TPU_PROCESS_ADDRESSES, and "
        "Colab's bounds describe four chips where there is one.",
        'Restart, and call `kit.setup("torch")` first, which removes TPU_PROCESS_ADDRESSES and '
        "CLOUD_TPU_TASK_ID on Kaggle. With one chip, call the function directly.",
    ),
    Hint(
        "tpu-busy",
        r"open\(/dev/(accel|vfio/)\d+\)|/dev/(accel|vfio/)\d+.{0,80}(busy|denied|not permitted)"
        r"|(TPU|libtpu\.so) (is )?already in use|libtpu multi-process lockfile",
        "Another process holds the TPU: a kernel that has used it, or a worker left by an interrupt.",
        "`kit.doctor()` names the process. End it, or restart the session.",
    ),
    Hint(
        "runtime-initialised",
        r"Runtime is already initialized|Cannot replicate if number of devices \(\d+\) is different from \d+",
        "This process touched the XLA device before starting workers. Even `xr.world_size()` counts.",
        f"Restart, and use the device only inside the launched function. {_LAUNCH} has no such rule.",
    ),
    Hint(
        "nprocs",
        r"Unsupported nprocs",
        "Since torch_xla 2.6, `xmp.spawn` accepts only `nprocs=1` or `None`.",
        f"Drop `nprocs` to use every core, or use {_LAUNCH}.",
    ),
    Hint(
        "cell-function-not-found",
        r"Can't get attribute '[\w.<>]+' on <module '__(mp_)?main__'",
        "A fresh process cannot find a function or class that was defined in a notebook cell.",
        f"Use {_LAUNCH}, which sends it along, or pass `start_method='fork'` to `torch_xla.launch`. "
        "When loading a pickle, define or import the class first.",
    ),
    Hint(
        "worker-killed",
        r"process \d+ terminated with signal SIGKILL|is killed by signal: Killed|Host RAM runs out",
        "A worker was killed, most often for lack of memory: each holds its own copy of the model and data.",
        "Use fewer processes or loader workers. `kit.pytorch.Accelerator` drives eight XLA cores from one.",
    ),
    Hint(
        "worker-died",
        r"BrokenProcessPool|process pool was terminated abruptly",
        "A worker died and the pool does not say why. Look above for its own error; in a notebook it is "
        "often the default start method, or memory.",
        f"Pass `start_method='fork'` to `torch_xla.launch`, or use {_LAUNCH}, which reports a worker's "
        "traceback or exit code.",
    ),
    Hint(
        "cuda-after-fork",
        r"Cannot re-?initialize CUDA in forked subprocess",
        "The process was forked after it had used CUDA.",
        f"Use {_LAUNCH}, which starts fresh interpreters. In a Dataset, return CPU tensors.",
    ),
    Hint(
        "launch-under-spmd",
        r"launch function does not support SPMD",
        "SPMD is on, so this one process drives every core and cannot start one per core.",
        f"Call the function directly or through {_LAUNCH}, or restart without SPMD.",
    ),
    Hint(
        "spmd-too-late",
        r"Replicating tensors already initialized on non-virtual XLA device|Please set SPMD mode before",
        "SPMD was turned on after the XLA device had been used. The process can crash a few steps later.",
        _SPMD_FIRST,
    ),
    Hint(
        "spmd-too-late",
        r"Segmentation fault",
        "torch_xla crashed. One known cause is turning SPMD on after the XLA device has been used.",
        _SPMD_FIRST,
        where=r"torch_xla",
    ),
    Hint(
        "collective-aborted",
        r"Termination timeout for .{0,300}exceeded|Expected \d+ threads to join the rendezvous",
        "A collective operation waited in vain for the other cores. On a CPU, those of `torch_xla.launch` "
        "always do.",
        f"Rehearse several cores with SPMD: {_LAUNCH} with KIT_DEVICE=xla and CPU_NUM_DEVICES=8.",
    ),
    Hint(
        "accelerator-type",
        r"expected string or bytes-like object|Failed to parse TPU version",
        "TPU_SKIP_MDS_QUERY is set, so torch_xla needs the TPU's type in TPU_ACCELERATOR_TYPE.",
        'Call `kit.setup("torch")` before importing it. Without a TPU, set TPU_ACCELERATOR_TYPE=v3-8.',
        where=r"torch_xla/_internal/tpu\.py",
    ),
    Hint(
        "metadata-server",
        r"metadata\.google\.internal|Failed to get TPU metadata",
        "A TPU library asked Google Cloud's metadata server, which this machine cannot reach.",
        'Call `kit.setup("torch")` before importing it. Without a TPU, set TPU_SKIP_MDS_QUERY=1 and '
        "TPU_ACCELERATOR_TYPE=v3-8.",
    ),
)
