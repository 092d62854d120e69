"""Starts a command that runs until it is stopped."""

from harness import until

from batchwell.system.ports import LOOPBACK, free_port

PATIENCE_S = 400  # A first start downloads and times its models.


def start_server(site, words, **variables):
    """The process, once it is ready, and the address of its gateway if it has one."""
    port, gateway = free_port(), None
    words = [word.replace("0.0.0.0", LOOPBACK) for word in words]
    if "up" in words:
        words.append(f"--flower-port={free_port()}")
        variables["XDG_DATA_HOME"] = str(site.folder / "data")
    if "up" in words or "serve" in words:
        gateway, sign = f"localhost:{port}", "Gateway: "
        words.append(f"--port={port}")
    elif "flower" in words:
        sign = "Visit me at"
        words.append(f"--port={port}")
    else:
        sign = "Simulating" if "simulate" in words else None
    server = site.start(*words, **variables)
    if sign:
        until(lambda: server.require_running() or sign in server.log(), PATIENCE_S)
    else:
        site.await_ready(server, PATIENCE_S)
    return server, gateway
