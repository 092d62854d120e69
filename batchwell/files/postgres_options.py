"""Which of a plan's options go with Postgres at either end."""

from typing import Any

from batchwell.errors import InputError
from batchwell.storage import places

NOT_DETACHED = (
    "A job with Postgres cannot be detached, as its password would go through Redis. Run it "
    "attached: if it is stopped, the same command resumes."
)

_OF_FILES = ("format", "delimiter", "header_line", "quotes", "backslash_quotes", "sheet")


def check(given: dict[str, Any]) -> None:
    """`given` has the options that are not at their defaults."""
    reads, writes = (
        any(map(places.is_postgres, given["input"])),
        places.is_postgres(given["output"]),
    )
    for url in filter(places.is_postgres, [*given["input"], given["output"]]):
        if not places.POSTGRES_URL.fullmatch(url):
            raise InputError(places.BAD_POSTGRES_URL)
    needs = {
        "query": (reads, "input"),
        "from_table": (reads, "input"),
        "table": (reads or writes, "input or output"),
        "key": (reads or writes, "input or output"),
        "own_table": (writes, "output"),
    }
    for name, (is_met, end) in needs.items():
        if name in given and not is_met:
            raise InputError(f"{_flag(name)} needs a postgresql:// URL as the {end}.")
    if reads:
        sources = ("query", "from_table") if writes else ("query", "from_table", "table")
        if sum(name in given for name in sources) != 1:
            raise InputError(f"Say what to read with one of {', '.join(map(_flag, sources))}.")
        if len(given["input"]) > 1:
            raise InputError("A Postgres input is the job's only one. Join others in its --query.")
        for name in given.keys() & _OF_FILES:
            raise InputError(f"{_flag(name)} is for files, and the input is Postgres.")
    if writes and not ("table" in given and "key" in given):
        raise InputError(
            "To write to Postgres, give the --table, and the --key that tells its rows apart. For "
            "a folder of files, that is --key path."
        )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
