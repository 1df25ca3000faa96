import pytest

from kit.runtime.choice import asked_device
from kit.runtime.plans import make_plan
from tests.runtime.recorded import machine

SPELLINGS = {" GPU ": "cuda", "gpu:1": "cuda:1", "Cuda:1": "cuda:1", "xla:0": "xla", "CPU\n": "cpu"}


@pytest.mark.parametrize(("spelling", "name"), SPELLINGS.items())
def test_the_argument_and_the_variable_are_spelled_alike(spelling, name):
    assert asked_device(spelling, {"KIT_DEVICE": "mps"}) == name
    assert asked_device(" Auto", {"KIT_DEVICE": spelling}) == name


def test_a_blank_variable_asks_for_nothing():
    assert asked_device("auto", {"KIT_DEVICE": " "}) == "auto"


@pytest.mark.parametrize("name", ["", "gpu0", "cuda:", "cuda:x", "cuda:-1", "auto:1", "xlarge"])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match=r"Unknown device.*one of: auto"):
        asked_device(name, {})


def test_setup_reads_the_variable_as_the_accelerator_does():
    plan = make_plan(machine("laptop", env={"KIT_DEVICE": " XLA"}), "torch")
    assert not plan.optional
    assert plan == make_plan(machine("laptop", env={"KIT_DEVICE": "xla"}), "torch")
