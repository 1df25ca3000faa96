"""The doctor's checks. Each is a pure function from a `Machine` to findings."""

from __future__ import annotations

from kit.runtime.checks import cuda, host, keras_packages, torch_packages, variables
from kit.runtime.findings import LEVELS, Diagnosis
from kit.runtime.machine import Machine


def diagnose(machine: Machine) -> list[Diagnosis]:
    """Return every finding, the most serious first."""
    modules = (host, cuda, torch_packages, keras_packages, variables)
    findings = [finding for module in modules for finding in module.check(machine)]
    return sorted(findings, key=lambda finding: LEVELS.index(finding.level))
