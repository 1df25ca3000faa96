"""`kit.doctor`: a machine's facts and findings, as text, a table or JSON."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from html import escape
from pathlib import Path

import kit
from kit.runtime.checks import diagnose
from kit.runtime.choice import torch_tpu_backend
from kit.runtime.gpu import Gpu
from kit.runtime.machine import Machine, probe_machine
from kit.runtime.packages import release
from kit.runtime.platforms import ipython_shell
from kit.runtime.tools import ToolOutput

JSON_FORMAT = 1
_MAIN_PACKAGES = (
    *("torch", "torchvision", "torch_xla", "torch-tpu", "libtpu"),
    *("jax", "tensorflow", "keras", "ipywidgets"),
)
_COLOURS = {"error": "#d93025", "warning": "#b06000", "note": "inherit"}
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere"
_LABEL = "text-align:left;vertical-align:top;white-space:nowrap;padding-right:1em"


class Report:
    """The result of `kit.doctor`. It shows as a table in a notebook, and `print` gives it as text.

    Attributes:
        facts: A dict that describes the machine in words, with keys such as "Platform", "TPU" and "GPU".
        findings: A list of what the doctor found, the most serious first. Each finding has a `level`
            ("error", "warning" or "note"), a short `code`, a `cause`, and a `fix`, which is a command or a
            menu item.
        machine: The raw values that the facts and findings were derived from.

    Example:
        >>> import json, kit
        >>> report = kit.doctor(show=False)
        >>> list(report.facts)[:5]
        ['Platform', 'Kept folder', 'Python', 'TPU', 'GPU']
        >>> errors = [finding.cause for finding in report.findings if finding.level == "error"]
        >>> report.ok == (not errors)
        True
        >>> list(json.loads(report.to_json()))
        ['format', 'kit', 'ok', 'facts', 'findings', 'machine']
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.facts = _describe(machine)
        self.findings = diagnose(machine)
        self._shown_in_cell: int | None = None

    @property
    def ok(self) -> bool:
        """True if no finding has the level "error". Warnings and notes do not count."""
        return all(finding.level != "error" for finding in self.findings)

    @property
    def verdict(self) -> str:
        """A summary of the findings, such as "1 error, 2 warnings" or "no problems found"."""
        counts = Counter(finding.level for finding in self.findings if finding.level != "note")
        return ", ".join(_counted(n, level) for level, n in counts.items()) or "no problems found"

    def to_json(self) -> str:
        """Serialise the report, as `kit doctor --json` does.

        Returns:
            A JSON object, as text, with the keys "format" (the version of this layout), "kit", "ok", "facts",
            "findings" and "machine".
        """
        report = {
            "format": JSON_FORMAT,
            "kit": kit.__version__,
            "ok": self.ok,
            "facts": self.facts,
            "findings": [asdict(finding) for finding in self.findings],
            "machine": asdict(self.machine),
        }
        return json.dumps(report, indent=2)

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}>"

    def __str__(self) -> str:
        width = max(map(len, self.facts)) + 2
        facts = "\n".join(
            label.ljust(width) + value.replace("\n", "\n" + " " * width)
            for label, value in self.facts.items()
        )
        return "\n\n".join([facts, *map(str, self.findings), f"kit {kit.__version__}: {self.verdict}"])

    def _repr_html_(self) -> str:
        rows = [
            f'<tr><th style="{_LABEL}">{label}</th><td style="{_CELL}">{escape(value)}</td></tr>'
            for label, value in self.facts.items()
        ]
        rows += [
            f'<tr><th style="{_LABEL};color:{_COLOURS[finding.level]}">{finding.level}</th>'
            f'<td style="{_CELL}">{escape(finding.cause)}<br><code>{escape(finding.fix)}</code></td></tr>'
            for finding in self.findings
        ]
        caption = f'<caption style="text-align:left">kit {kit.__version__}: {self.verdict}</caption>'
        # These classes ask MathJax not to typeset text between dollar signs. See
        # https://github.com/jupyter/notebook/issues/2444
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{"".join(rows)}</table>'

    def _ipython_display_(self) -> None:
        # `kit.doctor()` both shows and returns the report. Without this check, a cell that ends with that
        # call would show the report twice.
        shell = ipython_shell()
        if self._shown_in_cell != shell.execution_count:
            self._shown_in_cell = shell.execution_count
            shell.display_pub.publish({"text/plain": str(self), "text/html": self._repr_html_()})


