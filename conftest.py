import os

# TPU libraries ask the cloud metadata server unless told not to. Kernels and subprocesses inherit these.
os.environ.update(
    PJRT_DEVICE="CPU",
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v3-8",
    KIT_OFFLINE="1",
)
