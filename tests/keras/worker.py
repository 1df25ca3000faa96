"""Keras keeps its back end and devices for the life of a process, so its cases run in worker processes.

A case is a function under `cases/` that is marked with `on`. Importing its module sets Keras up, so the tests
find the cases by reading the source.
"""

import ast
import gc
import importlib
import inspect
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

import kit
from tests.isolated import Worker

CASES = Path(__file__).parent / "cases"
CHOICES = ("KIT_DEVICE", "KERAS_BACKEND", "CPU_NUM_DEVICES", "JAX_NUM_CPU_DEVICES", "COLAB_TPU_ADDR")
# The environment of each kind of worker.
KINDS = {
    # TensorFlow cannot be imported in this one, as on Colab's TPU.
    "jax": {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "8"},
    # This one has TensorFlow and PyTorch for their data pipelines, and JAX's own variable sets its devices.
    "jax_with_others": {"JAX_NUM_CPU_DEVICES": "8", "PJRT_NPROC": "16"},
    "tensorflow": {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "2"},
}


def on(*kinds):
    """Mark a function as a case for these kinds of worker.

    Its parameters may be `several` and `one`, the runtimes for all devices and for one, an empty `folder`,
    and `patch`, a MonkeyPatch. The runtimes are set up anew, in the order of the parameters.
    """
    return lambda case: case


def find_cases():
    """Yield each case's kind of worker and its name, such as "resume.run.case_nan"."""
    for path in sorted(CASES.rglob("*.py")):
        module = ".".join(path.relative_to(CASES).with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("case_"):
                (mark,) = node.decorator_list
                yield from ((kind.value, f"{module}.{node.name}") for kind in mark.args)


class KerasWorker(Worker):
    def __init__(self, kind, compiled):
        """The folder `compiled` lets equal models share their compiled steps, even between workers."""
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(compiled),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        super().__init__(**{**dict.fromkeys(CHOICES), **KINDS[kind], **cache})
        self._kind = kind

    def call(self, name, **arguments):
        """Return the result of a function under `cases/`, or fail or skip as it did."""
        result, reason_to_skip = self.run(_call, self._kind, name, arguments)
        if reason_to_skip:
            pytest.skip(reason_to_skip)
        return result


def _call(kind, name, arguments):
    _start(kind)
    from tests.keras.cases import devices

    module, _, function = name.rpartition(".")
    case = getattr(importlib.import_module(f"tests.keras.cases.{module}"), function)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ),
        pytest.MonkeyPatch.context() as patch,
    ):
        given = {"folder": Path(folder), "patch": patch, **arguments}
        devices.set_up("several")
        names = inspect.signature(case).parameters
        try:
            return case(*(given[each] if each in given else devices.set_up(each) for each in names)), None
        except pytest.skip.Exception as skip:
            return None, skip.msg


@cache
def _start(kind):
    if kind == "jax":
        sys.modules["tensorflow"] = None
    # Importing and tracing create millions of objects, which the collector would search again and again.
    gc.set_threshold(200_000, 20, 20)
    kit.keras.setup("tensorflow" if kind == "tensorflow" else "auto")
    gc.freeze()
