"""PyTorch GPU code becomes code for the Accelerator."""

from kit.port.gpu import (
    apex,
    autocast,
    backward,
    batches,
    bf16_numpy,
    check_leftovers,
    check_placement,
    check_training,
    check_unported,
    data_parallel,
    device_choice,
    device_settings,
    device_tests,
    flags,
    gpu_options,
    housekeeping,
    inference_mode,
    load,
    models,
    moves,
    old_scalars,
    optimizers,
    save,
    scaler,
    seeding,
    step,
    tensor_types,
    unscale,
    variables,
)
from kit.port.gpu.program import GpuProgram, applies

__all__ = ["CHECKS", "RULES", "UNPORTED_CHECKS", "GpuProgram", "applies"]

# Where two rules want one node, the earlier gets it.
RULES = (
    device_choice,
    device_settings,
    device_tests,
    flags,
    tensor_types,
    data_parallel,
    models,
    optimizers,
    moves,
    variables,
    apex,
    autocast,
    bf16_numpy,
    scaler,
    backward,
    step,
    unscale,
    seeding,
    inference_mode,
    save,
    load,
    housekeeping,
    gpu_options,
    old_scalars,
    batches,
)
CHECKS = (check_leftovers, check_placement, check_training)
UNPORTED_CHECKS = (check_unported,)
