"""A prepared `transformers.Trainer` on the CPU, on XLA cores and on the second device."""

import pytest

from kit.pytorch import Accelerator
from kit.pytorch.tpu import patches
from tests import second_device
from tests.isolated import Worker, cases
from tests.lifecycle.rules import empty_folder
from tests.pytorch.pretrained import trainer_cases
from tests.pytorch.pretrained.test_habits import needs_hub
from tests.pytorch.xla.support import needs_xla

pytestmark = needs_hub
ONE_CPU, TWO_CORES = Worker(KIT_DEVICE="cpu"), Worker(KIT_DEVICE="xla", CPU_NUM_DEVICES="2")
SECOND = {name: second_device.Worker(name) for name in ("gpu", "tpu")}


def run(case):
    acc = Accelerator(precision="fp32")
    if acc.device.type == "gpu":  # safetensors knows CUDA by its name, and would refuse this one.
        patches.adapt_safetensors("gpu")
    with empty_folder():
        case(acc)


@pytest.mark.parametrize("case", [*cases(trainer_cases), *trainer_cases.OF_THE_LIFE_CYCLE])
def test_on_the_cpu(case):
    ONE_CPU.run(run, case)


@needs_xla
@pytest.mark.parametrize("case", cases(trainer_cases))
def test_on_two_cores(case):
    TWO_CORES.run(run, case)


@second_device.needs_compiler
@pytest.mark.parametrize("case", cases(trainer_cases))
@pytest.mark.parametrize("device", SECOND)
def test_on_the_second_device(device, case):
    SECOND[device].run(run, case)
