"""Ports for the servers that Batchwell starts on this machine."""

import socket

LOOPBACK = "127.0.0.1"


def free_port(preferred: int = 0) -> int:
    """`preferred` if nothing listens on it, and otherwise any free port."""
    try:
        with socket.create_server((LOOPBACK, preferred)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return free_port()
