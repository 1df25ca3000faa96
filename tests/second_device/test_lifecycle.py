"""The rules of the life cycle on the second device, and runs that move between it and the CPU."""

import pytest

from tests.lifecycle import drivers, rules
from tests.second_device import Worker, needs_compiler

pytestmark = needs_compiler
DRIVERS = [driver for driver in rules.RULES if driver != "Keras"]
WORKERS = {name: Worker(name) for name in ("gpu", "tpu")}
ON_THE_CPU, ON_THE_DEVICE = 'Accelerator("cpu"', 'Accelerator("auto"'


def use_the_device(driver):
    drivers.PROGRAMS[driver] = drivers.PROGRAMS[driver].replace(ON_THE_CPU, ON_THE_DEVICE)
    assert ON_THE_DEVICE in drivers.PROGRAMS[driver]


def check(driver, rule):
    use_the_device(driver)
    rules.check(driver, rule)


def move(driver):
    use_the_device(driver)
    # The devices draw different dropout masks.
    on_the_device = {"0.05, 0.25": "0.05, 0.0"}
    on_the_cpu = {**on_the_device, ON_THE_DEVICE: ON_THE_CPU}
    with rules.empty_folder():
        sessions = [
            drivers.session(driver, edits, cut=cut)
            for edits, cut in ((on_the_cpu, 3), (on_the_device, 4), (on_the_cpu, 2), (on_the_device, None))
        ]
    assert [(each.steps, each.variables.acc.accelerated) for each in sessions] == [
        (3, False),
        (4, True),
        (2, False),
        (3, True),
    ]
    assert sessions[-1].result == pytest.approx(rules.whole(driver, on_the_cpu).result, abs=1e-5)


@pytest.mark.parametrize(("driver", "rule"), [(each, rule) for each in DRIVERS for rule in rules.RULES[each]])
@pytest.mark.parametrize("device", WORKERS)
def test_rule(device, driver, rule):
    WORKERS[device].run(check, driver, rule)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("device", WORKERS)
def test_a_run_moves_to_and_from_the_cpu(device, driver):
    WORKERS[device].run(move, driver)
