"""What we change in Flower: its defaults, and the buttons on its pages."""

from typing import Any
from urllib.parse import urlsplit

from flower import urls
from flower.api import BaseApiHandler
from flower.api.control import TaskRevoke
from flower.api.tasks import TaskResult
from flower.api.workers import ListWorkers
from flower.options import options
from flower.views.tasks import TaskView
from tornado import web

from batchwell.errors import RedisUnavailableError, UnknownIdError
from batchwell.results import job_list
from batchwell.store import names

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip")
_NEEDS_A_LOGIN = "This needs a login. Start Flower with --basic-auth=USER:PASSWORD."
_flowers_own_check = BaseApiHandler.prepare


def extend() -> None:
    """Flower reads its flags and variables after this, so they still decide."""
    # By default Flower listens on every interface, and its table omits our summaries.
    options.address = options.address or "127.0.0.1"
    options.tasks_columns = "name,uuid,state,args,result,worker,received,runtime"
    BaseApiHandler.prepare = _require_login
    BaseApiHandler.set_default_headers = _ask_for_login
    TaskView.set_default_headers = _forbid_frames
    ours = {TaskRevoke: _Terminate, TaskResult: _Result}
    for at, route in enumerate(urls.handlers):
        if isinstance(route, tuple) and route[1] in ours:
            urls.handlers[at] = (route[0], ours[route[1]])


def _require_login(handler: Any) -> None:
    """Flower would advise a variable that opens its whole API to every web site."""
    if isinstance(handler, TaskRevoke | ListWorkers) and _is_from_own_page(handler):
        return
    try:
        _flowers_own_check(handler)
    except web.HTTPError:
        raise web.HTTPError(401, _NEEDS_A_LOGIN) from None


def _is_from_own_page(handler: Any) -> bool:
    """In a browser on this machine. A page can forge none of these headers."""
    request = handler.request
    return (
        handler.application.options.address in _LOOPBACK
        and not handler.application.options.unix_socket
        # Another site's name may have been made to lead here.
        and request.host_name.strip("[]") in _LOOPBACK
        and request.headers.get("Sec-Fetch-Site") == "same-origin"
        # A proxy may have rewritten the host.
        and urlsplit(request.headers.get("Referer", "")).netloc == request.host
        and not any(name in request.headers for name in _PROXY_HEADERS)
    )


def _ask_for_login(handler: Any) -> None:
    """Or a browser that logged in on a task's page would not send the login with its buttons."""
    super(BaseApiHandler, handler).set_default_headers()
    if handler.application.options.basic_auth:
        handler.set_header("WWW-Authenticate", 'Basic realm="flower"')


def _forbid_frames(handler: Any) -> None:
    """Or another site could lay its own page over the Terminate button."""
    super(TaskView, handler).set_default_headers()
    handler.set_header("X-Frame-Options", "SAMEORIGIN")


class _Terminate(TaskRevoke):
    """Cancels in Redis, and says what came of it. Flower says "Revoked" whatever happens."""

    @web.authenticated
    async def post(self, taskid: str) -> None:
        if self.application.options.read_only:
            raise web.HTTPError(403, "Read only mode is enabled")
        task = self.application.events.state.tasks.get(taskid)
        is_chunk = task is not None and task.name == names.CHUNK and task.parent_id
        ids = (task.root_id, task.parent_id) if is_chunk else (taskid, taskid)
        try:
            id, is_cancelled = await self.run_blocking("task.revoke", taskid, self._cancel, *ids)
        except RedisUnavailableError as error:
            raise web.HTTPError(503, "%s", error) from None
        except UnknownIdError:
            if not is_chunk:  # A task of the user's own, or one that has yet to be sent.
                await super().post(taskid)
                return
            id, is_cancelled = task.parent_id, False
        if not is_cancelled:
            raise web.HTTPError(409, "%s has ended already.", id)
        self.write({"message": f"Cancelled {id}."})

    def _cancel(self, file_job: str, work: str) -> tuple[str, bool]:
        id = file_job if self.capp.store.reports.get(file_job) else work
        return id, job_list.cancel(self.capp.backend, id)


class _Result(TaskResult):
    """This route reads Redis, where the outputs and the errors' messages are."""

    @web.authenticated
    async def get(self, taskid: str) -> None:
        if await self.run_blocking("task.result", taskid, self.capp.store.records.exists, taskid):
            raise web.HTTPError(403, "Outputs are for their caller: use Client.job(id).get().")
        await super().get(taskid)
