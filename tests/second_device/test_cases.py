"""The cases that run on the CPU and on XLA, and those for an eager device alone, on the second device."""

import functools

import pytest

from kit.pytorch import Accelerator
from kit.pytorch.tpu import patches
from tests.isolated import cases, run_python
from tests.pytorch import any_device_cases, sharding_cases
from tests.pytorch.fitting import fit_cases
from tests.pytorch.pretrained import habit_cases
from tests.pytorch.pretrained.test_habits import needs_hub
from tests.routes import routes
from tests.second_device import Worker, environment, gpu_cases, launch_cases, needs_compiler, tpu_cases

pytestmark = needs_compiler
WORKERS = {"gpu": Worker("gpu"), "tpu": Worker("tpu"), "two gpus": Worker("gpu", processes=2)}
FIRST_OF_TWO = Worker("gpu", devices=2)


def with_accelerator(case, *arguments):
    case(Accelerator(precision="fp32"), *arguments)


def read_safetensors_on_the_cpu(acc):
    patches.adapt_safetensors(acc.device.type)


def run(device, case, *arguments):
    """Run a case that takes an Accelerator."""
    WORKERS[device].run(
        case if device == "two gpus" else functools.partial(with_accelerator, case), *arguments
    )


@pytest.mark.parametrize("case", cases(any_device_cases))
@pytest.mark.parametrize("device", ["gpu", "tpu"])
def test_any_device(device, case):
    WORKERS[device].run(case)


@pytest.mark.parametrize(("route", "kind"), routes.CASES)
@pytest.mark.parametrize("device", WORKERS)
def test_routes(device, route, kind):
    run(device, routes.run, route, kind)


@pytest.mark.parametrize("case", cases(fit_cases))
@pytest.mark.parametrize("device", WORKERS)
def test_fit(device, case):
    run(device, case)


@needs_hub
@pytest.mark.parametrize("case", cases(habit_cases))
@pytest.mark.parametrize("device", WORKERS)
def test_habits(device, case):
    if device != "tpu":  # safetensors knows CUDA by its name, and would refuse this one.
        run(device, read_safetensors_on_the_cpu)
    run(device, case)


@needs_hub
@pytest.mark.parametrize("case", cases(gpu_cases))
def test_gpu(case):
    FIRST_OF_TWO.run(case)


def test_fit_uses_both_gpus_with_a_loss_whose_tensors_are_on_the_first(capsys):
    FIRST_OF_TWO.run(gpu_cases.fit_uses_both_gpus_with_a_loss_whose_tensors_are_on_the_first)
    assert "unused parameters" not in capsys.readouterr().err


@needs_hub
@pytest.mark.parametrize("case", cases(tpu_cases))
def test_tpu(case):
    WORKERS["tpu"].run(case)


@pytest.mark.parametrize("case", cases(launch_cases, sharding_cases))
def test_two_gpus(case):
    run("two gpus", case)


@pytest.mark.parametrize(("name", "devices"), [("tpu", 1), ("gpu", 2)])
def test_the_doctor_trains(name, devices):
    done = run_python("-m", "kit.pytorch.selfcheck", **environment(name, devices))
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Device: {name} (a stand-in on the CPU), {devices} device" in done.stdout
