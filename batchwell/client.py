"""`Client` and `Job`: Batchwell for an application that should not have to know Celery."""

import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Self, TypeVar
from uuid import uuid4

import msgspec

from batchwell.celery_ext.app import App
from batchwell.data.answer_schemas import sendable
from batchwell.errors import ConfigError, InputError
from batchwell.results import job_list, streaming
from batchwell.results.handle import Handle
from batchwell.results.outcomes import outputs_of
from batchwell.results.waiter import ASYNCIO, BLOCKING, IO, Deadline, Pause, block
from batchwell.store.records import Progress
from batchwell.store.reports import JobReport
from batchwell.submit import dispatch, streams
from batchwell.submit.sharing import Call, SendAlone, Sharing
from batchwell.system.processes import PerProcess
from batchwell.timings import Timings

_Params = Mapping[str, Any] | None
_Path = str | os.PathLike[str]
_Table = TypeVar("_Table")


class Job:
    """A batch that has been sent. Any process can find it again with `Client.job(id)`."""

    def __init__(self, app: App, id: str) -> None:
        self._handle = Handle(app.backend, id)
        self.id = id

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def progress(self) -> Progress:
        return self._handle.progress()

    def timings(self) -> Timings | None:
        """Where its time went. None until it has succeeded."""
        return self._handle.timings()

    def get(self, timeout: float | None = None) -> Any:
        """The outputs, in row order. After a timeout the work goes on, and you may ask again."""
        return self._handle.get(timeout)

    async def aget(self, timeout: float | None = None) -> Any:
        return outputs_of(await self._handle.outcome(ASYNCIO, timeout))

    def chunks(self, timeout: float | None = None) -> Iterator[tuple[int, Any]]:
        """Each chunk's first row and its outputs, in order, as soon as it is done."""
        return streaming.chunks(self._handle, Deadline(timeout))

    def cancel(self) -> bool:
        """Stop the work and free its rows. False if it had succeeded or failed already."""
        return self._handle.backend.cancel(self.id)

    def forget(self) -> None:
        """Free the result in Redis now, ahead of its expiry."""
        self._handle.backend.forget(self.id)


