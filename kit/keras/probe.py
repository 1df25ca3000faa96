"""Check a remote TPU's address. TensorFlow would wait on a dead one for minutes, deaf to interrupts."""

from __future__ import annotations

import socket
from urllib.parse import urlsplit

from kit.errors import KitError

TIMEOUT_SECONDS = 5.0
# gRPC runs over HTTP/2, where each side opens with a SETTINGS frame (type 4, in its fourth byte).
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def probe(address: str) -> None:
    """Raise unless a gRPC server answers at "host:port"."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it should read host:port")
        with socket.create_connection((parts.hostname, parts.port), TIMEOUT_SECONDS) as connection:
            connection.sendall(_GREETING)
            with connection.makefile("rb") as reply:
                if reply.read(4)[3:] != b"\4":
                    raise ValueError("what listens there is no gRPC server")
    except (OSError, ValueError) as error:
        raise KitError(
            f"COLAB_TPU_ADDR is {address}, but no TPU answers there ({error}). Colab's TPUs have had no "
            'address since 2024: unset the variable, restart the session and call kit.keras.setup("jax").'
        ) from None
