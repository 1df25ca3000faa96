"""Run the benchmarks, each in a process of its own, and print one Markdown table."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys

from benchmarks.timing import say
from kit.display.dashboard import PROGRESS_PREFIX
from kit.runtime.packages import installed_version
from kit.runtime.tpu import find_tpu

NAMES = (
    "step",
    "xla",
    "host",
    "input",
    "inductor",
    "streams",
    "images",
    "finetune",
    "memory",
    "cnn",
    "keras_fit",
    "mnist",
    "startup",
    "scaling",
    "checkpoints",
)


def _environments(name: str) -> list[dict[str, str]]:
    """Return the environment of each variant of a benchmark that can run on this machine."""
    if name in ("xla", "host"):
        cores = [{}] if find_tpu() else [{"CPU_NUM_DEVICES": "1"}, {"CPU_NUM_DEVICES": "8"}]
        return cores if installed_version("torch_xla") else []
    if name in ("finetune", "memory"):
        return [{"CPU_NUM_DEVICES": "8"}] if installed_version("torch_xla") else []
    if name == "keras_fit":
        has_tensorflow = installed_version("tensorflow") or installed_version("tensorflow-cpu")
        backends = ["jax"] * bool(installed_version("jax")) + ["tensorflow"] * bool(has_tensorflow)
        return [{"KERAS_BACKEND": backend} for backend in backends if backend == "jax" or not find_tpu()]
    return [{}]


def _run(name: str, variant: dict[str, str]) -> bool:
    """Pass the benchmark's progress on, and show the libraries' own messages only if it fails."""
    command, messages = [sys.executable, "-m", f"benchmarks.{name}"], []
    with subprocess.Popen(command, env=os.environ | variant, stderr=subprocess.PIPE, text=True) as child:
        for line in child.stderr or ():
            if line.startswith(PROGRESS_PREFIX):
                say(f"{name}: {line.removeprefix(PROGRESS_PREFIX).rstrip()}")
            else:
                messages.append(line)
    if child.returncode:
        print(f"{name} failed:\n{''.join(messages)}", file=sys.stderr)
    return not child.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
    versions = {name: installed_version(name) for name in ("torch", "torch_xla", "keras", "jax")}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {libraries}\n")
    print("| Measure | Median | Range | Detail |\n|---|---|---|---|", flush=True)
    failed = False
    for number, name in enumerate(names, 1):
        for variant in _environments(name):
            say(" ".join([f"{name}, {number} of {len(names)}", *map("=".join, variant.items())]))
            failed |= not _run(name, variant)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
