"""Run, build and bundle notebooks. The `kit run` and `kit bundle` commands are the public interface."""

__all__: list[str] = []
