"""Run the rules that the command line names for Keras, which needs a process of its own."""

import functools
import sys
import tempfile
from types import SimpleNamespace

from tests.keras.worker import compile_once, run_cases
from tests.lifecycle import rules

sys.modules["tensorflow"] = None
compiled = tempfile.TemporaryDirectory()
compile_once(compiled.name)
cases = {f"case_{rule}": functools.partial(rules.check, "Keras", rule) for rule in rules.RULES["Keras"]}
run_cases(SimpleNamespace(**cases), then=compiled.cleanup)
