"""`batchwell serve`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from batchwell.errors import ConfigError
from batchwell.system.ports import LOOPBACK
from client import terminal
from client.gateway.options import Options

PORT = 8000


def serve(
    port: Annotated[int, typer.Option(min=1, max=65535, help="For HTTP and gRPC alike.")] = PORT,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs BATCHWELL_API_KEY or --no-key.")
    ] = LOOPBACK,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="Answer anyone who can reach the port.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if that is apart.")] = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, max=2**31 - 1)] = 64 * 2**20,
    max_concurrency: Annotated[
        int, typer.Option(min=1, help="Requests under way. More are refused with 429.")
    ] = 256,
    timeout: Annotated[
        float, typer.Option(help="Seconds for an answer, or for a stream's next piece.")
    ] = 300,
    flower_url: Annotated[
        str, typer.Option(help='For the status page to link to. "" for no link.')
    ] = f"http://{LOOPBACK}:5555",
    access_log: Annotated[bool, typer.Option(help="Log every request, not only 5xx.")] = True,
    files: Annotated[
        str | None,
        typer.Option(metavar="FOLDER_OR_URL", help="Where /v1/files and /v1/batches keep theirs."),
    ] = None,
    max_store_bytes: Annotated[
        int, typer.Option(min=1, help="Once --files holds this much, it takes nothing new.")
    ] = 100 * 2**30,
) -> None:
    """Answer HTTP and gRPC callers, and serve metrics and a status page."""
    if not 0 < timeout <= 10**6:
        raise ConfigError("--timeout must be above 0, and at most 1,000,000.")
    if flower_url and not flower_url.startswith(("http://", "https://")):
        raise ConfigError("--flower-url must start with http:// or https://.")
    if tls_key and not tls_cert:
        raise ConfigError("--tls-key needs --tls-cert.")
    options = Options(
        host,
        port,
        no_key,
        tls_cert,
        tls_key,
        max_body_bytes,
        max_concurrency,
        timeout,
        flower_url,
        access_log,
        files,
        max_store_bytes,
    )
    terminal.stop_as_by_ctrl_c()
    with suppress(KeyboardInterrupt):
        from client.gateway import server  # gRPC would slow the start of every other command.

        server.run(options)
