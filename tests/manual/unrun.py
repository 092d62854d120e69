"""Checks a command that cannot run in CI, as far as it can be checked."""

import argparse
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import typer
from harness import ROOT, program

from client.cli import cli

_MADE_BY_COMMANDS = ("build", ".venv")
_PEERS = ("ctranslate2", "faster_whisper")  # A benchmark imports them, and CI does not have them.


def check(command):
    for part in command.split("&&"):
        words = shlex.split(part, comments=True)
        for word in words:
            top, slash, _ = word.partition("/")
            if slash and top and top not in _MADE_BY_COMMANDS and (ROOT / top).is_dir():
                assert (ROOT / word).exists(), word
            if extras := re.fullmatch(r"\.\[(.*)]", word):
                project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                assert set(extras[1].split(",")) <= project["optional-dependencies"].keys()
        match words:
            case [_, "-m", module, *flags] if module.startswith("benchmarks"):
                _parse_as_benchmark(module, flags)
            case ["batchwell", name, *flags]:
                typer.main.get_command(cli).commands[name].make_context(name, flags)
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["docker", "compose", "up", *services]:
                _require_services([name for name in services if not name.startswith("-")])


class _Parsed(BaseException):
    pass


def _parse_as_benchmark(module, flags):
    module += ".__main__" * bool(find_spec(module).submodule_search_locations)
    if "parse_args(" not in Path(find_spec(module).origin).read_text():
        assert not any(flag.startswith("-") for flag in flags), "It has no parser to check them."
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise _Parsed(parse(parser, flags))

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(_Parsed),
    ):
        for name in _PEERS:
            patch.setitem(sys.modules, name, mock.MagicMock())
        runpy.run_path(find_spec(module).origin, run_name="__main__")


def _require_services(names):
    command = [program("docker-compose"), "--env-file=/dev/null", "config", "--quiet", *names]
    subprocess.run(
        command, cwd=ROOT, env={"REDIS_PASSWORD": "a", "FLOWER_PASSWORD": "b"}, check=True
    )
