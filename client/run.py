"""`batchwell run`: a model over a file."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from batchwell import JobReport, errors
from batchwell.celery_ext.app import App
from batchwell.config import settings
from batchwell.data.failures import QuotaError
from batchwell.errors import BatchwellError, ConfigError, InputError
from batchwell.files import figures
from batchwell.launch import private
from batchwell.launch.children import ChildEndedError
from batchwell.launch.private import PrivateCluster
from client import terminal
from client.preview import Preview, Trial
from client.progress import Display
from client.terminal import INTERRUPTED

if TYPE_CHECKING:
    from batchwell.files.plan import Plan

SOME_ROWS_FAILED, TOO_MANY_FAILED, STOPPED = 3, 4, 5

_TRANSIENT = (
    errors.RedisUnavailableError,
    errors.OverloadedError,
    errors.LostError,
    errors.StorageError,
    errors.CancelledError,
    ChildEndedError,
)


def _option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel=panel, show_default=False, metavar=metavar
    )


def run(
    context: typer.Context,
    input: Annotated[list[str], typer.Argument(help="Files, folders, globs or URLs; - for stdin.")],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", help=".parquet, .jsonl, .csv, .npy, folder/ or postgresql://"
        ),
    ],
    model: Annotated[
        str | None,
        _option("Model", "Its name; on a private cluster also a hub id, folder or module:Class."),
    ] = None,
    kind: Annotated[str | None, _option("Model", terminal.KIND_HELP)] = None,
    column: Annotated[
        list[str] | None,
        _option(
            "Model",
            "What it gets: a column, a,b or '*,-id'. Repeat for named inputs.",
            metavar="[NAME=]COLUMN",
        ),
    ] = None,
    param: Annotated[
        list[str] | None, _option("Model", "A parameter, as JSON or text.", metavar="NAME=VALUE")
    ] = None,
    prompt: Annotated[
        str | None, _option("Prompt", "The model's text for each row, with {column} for a cell.")
    ] = None,
    prompt_file: Annotated[
        str | None, _option("Prompt", "A file with the prompt.", metavar="FILE")
    ] = None,
    system: Annotated[str | None, _option("Prompt", "A chat model's system message.")] = None,
    choices: Annotated[
        list[str] | None, _option("Prompt", "The answer is one of these.", metavar="A,B,C")
    ] = None,
    schema: Annotated[
        str | None,
        _option("Prompt", "The answer's JSON Schema. Its fields are columns.", metavar="FILE"),
    ] = None,
    split: Annotated[
        int | None,
        _option("Long texts", "A row for each passage of at most this length.", metavar="TOKENS"),
    ] = None,
    overlap: Annotated[
        int | None, _option("Long texts", "The most that two passages share.", metavar="TOKENS")
    ] = None,
    pool: Annotated[
        str | None, _option("Long texts", "One vector for each document.", metavar="mean")
    ] = None,
    truncated_column: Annotated[
        str | None, _option("Long texts", "Mark the rows that were cut short.", metavar="NAME")
    ] = None,
    query: Annotated[str | None, _option("Postgres", "The rows to read.", metavar="SQL")] = None,
    from_table: Annotated[str | None, _option("Postgres", "The table to read.")] = None,
    table: Annotated[
        str | None, _option("Postgres", "The table to write, or else to read.")
    ] = None,
    key: Annotated[
        list[str] | None, _option("Postgres", "What tells the rows apart.", metavar="COLUMN")
    ] = None,
    own_table: Annotated[
        bool, _option("Postgres", "Let --update delete from any table.", "--own-table")
    ] = False,
    limit: Annotated[int | None, _option("Input", "Run only the first rows.")] = None,
    format: Annotated[
        str | None,
        _option(
            "Input",
            "csv, tsv, json, jsonl, lines, parquet, arrow, xlsx, npy, npz, files, openai-batch.",
        ),
    ] = None,
    encoding: Annotated[str | None, _option("Input", "Such as cp1251 or shift_jis.")] = None,
    delimiter: Annotated[str | None, _option("Input", "One character, or tab.")] = None,
    header_line: Annotated[int | None, _option("Input", "From 1; 0 if there is none.")] = None,
    quotes: Annotated[bool | None, _option("Input", "Whether cells may be quoted.")] = None,
    backslash_quotes: Annotated[
        bool, _option("Input", 'A quote in a cell is \\", as Spark writes.', "--backslash-quotes")
    ] = False,
    keep_blank_rows: Annotated[
        bool, _option("Input", "They are empty rows, and not gaps.", "--keep-blank-rows")
    ] = False,
    dtype: Annotated[
        list[str] | None,
        _option("Input", "Such as age=int, for a column of text.", metavar="COLUMN=TYPE"),
    ] = None,
    infer_types: Annotated[
        bool, _option("Input", "Read columns of numbers as numbers.", "--infer-types")
    ] = False,
    sheet: Annotated[str | None, _option("Input", "The sheet of an xlsx file.")] = None,
    paths: Annotated[
        bool, _option("Input", "The column holds paths: send the files.", "--paths")
    ] = False,
    by_reference: Annotated[
        bool, _option("Input", "Send the paths, for the workers to read.", "--by-reference")
    ] = False,
    keep: Annotated[
        list[str] | None, _option("Output", "Keep only these input columns; '' for none.")
    ] = None,
    output_column: Annotated[str | None, _option("Output", "Default: output.")] = None,
    exact_csv: Annotated[
        bool, _option("Output", "Leave texts that look like formulas as they are.", "--exact-csv")
    ] = False,
    overwrite: Annotated[
        bool, _option("Output", "Replace an existing output.", "--overwrite")
    ] = False,
    update: Annotated[
        bool, _option("Output", "Compute only what an existing output lacks.", "--update")
    ] = False,
    restart: Annotated[bool, _option("Job", "Drop what an earlier run did.", "--restart")] = False,
    max_errors: Annotated[str | None, _option("Job", "Rows, or a share. Default: 10%.")] = None,
    window: Annotated[int | None, _option("Job", "The most rows to have uncommitted.")] = None,
    detach: Annotated[
        bool, _option("Job", "Have a worker run it, and return.", "--detach")
    ] = False,
    is_private: Annotated[
        bool, _option("Job", "Start a private cluster, even if another is up.", "--private")
    ] = False,
    as_json: Annotated[bool, _option("Job", "Print the summary as JSON.", "--json")] = False,
    verbose: Annotated[
        bool, _option("Job", "Show the log of a private cluster's workers.", "--verbose")
    ] = False,
) -> None:
    """Run a model over a data set. If it is stopped, the same command resumes.

    Exits with 0 if all went well, 3 if some rows failed, 4 if too many did, 5 if it was stopped
    by something that may pass, 130 at Ctrl-C, and otherwise 1.
    """
    from batchwell.files import detached, plan  # The other commands start without Arrow.

    options = {
        name: value for name, value in context.params.items() if name in plan.Plan.__struct_fields__
    }
    options |= {"column": column, "key": key, "keep": keep and list(filter(None, keep))}
    options |= {"prompt_file": prompt_file, "choices": "\n".join(choices) if choices else None}
    to_do = plan.make(**options, params=terminal.parameters(param))
    console = terminal.console(stderr=True)
    terminal.stop_as_by_ctrl_c()
    if detach and is_private:
        raise ConfigError("A private cluster ends with the command, and so cannot --detach.")
    is_private = is_private or (not detach and private.is_needed())
    if kind and not is_private:
        raise ConfigError("The workers that are up have their own kinds. Give --private as well.")
    if detach:
        with App("batchwell") as app:
            report = detached.start(app, to_do)
        console.print(f"Detached. Follow it with `batchwell jobs {report.id}`.")
        if as_json:
            terminal.print_json(report)
        else:
            print(report.id)
        return
    is_requests = to_do.format == plan.OPENAI_BATCH
    usual = Preview(0) if is_requests else Preview()
    preview = Trial(to_do) if Trial.suits(to_do) else usual
    with closing(Display(console, preview)) as display:
        on_private = partial(_on_private_cluster, kind=kind, verbose=verbose)
        status = _run_attached(on_private if is_private else _on_shared_cluster, to_do, display)
    if display.last and as_json:
        terminal.print_json(display.last)
    elif display.last and display.last.state == "done":
        if isinstance(preview, Preview) and (first := preview.table()):
            console.print(first)
        print(terminal.printable(_summary(display.last, is_requests)))
        if isinstance(preview, Trial):
            console.print(
                "To try again, add --overwrite. For all the rows, give that in place of --limit."
            )
    raise typer.Exit(status)


def _run_attached(
    run_job: Callable[["Plan", Display], JobReport], plan: "Plan", display: Display
) -> int:
    try:
        return SOME_ROWS_FAILED if run_job(plan, display).failed else 0
    except KeyboardInterrupt:
        status, cause = INTERRUPTED, "Interrupted."
    except BatchwellError as error:
        may_pass = isinstance(error, _TRANSIENT) or error.cause_type == QuotaError.__name__
        status = STOPPED if may_pass else 1
        status = TOO_MANY_FAILED if isinstance(error, errors.ErrorBudgetError) else status
        cause = f"Error: {error}"
    finally:
        if isinstance(display.preview, Trial) and display.preview.has_rows:  # Even if all failed.
            display.close()
            display.console.print(str(display.preview), soft_wrap=True)
    can_resume = plan.key or not plan.has_postgres
    if display.last and display.last.committed and status in (STOPPED, INTERRUPTED) and can_resume:
        command = "Without --restart, the same command" if plan.restart else "The same command"
        cause += f"\n{display.last.committed:,} rows are kept. {command} goes on from there."
    display.close()
    display.console.print(terminal.printable(cause), soft_wrap=True)
    return status


def _on_shared_cluster(plan: "Plan", display: Display) -> JobReport:
    from batchwell.files import job

    with App("batchwell") as app:
        try:
            return job.run(app, plan, on_progress=display.show, on_commit=display.preview.add)
        except errors.UnknownModelError as error:
            raise InputError(f"{error} To start workers for another, give --private.") from None


def _on_private_cluster(
    plan: "Plan", display: Display, kind: str | None, verbose: bool
) -> JobReport:
    from batchwell.files import job

    config = settings.load(settings.config_path())
    if (model := plan.model or _named_in_lines(plan, config) or config.default_model) is None:
        raise InputError(f"Name a model with --model: {', '.join(config.models)}.")
    plan = msgspec.structs.replace(plan, model=config.only(model, kind).default_model)
    with private.redis() as (url, server), App("batchwell", url) as app:
        cluster = PrivateCluster(url, display.show_loading, verbose, model=model, kind=kind)

        def show(report: JobReport) -> None:
            display.show(report)
            if not report.has_ended:
                server.require_running()
                cluster.require_running()

        return job.run(
            app, plan, on_progress=show, on_commit=display.preview.add, workers=cluster.running()
        )


def _named_in_lines(plan: "Plan", config: settings.Settings) -> str | None:
    """The model that a batch's requests ask for."""
    from batchwell.files.input.source import Source
    from batchwell.files.plan import OPENAI_BATCH
    from batchwell.files.requests.request_file import RequestFile

    if plan.format != OPENAI_BATCH:
        return None
    model = RequestFile(Source(plan), 1).survey().model
    if model and model not in config.models and ":" in model:
        raise InputError(f"The lines name {model!r:.100}. Only --model may name code to run.")
    return model


def _summary(report: JobReport, is_requests: bool) -> str:
    written = f"{report.done:,}"
    if is_requests and report.failed:  # A request that has failed is only in the error file.
        written = f"{report.done - report.failed:,} of {written}"
    lines = [
        f"Wrote {written} rows to {report.output} in {report.seconds:,.1f} s "
        f"({figures.rate(report.rows_per_s)} rows/s): {report.failed:,} failed, "
        f"{report.empty:,} empty, {report.truncated:,} truncated."
    ]
    if report.reused:
        lines.append(f"{report.reused:,} of them were reused, and not computed again.")
    if tokens := figures.tokens(report):
        lines.append(f"The model ran at {tokens}.")
    if report.failed:
        beside = f"{(report.output or '').rstrip('/')}.errors.jsonl"
        lines.append(f"The causes are in {report.causes or beside}.")
    return "\n".join(lines)
