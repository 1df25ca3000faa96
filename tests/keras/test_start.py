from types import SimpleNamespace

import pytest

import kit
from kit.errors import KitError
from kit.keras import backend as choice
from kit.keras.start import _fastest_precision
from tests.keras.worker import CHOICES


@pytest.fixture
def machine(monkeypatch):
    def pretend(packages="jax tensorflow", tpu=False, gpu=False, loaded=None, **variables):
        installed = {"keras", *packages.split()}
        for name in CHOICES:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for lookup in ("find_spec", "installed_version"):
            monkeypatch.setattr(choice, lookup, lambda name: "1" if name in installed else None)
        monkeypatch.setattr(choice, "find_tpu", lambda: tpu)
        monkeypatch.setattr(choice, "find_gpus", lambda: gpu)
        monkeypatch.setattr(choice, "_loaded_backend", lambda: loaded)

    return pretend


@pytest.mark.parametrize(
    ("facts", "device", "expected"),
    [
        ({"tpu": True}, "auto", "jax"),
        ({"tpu": True, "KERAS_BACKEND": "tensorflow"}, "auto", "jax"),
        ({"gpu": True, "packages": "jax tensorflow jax-cuda12-plugin"}, "auto", "jax"),
        ({"gpu": True}, "auto", "tensorflow"),
        ({}, "auto", "tensorflow"),
        ({}, "xla", "jax"),
        ({"packages": "jax"}, "cpu", "jax"),
        ({"KERAS_BACKEND": "jax"}, "auto", "jax"),
        ({"loaded": "jax"}, "auto", "jax"),
        ({"COLAB_TPU_ADDR": "127.0.0.1:1", "KERAS_BACKEND": "jax"}, "auto", "tensorflow"),
    ],
)
def test_auto_takes_a_back_end_that_reaches_the_device(machine, facts, device, expected):
    machine(**facts)
    assert choice.choose_backend("auto", device) == expected


@pytest.mark.parametrize(
    ("facts", "backend", "message"),
    [
        ({"tpu": True, "loaded": "tensorflow"}, "auto", "already imported with the tensorflow back end"),
        ({"loaded": "torch"}, "auto", "already imported with the torch back end"),
        ({"packages": "jax"}, "tensorflow", r'tensorflow is not installed. kit.setup\("tensorflow"\)'),
    ],
)
def test_an_impossible_back_end_is_explained(machine, facts, backend, message):
    machine(**facts)
    with pytest.raises(KitError, match=message):
        choice.choose_backend(backend, "auto")


@pytest.mark.parametrize("option", ["backend", "device", "precision"])
def test_unknown_options_list_the_choices(option):
    with pytest.raises(ValueError, match=f"{option}( is)? 'fast'.*one of: auto"):
        kit.keras.setup(**{option: "fast"})


@pytest.mark.parametrize(
    ("kind", "capability", "expected"),
    [
        ("tpu", 0, "bf16"),
        ("gpu", 8.0, "bf16"),
        ("gpu", 7.5, "fp16"),
        ("gpu", 6.0, "fp32"),
        ("cpu", 0, "fp32"),
    ],
)
def test_precision_suits_the_hardware(kind, capability, expected):
    assert _fastest_precision(SimpleNamespace(kind=kind, capability=capability)) == expected
