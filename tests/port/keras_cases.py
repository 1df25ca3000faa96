"""Run in a process of their own, on eight JAX devices."""

import numpy as np

from tests.port.running import ported, run


def case_resolver_and_strategy():
    result = run(ported("strategy_keras"))
    assert (result["cores"], result["tpu"]) == (8, False)
    np.testing.assert_allclose(result["weights"], [[2], [-1]], atol=0.01)


def case_keras_to_tpu_model():
    result = run(ported("old_keras"))
    assert result["accuracy"] > 0.9
    assert len(result["curve"]) == 10
    assert result["guesses"].shape == (3, 2)
    assert len(result["model"].weights[0].value.devices()) == 8
