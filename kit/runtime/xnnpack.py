"""Avoid a fault of XLA on some CPUs: XNNPACK keeps multiplying by the weights of the first step.

It packs a weight matrix once for each address, and a training step updates the weights in place.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kit.runtime.packages import installed_version, release

_FLAG = "--xla_cpu_use_xnnpack"
# From the first version up to, and without, the second.
_FAULTY = {"jaxlib": ((0, 7, 1), (0, 8, 2)), "torch_xla": ((2, 9), (2, 10))}


def is_faulty(package: str) -> bool:
    first, end = _FAULTY[package]
    return first <= release(installed_version(package) or "") < end


@contextmanager
def switched_off(*other_flags: str) -> Iterator[None]:
    """For an XLA that first reads its flags in this block. Others never see one that might abort them."""
    before = os.environ.get("XLA_FLAGS")
    os.environ["XLA_FLAGS"] = " ".join([f"{_FLAG}=false", *other_flags, before or ""]).strip()
    try:
        yield
    finally:
        if before is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = before
