"""The folder in which the Redis of `batchwell up` keeps its data."""

import hashlib
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor

from batchwell.config import environment, settings
from batchwell.errors import ConfigError

FSYNC = "everysec"


def usual(model: str | None, kind: str | None = None) -> Iterator[Path]:
    """The first choice, and then those for further clusters that run beside that one.

    Each config file has its own, as other models would fail its queued work, or answer it wrongly.
    """
    config = settings.config_path()
    project = (config or Path("batchwell.toml")).resolve()
    served = " ".join(filter(None, [model, kind]))
    digest = hashlib.sha256(os.fsencode(f"{project}\n{served}")).hexdigest()[:8]
    name = re.sub(r"[^\w.-]", "", project.parent.name, flags=re.ASCII)[:40]
    first = environment.data().expanduser() / f"redis-{name}-{digest}"
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


@contextmanager
def claim(choices: Iterator[Path]) -> Iterator[Path]:
    """The first that no other cluster is using. Raises OSError if it cannot be written."""
    for folder in choices:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with (folder / "batchwell.lock").open("a") as lock:
            if lock_descriptor(lock.fileno(), blocking=False):
                yield folder.resolve()
                return
    raise ConfigError(f"Another `batchwell up` is using {folder}. Choose another folder.")


def flags(folder: Path, fsync: str = FSYNC) -> list[str]:
    return ["--dir", str(folder), "--appendonly", "yes", "--appendfsync", fsync]


def drop_unfinished_rewrites(folder: Path) -> None:
    """A Redis that is killed as it rewrites its file leaves a copy of its data, for ever."""
    for file in folder.glob("temp-rewriteaof-*.aof"):
        file.unlink(missing_ok=True)


def repair(folder: Path, program: str) -> str | None:
    """Cut the file to which Redis last wrote at its first damaged entry, and say so.

    Redis itself copes with a file that is cut short, but a power cut can also leave zeros in it.
    """
    file = _last_file(folder)
    if not file.exists() or _check(program, file):
        return None
    size, copy = file.stat().st_size, folder / "damaged.aof"
    copy.touch(0o600)
    shutil.copyfile(file, copy)
    if not _check(program, "--fix", file):
        copy.unlink()
        return None  # If anything is wrong, Redis will say so.
    cut = size - file.stat().st_size
    return f"Redis's data ended in a torn write, so {cut:,} bytes were dropped. {copy} has them."


def _last_file(folder: Path) -> Path:
    """It is checked alone, as Valkey 9's checker takes a sound earlier file for a damaged one."""
    manifest = folder / "appendonlydir/appendonly.aof.manifest"
    names = re.findall(r"^file (\S+)", manifest.read_text(), re.M) if manifest.exists() else []
    return manifest.with_name(names[-1]) if names else folder / "appendonly.aof"  # Redis 6.2's


def _check(program: str, *arguments: str | Path) -> bool:
    # The server is its own checker when it is started under that name.
    command = [Path(program).name.partition("-")[0] + "-check-aof", *arguments]
    done = subprocess.run(
        command, executable=program, input=b"y\n", capture_output=True, check=False
    )
    return done.returncode == 0
