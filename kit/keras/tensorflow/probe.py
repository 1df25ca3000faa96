"""Check that a server answers at a remote TPU's address before TensorFlow connects to it.

If nothing answers, TensorFlow hangs for minutes and ignores interrupts:
https://github.com/tensorflow/tensorflow/issues/34564
"""

from __future__ import annotations

import socket
from urllib.parse import urlsplit

from kit.errors import KitError

TIMEOUT_SECONDS = 5.0
# gRPC runs over HTTP/2, where each side opens with a SETTINGS frame (type 4, in its fourth byte).
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def probe(address: str) -> None:
    """Raise KitError unless a gRPC server answers at "host:port"."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("the address must have the form host:port")
        with socket.create_connection((parts.hostname, parts.port), TIMEOUT_SECONDS) as connection:
            connection.sendall(_GREETING)
            with connection.makefile("rb") as reply:
                if reply.read(4)[3:] != b"\4":
                    raise ValueError("the port is open, but no gRPC server is listening on it")
    except (OSError, ValueError) as error:
        raise KitError(
            f"COLAB_TPU_ADDR is {address}, but no TPU answers there ({error}). Colab has not used this "
            'variable since 2024. Unset it, restart the session and call kit.keras.setup("jax").'
        ) from None
