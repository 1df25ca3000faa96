import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import kit
from kit.errors import KitError
from kit.keras import choice, probe
from kit.keras.start import _fastest_precision
from tests.keras.worker import CHOICES, HERE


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


def test_importing_the_package_leaves_the_back_end_open():
    code = "import sys, kit.keras; assert not {'keras', 'jax', 'tensorflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=HERE.parents[1])


def test_probe_refuses_a_closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(KitError, match=r"no TPU answers there.*refused"):
            probe.probe(f"127.0.0.1:{closed.getsockname()[1]}")


def test_probe_gives_up_on_a_silent_server(monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(KitError, match="timed out"):
        probe.probe(f"127.0.0.1:{silent.getsockname()[1]}")


def test_probe_refuses_another_kind_of_server():
    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(KitError, match="no gRPC server"):
            probe.probe(f"127.0.0.1:{server.getsockname()[1]}")


def test_probe_needs_a_port():
    with pytest.raises(KitError, match="host:port"):
        probe.probe("127.0.0.1")
