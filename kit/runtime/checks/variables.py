"""Check for environment variables that come from old tutorials or conflict with the hardware."""

from __future__ import annotations

from collections.abc import Iterator

from kit.runtime.findings import Diagnosis, setup_fix, variable_fix
from kit.runtime.machine import Machine
from kit.runtime.removed import BF16_VARIABLES, XRT_VARIABLES

# See https://github.com/pytorch/xla/issues/4152
_ROUNDS = (
    "makes XLA round tensors to bfloat16 while they still report float32, which can cause NaN losses. Use "
    "autocast instead."
)
_IGNORED = "has been ignored since torch_xla 2.1."


def check(machine: Machine) -> Iterator[Diagnosis]:
    env = machine.env
    yield from _tpu_node(machine)
    yield from check_devices(machine)
    for name in BF16_VARIABLES:
        if env.get(name, "").lower() not in ("", "0", "false"):
            yield Diagnosis("warning", "implicit-bf16", f"{name} {_ROUNDS}", variable_fix(machine, name))
    for name in XRT_VARIABLES:
        if name in env:
            yield Diagnosis("note", "ignored-variable", f"{name} {_IGNORED}", variable_fix(machine, name))
    if machine.tpu and "torch_xla" in machine.packages:
        # See `build_tpu_env_from_vars` in
        # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/_internal/tpu.py
        if env.get("TPU_SKIP_MDS_QUERY") and not env.get("TPU_ACCELERATOR_TYPE"):
            cause = (
                "TPU_SKIP_MDS_QUERY is set, so importing torch_xla fails unless TPU_ACCELERATOR_TYPE is "
                "set too."
            )
            fix = variable_fix(machine, "TPU_ACCELERATOR_TYPE", machine.tpu.accelerator_type)
            yield Diagnosis("error", "accelerator-type", cause, fix)
        # See https://github.com/Lightning-AI/pytorch-lightning/issues/20244
        if env.get("TPU_PROCESS_ADDRESSES") == "local":
            cause = (
                "TPU_PROCESS_ADDRESSES=local makes torch_xla.launch fail with 'Expected N worker addresses'."
            )
            yield Diagnosis("note", "process-addresses", cause, setup_fix(machine, "torch"))


def _tpu_node(machine: Machine) -> Iterator[Diagnosis]:
    # See https://github.com/googlecolab/colabtools/issues/4481
    if machine.env.get("COLAB_TPU_ADDR"):
        then = (
            "This machine's TPU is local and needs no address."
            if machine.tpu
            else "Only TensorFlow can use such a node, and only if the node is still running."
        )
        yield Diagnosis(
            "warning",
            "colab-tpu-addr",
            f"COLAB_TPU_ADDR names a remote TPU Node, which Colab retired in 2024. {then} Connecting to an "
            "address that does not answer hangs, so remove the variable unless you run that node yourself.",
            variable_fix(machine, "COLAB_TPU_ADDR"),
        )


def check_devices(machine: Machine) -> Iterator[Diagnosis]:
    """Yield the variables that make a framework use a device other than the attached one."""
    device = machine.env.get("PJRT_DEVICE", "").upper()
    if "torch_xla" in machine.packages:
        fix = variable_fix(machine, "PJRT_DEVICE")
        if device in ("CUDA", "GPU"):
            cause = (
                f"PJRT_DEVICE={device} is deprecated in torch_xla 2.8 and rejected by 2.9. Use device 'cuda'."
            )
            yield Diagnosis(
                "error" if machine.minor("torch_xla") >= (2, 9) else "warning", "pjrt-device", cause, fix
            )
        elif device == "CPU" and machine.tpu:
            yield Diagnosis("warning", "pjrt-device", "PJRT_DEVICE=CPU keeps torch_xla off the TPU.", fix)
        elif device == "TPU" and not machine.tpu:
            yield Diagnosis("error", "pjrt-device", "PJRT_DEVICE=TPU asks for a TPU, and there is none.", fix)
    platforms = machine.env.get("JAX_PLATFORMS", "").lower()
    if "jax" in machine.packages and platforms == "cpu" and (machine.tpu or machine.gpus):
        cause = "JAX_PLATFORMS=cpu keeps JAX off the accelerator."
        yield Diagnosis("warning", "jax-platforms", cause, variable_fix(machine, "JAX_PLATFORMS"))
