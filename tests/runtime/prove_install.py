"""One real install: a fresh environment with only torch 2.9.0, `kit setup torch`, then a tensor on xla:0.

Run it with `python tests/runtime/prove_install.py`. It needs uv, the network and Linux on x86-64, and
downloads gigabytes unless uv has torch cached, so pytest does not collect it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECK = """
import importlib.util, torch, torch_xla
result = torch.arange(3.0, device=torch_xla.device()) * 2
print(torch.__version__, torch_xla.__version__, result)
assert str(result.device) == "xla:0" and result.tolist() == [0, 2, 4]
assert torch.__version__.startswith("2.9.0") and importlib.util.find_spec("libtpu") is None
"""


def main():
    env = {name: value for name, value in os.environ.items() if not name.startswith("KIT_")}
    env.update(PYTHONPATH=str(Path(__file__).resolve().parents[2]), PJRT_DEVICE="CPU")
    env.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v3-8")
    with tempfile.TemporaryDirectory() as folder:
        python = f"{folder}/bin/python"
        for command in (
            ["uv", "venv", "--quiet", "--python", sys.executable, folder],
            ["uv", "pip", "install", "--quiet", "--python", python, "torch==2.9.0"],
            [python, "-c", "import importlib.util; assert importlib.util.find_spec('torch_xla') is None"],
            [python, "-m", "kit", "setup", "torch"],
            [python, "-c", CHECK],
        ):
            subprocess.run(command, env=env, check=True)


if __name__ == "__main__":
    main()
