"""`batchwell.local`: a client with a private cluster of its own."""

import atexit
import inspect
import logging
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from batchwell.client import Client
from batchwell.errors import ConfigError
from batchwell.launch import children, private
from batchwell.launch.children import ChildEndedError
from batchwell.launch.private import PrivateCluster
from batchwell.predictor import Predictor
from batchwell.system.threads import Periodic

logger = logging.getLogger("batchwell")


def local(
    model: str | os.PathLike[str] | type[Predictor] | None = None,
    *,
    kind: str | None = None,
    verbose: bool = False,
) -> Client:
    """Start Redis and a worker for each GPU, and return a client once the models are ready.

    `model` is a hub id, a folder, a configured name, a predictor or a config file. The cluster
    ends when the client is closed, or with the interpreter.
    """
    if isinstance(model, Predictor):
        raise ConfigError(
            f"Pass the class {type(model).__name__}, not an instance: each worker makes its own."
        )
    name = _importable(model) if inspect.isclass(model) else model and os.fspath(model)
    is_config = str(name).endswith(".toml")
    options = {"config": Path(str(name)).expanduser().absolute()} if is_config else {"model": name}
    return _LocalClient(kind=kind, verbose=verbose, **options)


class _LocalClient(Client):
    def __init__(self, **options: Any) -> None:
        with ExitStack() as stack:
            url, self._redis = stack.enter_context(private.redis())
            self._cluster = stack.enter_context(PrivateCluster(url, _show, **options).running())
            super().__init__(url)
            self._watch = Periodic("watch the private cluster", self._end_if_broken, 0.5)
            self._watch.start()
            stack.callback(self._watch.stop)
            self._stack, self._pid = stack.pop_all(), os.getpid()
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        super().close()
        if os.getpid() == self._pid:  # A forked child leaves its parent's cluster alone.
            self._stack.close()

    def _end_if_broken(self) -> None:
        """Nothing would start another worker, so callers must get an error and not wait for one."""
        try:
            self._cluster.require_running()
        except ChildEndedError as error:
            logger.error("The private cluster is stopping. %s", error)
            self._watch.stop()
            children.stop([*self._cluster.children, self._redis])
            self._app.store.give_up()


def _importable(predictor: type) -> str:
    """A predictor has a process of its own, which must be able to import it."""
    if predictor.__module__ == "__main__" or not predictor.__qualname__.isidentifier():
        raise ConfigError(
            f"The workers cannot import {predictor.__name__}. Define it at the top of a module of "
            "its own. In a notebook, begin its cell with %%writefile my_model.py."
        )
    return f"{predictor.__module__}:{predictor.__name__}"


def _show(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
