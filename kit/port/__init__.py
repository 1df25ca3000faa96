"""Rewrite a GPU notebook, or an old TPU notebook, so that it runs today. The code read is never run."""

from importlib.util import find_spec

from kit.errors import KitError

if _missing := " ".join(name for name in ("libcst", "nbformat") if not find_spec(name)):
    raise KitError(f"Porting needs more packages. Run `pip install {_missing}`.")

from kit.port.porting import port_file, port_source
from kit.port.result import Change, Finding, Result

__all__ = ["Change", "Finding", "Result", "port_file", "port_source"]