class Client:
    """Sends batches to the workers on one Redis. One client serves all threads, and forks too."""

    def __init__(self, url: str | None = None) -> None:
        self._app = App.for_caller(url)
        self._sharing = PerProcess(lambda: Sharing(self._app))

    def infer(
        self,
        batch: Any,
        model: str | None = None,
        params: _Params = None,
        *,
        timeout: float | None = None,
        queue: str | None = None,
        partial: bool = False,
        timings: bool = False,
    ) -> Any:
        """The outputs for a batch of any size. Nothing stays in Redis, even after a timeout.

        With `timings`, a pair: the outputs and their `Timings`.
        """
        call = Call(batch, model, params, queue, partial, timeout, timings)
        return block(self._infer(BLOCKING, call))

    async def ainfer(
        self,
        batch: Any,
        model: str | None = None,
        params: _Params = None,
        *,
        timeout: float | None = None,
        queue: str | None = None,
        partial: bool = False,
        timings: bool = False,
    ) -> Any:
        call = Call(batch, model, params, queue, partial, timeout, timings)
        return await self._infer(ASYNCIO, call)

    async def _infer(self, io: IO, call: Call) -> Any:
        sharing, sent = self._sharing.get(), None
        member = sharing.enter(call)
        try:
            if member.answer:  # It shares a request with other calls, which a thread sends.
                await io.sleep(Pause(call.timeout, member.answer))
                with suppress(SendAlone):
                    if member.answer.done():
                        return sharing.outputs(member)
                    return await io.call(lambda: sharing.outputs(member))
            handle = Handle(self._app.backend, str(uuid4()))
            with handle.expecting() as waiter:
                await io.call(
                    lambda: call.send(self._app, handle.id, waiter), undo=self._app.backend.discard
                )
                sent = handle
                outputs = member.learn(outputs_of(await handle.outcome(io, member.time_left)))
            return (outputs, await io.call(handle.timings)) if call.is_timed else outputs
        finally:
            if unwanted := sharing.leave(member):
                await io.tidy(lambda: self._app.backend.discard(unwanted))
            elif sent:
                await io.tidy(sent.discard)

    def submit(
        self,
        batch: Any,
        model: str | None = None,
        params: _Params = None,
        *,
        queue: str | None = None,
        expires: dispatch.Moment = None,
        partial: bool = False,
    ) -> Job:
        """Send a batch without waiting. Its result is kept for the workers' `retention_s`."""
        id = dispatch.send(self._app, batch, model, params, partial, queue=queue, expires=expires)
        return Job(self._app, id)

    async def asubmit(
        self, batch: Any, model: str | None = None, params: _Params = None, **options: Any
    ) -> Job:
        """If it is cancelled, nothing stays in Redis."""
        return await ASYNCIO.call(
            lambda: self.submit(batch, model, params, **options),
            undo=lambda job: self._app.backend.discard(job.id),
        )

    def stream(
        self,
        batch: Any,
        model: str | None = None,
        params: _Params = None,
        *,
        timeout: float | None = None,
        queue: str | None = None,
    ) -> Generator[tuple[int, Any], None, None]:
        """(row index, piece) as each is made. `timeout` is for the next. Closing it stops the work.

        From a predictor with no `stream`, each row's output is its one piece.
        """
        return streams.pieces(self._app, Deadline(timeout), batch, model, params, queue)

    async def astream(
        self,
        batch: Any,
        model: str | None = None,
        params: _Params = None,
        *,
        timeout: float | None = None,
        queue: str | None = None,
    ) -> AsyncGenerator[tuple[int, Any], None]:
        pieces = streams.apieces(self._app, Deadline(timeout), batch, model, params, queue)
        async with aclosing(pieces):
            async for piece in pieces:
                yield piece

    def signature(self, model: str | None = None, timeout: float | None = None) -> Any:
        """An exported model's inputs and outputs, as a dict. None for any other model."""
        served, _ = streaming.await_model(self._app.store, model, None, Deadline(timeout))
        return msgspec.to_builtins(served.signature)

    def job(self, id: str) -> Job:
        """The job under an id from `submit` or `infer.delay`."""
        job = Job(self._app, id)
        job.progress()
        return job

    def run(
        self,
        input: _Path | Sequence[_Path],
        output: _Path,
        model: str | None = None,
        params: _Params = None,
        *,
        detach: bool = False,
        on_progress: Callable[[JobReport], object] | None = None,
        **options: Any,
    ) -> JobReport:
        """Run a model over a data set, or go on with it. `options` are `batchwell run`'s flags.

        `on_progress` is called twice a second on another thread, and once at the end.
        """
        with _needs_of_file_jobs():
            from batchwell.files import detached, job, plan
            from batchwell.files.frames import libraries
            from batchwell.files.prompts.options import pydantic_model
        if libraries.is_table(input):
            raise InputError(
                f"run reads files, and this {type(input).__name__} is in memory. Use "
                "client.map(table), which returns the table with the outputs, and then save that."
            )
        typed, params = pydantic_model(params, options), params and sendable(dict(params))
        to_do = plan.make(input, output, model=model, params=params, **options)
        if detach:
            return detached.start(self._app, to_do, typed)
        return job.run(self._app, to_do, on_progress=on_progress, pydantic_model=typed)

    def map(
        self,
        table: _Table,
        model: str | None = None,
        params: _Params = None,
        *,
        on_progress: Callable[[JobReport], object] | None = None,
        error_column: str | None = None,
        **options: Any,
    ) -> _Table:
        """A new pandas, Polars or Arrow table, or `datasets.Dataset`, with the model's outputs.

        `options` are those of `run` that are not about files, such as `column`. A row that fails
        has no output. Its cause is in `error_column`, and without that there is a warning.
        `on_progress` takes the place of the progress bar.
        """
        with _needs_of_file_jobs():
            from batchwell.files import mapping
        return mapping.run(self._app, table, model, params, options, on_progress, error_column)

    def jobs(self) -> list[JobReport]:
        """The jobs that are running, and the file jobs that have ended within `retention_s`."""
        return job_list.collect(self._app.store)

    def cancel(self, id: str) -> bool:
        """Stop a file job, or any other work. False if it had succeeded or failed already."""
        return job_list.cancel(self._app.backend, id)

    def close(self) -> None:
        self._app.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _needs_of_file_jobs() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"File jobs need {error.name}: pip install pyarrow fsspec openpyxl tqdm"
        ) from None
