"""Loads a model's new version beside the old, when asked to or when its files change."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from batchwell.config.graph import in_order
from batchwell.config.settings import ModelSettings, Settings
from batchwell.errors import BatchwellError, ModelLoadError
from batchwell.results.waiter import Deadline, poll
from batchwell.store import pins
from batchwell.store.store import Store
from batchwell.system.threads import Periodic
from batchwell.weights import sources
from worker_config.node.host import Host

logger = logging.getLogger("batchwell")

_EVERY_S = 0.5
# Files that have been still for this long are taken to be copied.
_SETTLED_S = 2.0
_CONFIG = "config"
_MAY_CHANGE = ("models", "default_model")


class Reloader:
    def __init__(self, host: Host, store: Store, on_switch: Callable[[], None]) -> None:
        self._host, self._store, self._on_switch = host, store, on_switch
        self._tried: dict[str, Any] = {}
        self._seen, self._seen_since = self._fingerprints(), 0.0
        self._tried = self._seen
        host.reloaded = store.now()
        self._thread = Periodic("look for new versions", self._round, _EVERY_S)
        self.start = self._thread.start

    def _round(self) -> None:
        if self._host.state == "stopping":
            self._thread.stop()
            return
        self._reload_if_asked()
        self._reload_if_changed()
        self._retire()

    def _reload_if_asked(self) -> None:
        host = self._host
        asked = {
            name: at
            for name, at in self._store.registry.reloads_asked().items()
            if at > host.reloaded
        }
        if asked:
            self._reload(lambda name: "" in asked or name in asked)
            host.reloaded = max(asked.values())
            host.changed.set()

    def _reload_if_changed(self) -> None:
        if (seen := self._fingerprints()) != self._seen:
            self._seen, self._seen_since = seen, time.monotonic()
        elif seen != self._tried and time.monotonic() - self._seen_since > _SETTLED_S:
            tried, self._tried = self._tried, seen
            self._reload(lambda name: seen.get(name) != tried.get(name))

    def _fingerprints(self) -> dict[str, Any]:
        """For each model, a value that changes when its config or its files do."""
        if not self._host.settings.watch:
            return {}
        try:
            settings = self._host.read_settings()
        except BatchwellError as error:
            return self._tried | {"": str(error)}
        found = {name: (model, self._stamps(model)) for name, model in settings.models.items()}
        return found | {"": settings}

    def _stamps(self, model: ModelSettings) -> list[Any]:
        folder, stamps = self._host.folder, []
        module = (model.predictor or "").partition(":")[0].replace(".", "/")
        for source in [*model.sources, *([f"{module}.py"] if module else [])]:
            with suppress(OSError):  # A file went away as it was listed.
                for file in sources.files(sources.local(source, folder)):
                    status = file.stat()
                    stamps.append((file, status.st_ino, status.st_size, status.st_mtime_ns))
        return stamps

    def _reload(self, is_wanted: Callable[[str], bool]) -> None:
        host = self._host
        try:
            settings = host.read_settings()
        except BatchwellError as error:
            self._set_error(_CONFIG, str(error))
            return
        self._set_error(_CONFIG, self._needs_restart(settings))
        for name in host.reload_errors.keys() - {_CONFIG, *settings.models}:
            self._set_error(name, None)
        members = {name: model.members for name, model in settings.models.items()}
        order, wanted = in_order(members, "model"), set(filter(is_wanted, members))
        for name in reversed(order):  # A pipeline brings the steps that are new with it.
            wanted.update(set(members[name]) - host.versions.keys() if name in wanted else ())
        for name in order:
            if not (model := settings.models[name]).served_on(host.queue):
                host.models = host.models | ({} if name in host.versions else {name: model})
            elif name in wanted:
                self._load(name, model, settings)
        if settings.default_model in (None, *host.models):
            host.default_model = settings.default_model

    def _load(self, name: str, model: ModelSettings, settings: Settings) -> None:
        host, stamps = self._host, self._stamps(model)
        logger.info("Loading a new version of %s.", name)
        try:
            for member in model.members:
                self._await_step(name, member, settings.models[member])
            with host.trying(name, model) as version:
                if self._stamps(model) != stamps:
                    raise ModelLoadError(f"The files of {name!r} changed while it was loading.")
                host.switch(name, model, version, self._store.now())
        except ModelLoadError as error:
            self._set_error(name, str(error))
            return
        self._on_switch()
        self._set_error(name, None)
        logger.info("%s is now at revision %s.", name, version.status.revision)

    def _await_step(self, pipeline: str, name: str, model: ModelSettings) -> None:
        """Wait until a step's model is served. Another worker may still be loading it."""
        host = self._host
        unserved = ModelLoadError(f"Pipeline {pipeline!r} needs {name!r}, which no worker serves.")

        def look() -> bool | None:
            if (cluster := self._store.cluster()).serving(name):
                return True
            others = [w for w in cluster.workers if w.name != host.name]
            may_come = any(model.served_on(w.queue) and name not in w.reload_errors for w in others)
            if not (may_come or name in host.versions):
                raise unserved
            return None

        poll(look, Deadline(model.timeout_s), lambda: unserved)

    def _needs_restart(self, new: Settings) -> str | None:
        host = self._host
        names = [n for n in new.__struct_fields__ if n not in _MAY_CHANGE]
        changes = [n for n in names if getattr(new, n) != getattr(host.settings, n)]
        served = {name for name, model in new.models.items() if model.served_on(host.queue)}
        changes += [f"the removal of {name}" for name in host.versions if name not in served]
        return f"These wait for a restart: {', '.join(changes)}." if changes else None

    def _set_error(self, name: str, error: str | None) -> None:
        others = {n: each for n, each in self._host.reload_errors.items() if n != name}
        self._host.reload_errors = others | ({name: error} if error else {})
        self._host.changed.set()
        if error:
            logger.error("%s", error)

    def _retire(self) -> None:
        """Stop the older versions that no unfinished job is pinned to."""
        replaced = {
            name: versions for name, versions in self._host.versions.items() if versions.older
        }
        if not replaced:
            return
        store, now = self._store, self._store.now()
        jobs = store.job_index.unfinished().items()
        owners = {order.owner or pins.of_job(id) for id, order in jobs}
        owners |= {pins.of_file_job(job.id) for job in store.reports.all() if not job.has_ended}
        for name, versions in replaced.items():
            needed = filter(None, (store.pins.settle(owner, name) for owner in owners))
            for version in versions.retire(needed, now):
                version.stop()
