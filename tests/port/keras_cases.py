"""Run in a process of their own, on eight JAX devices."""

import numpy as np

from kit.port import port_source
from tests.port.running import PROGRAMS, ported, run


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


def case_colab_tutorial_pasted_from_a_blog():
    pasted = (PROGRAMS / "colab_tutorial.py").read_text().replace("# PASTED:", "\uff03")
    port = port_source(
        pasted.replace('"softmax"', "\u201csoftmax\u201d").replace("    model", "\xa0 \xa0 model")
    )
    assert port.complete, port
    assert "tensorflow" not in port.text
    result = run(port.text)
    assert (result["accuracy"], len(result["curve"])) == (1, 5)
    assert len(result["model"].weights[0].value.devices()) == 8


def case_stateful_text_model():
    port = port_source((PROGRAMS / "old_text_model.py").read_text())
    assert port.complete, port
    result = run(port.text)
    assert result["rates"] == [0.5, 0.25]
    np.testing.assert_array_equal(result["first"], result["after_reset"])
    assert not np.array_equal(result["first"], result["second"])
    assert not np.array_equal(*result["predicted_twice"])
