"""Packages that are missing or do not fit each other, the driver or the platform."""

from kit.runtime.hints.hint import Hint

ERRORS = (
    Hint(
        "xla-torch-mismatch",
        r"_XLAC.{0,300}undefined symbol",
        "torch_xla was built for another release of torch. It declares none, so pip lets them drift apart.",
        'Make their first two numbers equal with `kit.setup("torch")`, then restart the session.',
    ),
    Hint(
        "torch-tpu-mismatch",
        r"torch_tpu.{0,300}undefined symbol|Failed to load the backend extension: '?torch_tpu",
        "TorchTPU, which `import torch` loads, does not fit this torch. Installing torch_xla replaces torch.",
        "Start from a fresh runtime (Colab: Runtime → Disconnect and delete runtime) and install neither.",
    ),
    Hint(
        "torchvision-mismatch",
        r"operator torchvision::\w+ does not exist|torchvision.{0,200}undefined symbol",
        "torchvision was built for another release of torch.",
        "`kit.doctor()` prints the command that installs the matching one.",
    ),
    Hint(
        "libpython-missing",
        r"libpython3[\d.m]*\.so[\d.]*: cannot open shared object",
        "An extension such as torch_xla needs Python's shared library, and the loader cannot find one.",
        "Install it (`apt install libpython3-dev`), add its folder to LD_LIBRARY_PATH (conda: "
        "`$CONDA_PREFIX/lib`), or use a Python built with `--enable-shared`.",
    ),
    Hint(
        "wheel-for-other-python",
        r"\.whl is not a supported wheel on this platform",
        "The wheel is for another Python or system. A pinned address breaks when the platform updates "
        "Python.",
        'Drop the address. For torch_xla, `kit.setup("torch")` picks the wheel for this Python and torch.',
    ),
    Hint(
        "glibc-too-old",
        r"version .?GLIBC(XX)?_[\d.]+.? not found",
        "The package was built on a newer Linux than this one, as nightly wheels from env-setup.py often "
        "were.",
        'Delete any env-setup.py cell, start from a fresh runtime, and let `kit.setup("torch")` install '
        "a release.",
    ),
    Hint(
        "env-setup-script",
        r"SyntaxError|\[Errno 2\]",
        "torch_xla's env-setup.py no longer exists, so the download is missing or holds an error page.",
        'Replace the download and the call with `kit.setup("torch")`.',
        where=r"env-setup\.py",
    ),
    Hint(
        "libtpu-wheel",
        r"(No matching distribution found for|satisfies the requirement) libtpu",
        "The libtpu that was asked for has no wheel for this Python. 0.0.21, torch_xla 2.9's, has none "
        "for 3.13.",
        '`kit.setup("torch")` keeps the platform\'s libtpu, or picks one that exists.',
    ),
    Hint(
        "no-network",
        r"Temporary failure in name resolution|Failed to resolve '|Name or service not known",
        "A host name could not be looked up. On Kaggle the internet is off unless you turn it on.",
        "Kaggle: Settings → Internet, which needs a verified phone. Or attach wheels as a dataset and call "
        '`kit.setup("torch", wheels=FOLDER)`.',
    ),
    Hint(
        "xla-wheel",
        r"(No matching distribution found for|satisfies the requirement) torch[-_]xla",
        "That torch_xla has no wheel here. Releases end at 2.9, and are for Linux on x86-64 only.",
        'Remove the pin and call `kit.setup("torch")`.',
    ),
    Hint(
        "xla-missing",
        r"No module named '?(torch_xla|_XLAC)('|\s|$)",
        "torch_xla is not installed: this is a CPU or GPU image, or a TPU image with its successor, "
        "TorchTPU.",
        'Select a TPU runtime and call `kit.setup("torch")`; never install torch_xla over TorchTPU. If '
        "Kaggle ignores your choice, remove `docker_image` from kernel-metadata.json and "
        "`dockerImageVersionId` from the notebook. If this came from `torch.load`, the file holds XLA "
        "tensors: save CPU ones with `acc.save`.",
    ),
    Hint(
        "tensorflow-missing",
        r"No module named '?tensorflow('|\s|$)|requires the tensorflow module",
        "TensorFlow is not installed, as on Colab's TPU image. Keras asks for it unless told otherwise.",
        'Call `kit.setup("keras")` before `import keras` to use JAX, which reaches the TPU. For TensorFlow '
        'itself, `kit.setup("tensorflow")`.',
    ),
    Hint(
        "tensorflow-beside-xla",
        r"tensorflow.? can conflict with .?torch-xla|Unknown command line flag '?xla_",
        "A TensorFlow build that loads its own libtpu is installed. Keras and transformers import it "
        "unasked.",
        "`pip uninstall -y tensorflow tensorflow-tpu && pip install tensorflow-cpu`, then restart the "
        "session.",
    ),
    Hint(
        "ptx-too-new",
        r"UNSUPPORTED_PTX_VERSION|PTX was compiled with an unsupported toolchain",
        "The CUDA toolkit is newer than the driver, which cannot read its intermediate code (PTX).",
        "Compile for the card itself: `nvcc -arch=sm_75` on a T4. `kit.doctor()` shows both versions.",
    ),
    Hint(
        "gpu-too-old",
        r"no kernel image is available for execution|sm_\d+ is not compatible with the current PyTorch",
        "This build has no kernels for the GPU. torch's CUDA 12.8 builds dropped the P100.",
        "Choose another GPU, such as the T4, or install the build that `kit.doctor()` names.",
    ),
    Hint(
        "no-gpu",
        r"Found no NVIDIA driver|No CUDA GPUs are available|Torch not compiled with CUDA enabled"
        r"|nvidia-smi: (command )?not found",
        "The code asks for CUDA, and this runtime has no GPU or no CUDA build of torch.",
        "Colab: Runtime → Change runtime type. Kaggle: Settings → Accelerator. To run on whatever is "
        "there, use `kit.pytorch.Accelerator().device` in place of `.cuda()`.",
    ),
    Hint(
        "no-tpu-device",
        r"device type at start of device string: tpu",
        'The device "tpu" exists only where TorchTPU is installed and finds chips. torch_xla\'s is "xla".',
        "`kit.pytorch.Accelerator().device` is the right one on each runtime.",
    ),
    Hint(
        "widgets-state",
        r"'?state'? key is missing from '?metadata\.widgets",
        "The notebook's saved widget data lacks the `state` entry that viewers require, as Colab writes it.",
        "Remove it: `jq 'del(.metadata.widgets)' IN.ipynb > OUT.ipynb`. The cells' outputs stay.",
    ),
)
