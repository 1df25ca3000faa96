"""PyTorch GPU code becomes code for the Accelerator."""

from kit.port.gpu import (
    batches,
    check_leftovers,
    check_placement,
    checkpoints,
    devices,
    fast_path,
    flags,
    housekeeping,
    moves,
    old_idioms,
    precision,
    steps,
    trainers,
)
from kit.port.gpu.analysis import GpuProgram, applies

__all__ = ["CHECKS", "RULES", "UNPORTED_CHECKS", "GpuProgram", "applies"]

RULES = (
    trainers.rewrite_pytorch_trainer,
    trainers.rewrite_transformers_trainer,
    housekeeping.rewrite_summaries,
    devices.rewrite_device_choice,
    devices.rewrite_device_settings,
    devices.rewrite_device_tests,
    flags.rewrite_flags,
    moves.rewrite_tensor_types,
    moves.rewrite_data_parallel,
    moves.rewrite_models,
    moves.rewrite_optimizers,
    moves.rewrite_moves,
    old_idioms.rewrite_variables,
    precision.rewrite_apex,
    precision.rewrite_autocast,
    precision.rewrite_bf16_numpy,
    precision.rewrite_scaler,
    steps.rewrite_backward,
    steps.rewrite_step,
    precision.rewrite_unscale,
    housekeeping.rewrite_seeding,
    housekeeping.rewrite_inference_mode,
    checkpoints.rewrite_save,
    checkpoints.rewrite_load,
    housekeeping.rewrite_housekeeping,
    housekeeping.rewrite_gpu_options,
    old_idioms.rewrite_old_scalars,
    old_idioms.rewrite_float_targets,
    housekeeping.rewrite_plotted,
    batches.rewrite_batches,
    fast_path.rewrite_fast_path,
)
CHECKS = (
    check_leftovers.check,
    check_placement.check,
    steps.check_steps,
    checkpoints.check,
    precision.check,
    housekeeping.check,
    old_idioms.check,
    steps.note_next_steps,
    trainers.note_resume,
)
UNPORTED_CHECKS = (check_leftovers.check_unported,)
