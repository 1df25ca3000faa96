"""One session of the rich run: BACKEND CORES FOLDER [EPOCH STEP]. With a step, SIGKILL ends it there.

Without, it finishes the run, then makes the same run without a cut, and prints what both left.
"""

import json
import os
import signal
import sys

import kit

backend, cores, folder, *when = sys.argv[1:]
if backend == "jax":
    sys.modules["tensorflow"] = None
os.environ["CPU_NUM_DEVICES"] = cores
runtime = kit.keras.setup(backend, device="cpu" if cores == "1" else "xla")

from tests.keras.resuming import At, rich_run  # noqa: E402

at = At(*map(int, when), action=lambda: os.kill(os.getpid(), signal.SIGKILL))
resumed, said = rich_run(runtime, folder, at)
print(
    json.dumps(
        {
            "resumed": resumed,
            "said": said,
            "first": at.steps[0],
            "whole": rich_run(runtime, f"{folder}-whole")[0],
        }
    )
)
