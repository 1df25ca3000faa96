"""One session of the rich run: BACKEND CORES FOLDER [kill | compare].

`kill` ends it with SIGKILL, after an epoch has ended since the last checkpoint. `compare` also makes the
same run without a cut.
"""

import json
import os
import signal
import sys
from pathlib import Path

import kit
from tests.keras.worker import compile_once

backend, cores, folder, *then = sys.argv[1:]
if backend == "jax":
    sys.modules["tensorflow"] = None
    compile_once(Path(folder).parent / "compiled")
os.environ["CPU_NUM_DEVICES"] = cores
runtime = kit.keras.setup(backend, device="cpu" if cores == "1" else "xla")

from tests.keras.resuming import At, rich_run  # noqa: E402

at = At(3, 1, lambda: os.kill(os.getpid(), signal.SIGKILL)) if then == ["kill"] else At()
resumed, said = rich_run(runtime, folder, at)
whole = rich_run(runtime, f"{folder}-whole")[0] if then == ["compare"] else None
print(json.dumps({"resumed": resumed, "said": said, "first": at.steps[0], "whole": whole}))
