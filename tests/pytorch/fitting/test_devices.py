"""`acc.fit` gives plain PyTorch's result on every kind of device."""

import pytest

from kit.pytorch import Accelerator
from tests.isolated import Worker, cases
from tests.pytorch.fitting import fit_cases
from tests.pytorch.xla.support import needs_xla, on_xla

TWO_CORES, TWO_PROCESSES = Worker(CPU_NUM_DEVICES="2"), Worker(processes=2)


@pytest.mark.parametrize("case", cases(fit_cases))
def test_on_the_cpu(case):
    case(Accelerator("cpu", "fp32"))


@needs_xla
@pytest.mark.parametrize("case", cases(fit_cases))
def test_on_two_cores(case):
    TWO_CORES.run(on_xla, case)


@pytest.mark.parametrize("case", cases(fit_cases))
def test_in_two_processes(case):
    TWO_PROCESSES.run(case)
