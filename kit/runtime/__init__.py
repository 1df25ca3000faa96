"""Diagnose and set up the runtime. This uses only the standard library, so it works when torch is broken."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.runtime.explanation import explain
    from kit.runtime.installer import setup
    from kit.runtime.report import doctor

__all__ = ["doctor", "explain", "setup"]

# These are imported on first use, because the back ends need only this package's hardware detection.
_MODULES = {"doctor": "report", "explain": "explanation", "setup": "installer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kit.runtime' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kit.runtime.{_MODULES[name]}"), name)
