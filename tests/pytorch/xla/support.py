from importlib.util import find_spec

import pytest

from kit.pytorch import Accelerator

needs_xla = pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")


def on_xla(case):
    """In a Worker, run a case that takes an Accelerator."""
    case(Accelerator("xla"))
