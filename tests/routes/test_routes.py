"""Every kind of batch on every route, against plain PyTorch on the whole batch."""

import pytest

from kit.pytorch import Accelerator
from tests.isolated import Worker
from tests.pytorch.xla.support import needs_xla
from tests.routes import routes

pytestmark = pytest.mark.parametrize(("route", "kind"), routes.CASES)
FOUR_CORES, THREE_PROCESSES = Worker(KIT_DEVICE="xla", CPU_NUM_DEVICES="4"), Worker(processes=3)


@pytest.mark.filterwarnings("error")
def test_on_one_device(route, kind):
    routes.run(Accelerator("cpu", "fp32"), route, kind)


@needs_xla
def test_on_four_xla_cores(route, kind):
    FOUR_CORES.run(routes.run_on_xla, route, kind)


def test_in_three_processes(route, kind, capsys):
    THREE_PROCESSES.run(routes.run, route, kind)
    assert "Warning" not in capsys.readouterr().err
