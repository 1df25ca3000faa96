import os
import signal

# TPU libraries ask the cloud metadata server unless told not to. Kernels and subprocesses inherit these.
os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", KIT_OFFLINE="1")
# Required once the query is skipped. A real TPU's own value is kept.
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v3-8")

# A script's background job ignores SIGINT, as would every child, and the tests of the stop button send it.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core, and OpenMP threads that share a core spin while they wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
