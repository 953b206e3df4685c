"""Tells systemd that the server is ready, where a unit of Type=notify waits for that."""

import os
import socket
import warnings


def notify_ready() -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        warnings.warn(f"systemd cannot be told that the server is ready (NOTIFY_SOCKET): {error}.", stacklevel=2)
