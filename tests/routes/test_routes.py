"""Every kind of batch on every route, against plain PyTorch on the whole batch."""

import pytest

from kit.pytorch import Accelerator, launch
from kit.runtime.packages import installed_version
from tests.isolated import run_python
from tests.routes import routes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("route", "kind"), routes.CASES)
def test_on_one_device(route, kind):
    routes.run(route, kind, Accelerator("cpu", "fp32"))


@pytest.mark.skipif(installed_version("torch_xla") is None, reason="needs torch_xla")
def test_on_four_xla_cores():
    program = "from tests.routes import routes; print(routes.run_all())"
    done = run_python("-c", program, KIT_DEVICE="xla", CPU_NUM_DEVICES="4")
    assert done.stdout == f"{len(routes.CASES)}\n", done.stderr


def test_in_three_processes(capsys):
    assert launch(routes.run_all, 3, device="cpu", precision="fp32") == len(routes.CASES)
    assert "Warning" not in capsys.readouterr().err
