"""NVIDIA GPUs, their driver and the CUDA toolkit, as nvidia-smi and nvcc tell them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kit.runtime.tools import ToolOutput, run_tool

GPU_QUERY = (
    "nvidia-smi",
    "--query-gpu=name,driver_version,compute_cap,memory.total",
    "--format=csv,noheader",
)
DRIVER_QUERY = ("nvidia-smi",)  # only the plain table names the newest CUDA that the driver runs
TOOLKIT_QUERY = ("nvcc", "--version")

_GPU_ROW = re.compile(r"^(.+), *(\d[\d.]*), *(\d+\.\d+|\[.*\]), *(?:(\d+) MiB|\[.*\])\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: str | None
    memory_mib: int | None


def parse_gpus(output: ToolOutput) -> list[Gpu]:
    return [
        Gpu(
            name.strip(),
            driver,
            None if capability[0] == "[" else capability,
            int(memory) if memory else None,
        )
        for name, driver, capability, memory in _GPU_ROW.findall(output.text)
    ]


def parse_driver_cuda(output: ToolOutput) -> str | None:
    found = re.search(r"CUDA (?:UMD )?Version *: *(\d+\.\d+)", output.text)
    return found[1] if found else None


def parse_toolkit(output: ToolOutput) -> str | None:
    found = re.search(r"release (\d+\.\d+)", output.text)
    return found[1] if found else None


def find_gpus() -> list[Gpu]:
    """The GPUs that the driver lists. Waits longer than the doctor does, as a cold driver is slow."""
    return parse_gpus(run_tool(GPU_QUERY, timeout=10))


def without_process_list(output: ToolOutput) -> ToolOutput:
    """Keep the head of nvidia-smi's table. The rest names running programs, which no report should."""
    return ToolOutput(output.status, output.text.partition("Processes:")[0][:600])