def doctor(*, show: bool = True) -> Report:
    """Describe this machine and find the problems that would stop or slow training.

    The doctor checks the accelerator, drivers, package versions, environment variables, memory and disk
    space, and gives a fix for each problem. It imports no framework, opens no device and uses no network, so
    it works even when `import torch` fails.

    Args:
        show: Whether to show the report, as a table in a notebook and as text elsewhere.

    Returns:
        A [`Report`](#report).

    Example:
        >>> import kit
        >>> report = kit.doctor()
        Platform ...
        Python ...
        TPU ...
        GPU ...
    """
    report = Report(probe_machine())
    if show and ipython_shell() is not None:
        report._ipython_display_()
    elif show:
        print(report)
    return report


def _describe(machine: Machine) -> dict[str, str]:
    packages = machine.packages
    present = set(packages)
    if machine.libtpu:
        present.add("libtpu")
    if machine.tensorflows:
        present.add("tensorflow")
    return {
        "Platform": _platform(machine),
        "Kept folder": _kept_folder(machine),
        "Python": f"{machine.python} ({machine.system}, {machine.architecture})",
        "TPU": _tpu(machine),
        "GPU": _gpus(machine),
        "CUDA": _cuda(machine),
        "COLAB_TPU_ADDR": _printable(machine.env.get("COLAB_TPU_ADDR", ""))
        or "not set, as expected: today's TPUs are attached to the machine and have no address",
        "Memory": _space(machine.free_memory_gib, machine.memory_gib),
        "Disk": _space(machine.free_disk_gib, None),
        "Installed": ", ".join(f"{name} {version}" for name, version in packages.items()) or "none",
        "Not installed": ", ".join(name for name in _MAIN_PACKAGES if name not in present) or "none",
        "Variables": "\n".join(f"{name}={_printable(value)}" for name, value in machine.env.items())
        or "none",
    }


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def _printable(value: str) -> str:
    return value if value.isprintable() else repr(value)


def _platform(machine: Machine) -> str:
    platform = machine.platform
    if platform.time_limit_hours is None:
        return f"{platform.title}, no time limit"
    mode = "batch" if platform.batch else "interactive"
    return f"{platform.title}, {mode}, sessions end after {platform.time_limit_hours:g} hours at most"


def _kept_folder(machine: Machine) -> str:
    folder = machine.platform.kept_folder
    if folder is None:
        return "none until Drive is mounted"
    return "any" if folder == Path() else folder.as_posix()


def _tpu(machine: Machine) -> str:
    tpu = machine.tpu
    if tpu is None:
        return "none"
    size = f"{_counted(tpu.chips, 'chip')}, {_counted(tpu.devices, 'device')}"
    holders = ", ".join(
        "this process" if holder.pid == machine.pid else f"process {holder.pid} ({holder.name})"
        for holder in machine.holders
    )
    parts = [f"{tpu.generation}, {size}", f"held by {holders}" if holders else "free"]
    if backend := torch_tpu_backend(machine):
        parts.append("torch uses torch_xla" if backend == "xla" else "torch uses TorchTPU")
    return "; ".join(parts)


def _gpu(gpu: Gpu) -> str:
    parts = [gpu.name, f"{gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else "", f"driver {gpu.driver}"]
    if gpu.capability:
        limit = " (no native bf16)" if release(gpu.capability) < (8,) else ""
        parts.append(f"capability {gpu.capability}{limit}")
    return ", ".join(filter(None, parts))


def _gpus(machine: Machine) -> str:
    if machine.gpus:
        return "\n".join(map(_gpu, machine.gpus))
    if machine.apple_silicon:
        return "Apple silicon (device 'mps')"
    return "none (nvidia-smi is missing)" if machine.gpu_query.status == "missing" else "unknown"


def _cuda(machine: Machine) -> str:
    def told(version: str | None, output: ToolOutput) -> str:
        return version or ("missing" if output.status == "missing" else "unknown")

    parts = [
        f"driver: {told(machine.driver_cuda, machine.driver_query)}",
        f"nvcc: {told(machine.toolkit_cuda, machine.toolkit_query)}",
    ]
    if "torch" in machine.packages:
        parts.append(f"torch's build: {machine.torch_cuda or 'no CUDA'}")
    return ", ".join(parts)


def _space(free: float | None, total: float | None) -> str:
    if free is None:
        return "unknown" if total is None else f"{total:.1f} GiB"
    return f"{free:.1f} GiB free" + (f" of {total:.1f}" if total else "")
