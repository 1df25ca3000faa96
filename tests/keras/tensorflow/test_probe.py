import socket
import threading

import pytest

from kit.errors import KitError
from kit.keras.tensorflow import probe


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
