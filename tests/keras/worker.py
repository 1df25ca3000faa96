"""Keras fixes its back end and devices for the life of a process, so its cases run in their own.

A module of cases defines `case_*` functions and ends by calling `run_cases`. It sets Keras up as it
is imported, so the tests read its names from the source.
"""

import ast
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.isolated import run_here

HERE = Path(__file__).parent
CHOICES = ("KIT_DEVICE", "KERAS_BACKEND", "CPU_NUM_DEVICES", "JAX_NUM_CPU_DEVICES", "COLAB_TPU_ADDR")


def case_names(module):
    tree = ast.parse((HERE / f"{module}.py").read_text())
    return [node.name for node in tree.body if getattr(node, "name", "").startswith("case_")]


def compile_once(folder):
    """Before JAX is imported. Equal models then share their compiled steps."""
    os.environ.update(JAX_COMPILATION_CACHE_DIR=str(folder), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")


def run_cases(*modules, then=lambda: None):
    failures = {name: failure for module in modules for name, failure in run_here(module).items()}
    print("\n" + json.dumps(failures), flush=True)
    then()
    os._exit(0)  # a gRPC server cannot be stopped


@cache
def _outcome(module):
    environment = {name: value for name, value in os.environ.items() if name not in CHOICES}
    command = [sys.executable, "-m", f"tests.keras.{module}"]
    return subprocess.run(
        command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True, timeout=900
    )


def check(module, case):
    done = _outcome(module)
    assert done.returncode == 0, done.stderr[-4000:]
    failure = json.loads(done.stdout.splitlines()[-1])[case]
    assert failure is None, failure
