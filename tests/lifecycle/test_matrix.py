"""Every rule of the life cycle for every way of training."""

import pytest

from tests.isolated import read_results, run_python
from tests.keras.test_backends import needs
from tests.keras.worker import CHOICES
from tests.lifecycle import rules

ON_TORCH = [(driver, rule) for driver, named in rules.RULES.items() if driver != "Keras" for rule in named]


@pytest.mark.parametrize(("driver", "rule"), ON_TORCH)
def test_pytorch(driver, rule):
    pytest.importorskip("torch")
    rules.check(driver, rule)


@pytest.fixture(scope="module")
def on_keras(request):
    selected = [item for item in request.session.items if getattr(item, "function", None) is test_keras]
    cases = [f"case_{item.callspec.params['rule']}" for item in selected]
    return read_results(run_python("-m", "tests.lifecycle.on_keras", *cases, **dict.fromkeys(CHOICES)))


@needs("jax")
@pytest.mark.parametrize("rule", rules.RULES["Keras"])
def test_keras(on_keras, rule):
    assert on_keras[f"case_{rule}"] is None, on_keras[f"case_{rule}"]
