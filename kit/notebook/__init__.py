"""Run and bundle notebooks. `kit run`, `kit bundle` and `run_folder` are the public interface."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.notebook.runs import run_folder

__all__ = ["run_folder"]


def __getattr__(name: str) -> Any:
    # It is imported on use, so that `first_cell` and the commands' --help need only the standard library.
    if name == "run_folder":
        from kit.notebook.runs import run_folder

        return run_folder
    raise AttributeError(f"module 'kit.notebook' has no attribute {name!r}")
