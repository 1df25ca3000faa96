"""Old torch_xla code becomes current torch_xla code. It keeps its one process for each core."""

from kit.port.xla import checks, rules
from kit.port.xla.rules import XlaProgram, applies

__all__ = ["CHECKS", "RULES", "XlaProgram", "applies"]

RULES = (
    rules.rewrite_modules,
    rules.rewrite_renames,
    rules.rewrite_spawn,
    rules.rewrite_device_loader,
    rules.rewrite_serialization,
    rules.rewrite_data_parallel,
    rules.rewrite_bf16,
    rules.rewrite_trainer,
)
CHECKS = (checks.check_names, checks.check_cores, checks.check_loads, checks.check_trainer)
