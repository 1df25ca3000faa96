"""Run and bundle notebooks. `kit run`, `kit bundle` and `run_folder` are the public interface."""

from kit.notebook.runs import run_folder

__all__ = ["run_folder"]
