"""Tell the user which of the kit's extras to install when an optional library is missing."""

from __future__ import annotations

import sys
from importlib.util import find_spec

# Each library is imported and installed under the same name.
EXTRAS = {
    "torch": ("torch",),
    "keras": ("keras", "jax"),
    "pretrained": ("transformers", "timm", "peft"),
    "kaggle": ("kagglesdk",),
    "port": ("libcst", "nbformat", "ruff"),
    "run": ("nbclient", "nbconvert", "nbformat", "ipykernel"),
}


class MissingExtraError(ModuleNotFoundError):
    """A part of the kit needs a library that is not installed."""


def require_extra(extra: str, *only: str) -> None:
    """Raise if a library of the extra is missing, without importing it. `only` limits the check to some."""
    missing = [name for name in only or EXTRAS[extra] if not (sys.modules.get(name) or find_spec(name))]
    if missing:
        raise MissingExtraError(
            f"This needs the kit's `{extra}` extra. Run `python -m pip install {' '.join(missing)}`, "
            f'or `python -m pip install ".[{extra}]"` in a checkout.',
            name=missing[0],
        )
