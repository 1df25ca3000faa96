"""Settings for every test and notebook. The platform checks run this file too, so it imports no pytest."""

import gc
import os
import signal
from pathlib import Path

pytest_plugins = ["tests.environment", "tests.selection"]

# TPU libraries contact the cloud metadata server by default. Kernels and subprocesses inherit these settings.
os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", KIT_OFFLINE="1")
# The libraries need this variable when they skip the metadata server. A real TPU's own value is kept.
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v3-8")
# `datasets.load_dataset` reports each call to a server, even for local files.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

# A shell starts background jobs with SIGINT ignored, and child processes inherit that. The tests of the stop
# button send SIGINT, so the default handler is restored.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core. OpenMP threads that share a core would waste it while waiting for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    paths = [str(Path(__file__).parent / "tests" / "site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    gc.set_threshold(100_000)
