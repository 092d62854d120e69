"""Starts the gateway, and stops it once what is under way has been answered."""

import asyncio
import gc
import logging
import resource
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from uuid import uuid4

import uvicorn
import uvloop

from batchwell import Client
from batchwell.api.refusals import Refusal
from batchwell.celery_ext.app import App
from client.gateway import (
    audio,
    batches,
    chat,
    files,
    http,
    jobs,
    metrics,
    openai,
    openapi,
    plain,
    port,
    rerank,
)
from client.gateway.access import Access
from client.gateway.batch_service import BatchService
from client.gateway.gateway import STOPPING, Gateway, logger
from client.gateway.oip import rest, rpc
from client.gateway.options import Options
from client.gateway.pages import assets, docs, status

_GRACE_S, _ERROR_REPLIES_S = 20, 5
# Longer than load balancers' usual idle timeouts, so that none sends on a closing connection.
_IDLE_S = 75
_SPARE_THREADS = 16


def run(options: Options) -> None:
    family, address = port.resolve(options)
    access, tls = Access(options, address[0]), port.tls(options)
    with (
        Client() as client,
        App("gateway") as app,
        port.listen(family, address) as listener,
        BatchService(options.files, options.max_store_bytes)
        if options.files
        else nullcontext() as batch_service,
    ):
        logging.basicConfig(format="%(asctime)s %(message)s")
        logger.setLevel(logging.INFO)
        with suppress(ValueError, OSError):  # A caller who is refused still needs a socket.
            resource.setrlimit(
                resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
            )
        # The garbage collector would walk a large body's lists many times during decoding.
        gc.freeze()
        gc.set_threshold(100_000)
        uvloop.run(_serve(Gateway(options, access, client, app, batch_service), listener, tls))


async def _serve(gateway: Gateway, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    threads = ThreadPoolExecutor(gateway.options.max_concurrency + _SPARE_THREADS)
    asyncio.get_running_loop().set_default_executor(threads)
    # An abstract socket leaves no file behind. The gRPC handlers check the key themselves.
    inner, grpc_server = f"batchwell-{uuid4().hex}", rpc.server(gateway)
    grpc_server.add_insecure_port(f"unix-abstract:{inner}")
    described = [
        plain.routes,
        jobs.routes,
        chat.routes,
        openai.routes,
        audio.routes,
        files.routes,
        batches.routes,
        rerank.routes,
        rest.routes,
        metrics.routes,
    ]
    groups = [*described, openapi.routes(described), assets.routes, status.routes, docs.routes]
    config = uvicorn.Config(
        http.application(gateway, (route for group in groups for route in group)),
        http=partial(port.Connection, f"\0{inner}"),  # type: ignore[arg-type]
        ssl_context_factory=(lambda *_: tls) if tls else None,
        timeout_keep_alive=_IDLE_S,
        timeout_graceful_shutdown=_GRACE_S + _ERROR_REPLIES_S,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    watches = [
        asyncio.create_task(gateway.watch_workers()),
        asyncio.create_task(gateway.board.keep_history()),
    ]
    await grpc_server.start()
    host = f"[{host}]" if ":" in (host := gateway.options.host) else host
    print(f"Gateway: http{'s' * bool(tls)}://{host}:{gateway.options.port}", flush=True)
    try:
        await _Server(config, gateway, grpc_server).serve([listener])
    finally:
        for watch in watches:
            watch.cancel()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, gateway: Gateway, grpc_server: Any) -> None:
        super().__init__(config)
        self._gateway, self._grpc_server = gateway, grpc_server

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_S, self._interrupt_all)
        self._gateway.stopping.set()
        grpc_stopped = asyncio.create_task(self._grpc_server.stop(_GRACE_S + _ERROR_REPLIES_S))
        await super().shutdown(sockets)
        while not (grpc_stopped.done() or self.force_exit):
            await asyncio.sleep(0.05)
        await self._grpc_server.stop(None)

    def _interrupt_all(self) -> None:
        for context in self._gateway.in_flight:
            context.interrupt(Refusal(503, STOPPING))
