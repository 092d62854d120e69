"""Keeps processes running. `restarts` decides when one that has ended starts again."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from batchwell.errors import BatchwellError
from batchwell.launch import restarts
from batchwell.launch.children import Child
from batchwell.launch.restarts import Restart
from batchwell.system.processes import how_it_ended

_LOOK_EVERY_S = 0.1


@dataclass
class Service:
    name: str
    start: Callable[[], Child]
    is_ready: Callable[[Child], bool]
    on_end: Callable[[], str | None] = lambda: None
    """It may return a sentence on the cause."""
    child: Child | None = None
    ready_since: float | None = None
    restart: Restart = field(default_factory=Restart)
    starts_at: float = 0.0
    failure: str = ""
    """How it last ended."""


class Supervisor:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._services: list[Service] = []

    def start(self, *services: Service, needs_one: bool = False) -> None:
        """Returns once each is ready or has failed. With `needs_one`, raises if all have failed."""
        self._services += services
        while not all(each.ready_since or each.failure for each in services):
            self._tend(needed=services if needs_one else ())

    def watch(self) -> None:
        while True:
            self._tend()

    def _tend(self, needed: tuple[Service, ...] = ()) -> None:
        for service in self._services:
            if failure := self._advance(service):
                service.failure = failure
                if needed and all(each.failure and not each.ready_since for each in needed):
                    raise BatchwellError("\n".join(each.failure for each in needed))
                self._plan_restart(service)
        time.sleep(_LOOK_EVERY_S)

    def _advance(self, service: Service) -> str | None:
        """Start it if that is due, and note when it is ready. Returns how it failed, if it has."""
        if service.child is None:
            try:
                if time.monotonic() >= service.starts_at:
                    service.child = service.start()
            except OSError as error:
                return f"{service.name} could not be started: {error}."
        elif (status := service.child.poll()) is not None:
            service.child = None
            cause = service.on_end() or ""
            return f"{service.name} ended with {how_it_ended(status)}. {cause}".strip()
        elif not service.ready_since and service.is_ready(service.child):
            service.ready_since = time.monotonic()
            if service.failure:
                self._say(f"{service.name} is back.")
        return None

    def _plan_restart(self, service: Service) -> None:
        now = time.monotonic()
        restart = restarts.after(service.restart, now - (service.ready_since or now))
        service.restart, service.starts_at = restart, now + restart.wait_s
        service.ready_since = None
        when = f"in {restart.wait_s:g} s" if restart.wait_s else "now"
        note = f"It keeps failing, {restart.failures} times in a row. " * restart.keeps_failing
        self._say(f"{service.failure} {note}It starts again {when}.")
