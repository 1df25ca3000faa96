"""Rewrite a GPU notebook, or an old TPU notebook, so that it runs today. The code read is never run."""

from kit.errors import KitError

try:
    from kit.port.porting import port_file, port_source
except ModuleNotFoundError as error:
    raise KitError(f"Porting needs {error.name}. Run `pip install libcst nbformat`.") from error
from kit.port.result import Change, Finding, Result

__all__ = ["Change", "Finding", "Result", "port_file", "port_source"]
