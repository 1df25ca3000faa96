"""Run a module's `case_*` functions in one fresh process, for libraries whose state is process-wide."""

import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).parent.parent
_MARK = "\nresults: "


def case_names(module):
    return [name for name in vars(module) if name.startswith("case_")]


def run_python(*arguments, **environment):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": paths, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )


def run_here(module, *arguments):
    """For each case its traceback, or None if it passed."""
    results = {}
    for name in case_names(module):
        try:
            getattr(module, name)(*arguments)
            results[name] = None
        except BaseException:
            results[name] = traceback.format_exc()
    return results


def run_isolated(*modules, **environment):
    done = run_python(__file__, *(module.__name__ for module in modules), **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.rpartition(_MARK)[2])


if __name__ == "__main__":
    # This folder holds test packages named like libraries, such as keras.
    sys.path.pop(0)
    outcome = {}
    for module_name in sys.argv[1:]:
        outcome.update(run_here(importlib.import_module(module_name)))
    print(_MARK + json.dumps(outcome))
