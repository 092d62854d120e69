"""What gRPC's own health service says. Kubernetes and load balancers ask it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from client.gateway.gateway import Gateway
from client.gateway.oip import metadata

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]
UNKNOWN = "SERVICE_UNKNOWN"

# The empty name stands for the whole server.
_NAMES = ("", *(each.full_name for each in service_pb2.DESCRIPTOR.services_by_name.values()))
_WATCH_EVERY_S = 0.5


async def status(gateway: Gateway, service: str) -> str:
    if service not in _NAMES:
        return UNKNOWN
    is_serving = not gateway.stopping.is_set() and await metadata.is_ready(gateway.catalog)
    return "SERVING" if is_serving else "NOT_SERVING"


async def changes(gateway: Gateway, service: str) -> AsyncIterator[str]:
    """The status now, and at each change, until the gateway stops."""
    last = None
    while True:
        is_last = gateway.stopping.is_set()
        if (now := await status(gateway, service)) != last:
            yield (last := now)
        if is_last:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(gateway.stopping.wait(), _WATCH_EVERY_S)
