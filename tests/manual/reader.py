"""Does what each kind of block tells a reader to do."""

import json
import re
import select
import shlex
import subprocess
import sys
from functools import cached_property

from harness import BIN, ROOT

from batchwell.config import settings
from batchwell.launch import children
from manual import pages, unrun
from manual.departures import NOT_RUN, STAND_INS
from manual.servers import PATIENCE_S, start_server

PLAIN_UP = ["batchwell", "up"]

_NAMED = re.compile(r"# (\S+\.\w+)\n")
_SERVERS = r"batchwell (up|serve|simulate)\b|(celery|python) .*\b(worker|flower)\b"
# Takes a block on each line, and answers with what it printed. An exception ends it.
_INTERPRETER = """
import contextlib, io, json, sys
names = {"__name__": "__main__"}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(json.loads(line), names)
    print(json.dumps(printed.getvalue()), flush=True)
"""


def is_not_run(text):
    return any(re.search(pattern, text) for pattern in NOT_RUN)


def pattern_of(line):
    return ".*".join(map(re.escape, line.split("...")))


class Reader:
    """Its commands go to the shared service, until the page or its scene starts a worker."""

    root, bin = ROOT, BIN

    def __init__(self, page, site, fixture):
        self.page, self.site, self.folder, self._fixture = page, site, site.folder, fixture
        self.said = ""
        """All that the page's commands and Python have printed."""
        self._variables, self._servers = {}, []
        self._own_gateway = self._interpreter = None
        self._is_alone = False
        (self.folder / "batchwell.toml").unlink()
        (self.folder / "examples").symlink_to(ROOT / "examples")
        (self.folder / ".venv").symlink_to(BIN.parent)

    @cached_property
    def database(self):
        return self._fixture("database")

    @property
    def cluster(self):
        return self.site if self._is_alone else self._fixture("service")

    @property
    def gateway(self):
        return self._own_gateway or self._fixture("service").address

    def block(self, language, number=0):
        return [each.text for each in pages.blocks(self.page) if each.language == language][number]

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.site.write(name, text)

    def leave_the_service(self):
        self._is_alone = True
        self._end_python()

    def serve(self, config):
        """Start a worker of the page's own."""
        self.leave_the_service()
        self.site.configure(config)
        self.site.worker()

    def follow(self):
        for block in pages.blocks(self.page):
            try:
                self._follow(block.language, block.text)
            except BaseException as error:
                error.add_note(f"In the block at {self.page}:{block.line}")
                raise

    def require_samples(self):
        for block in pages.blocks(self.page):
            is_sample = block.language in ("", "text") and not _NAMED.match(block.text)
            if is_sample and not is_not_run(block.text):
                for line in self._stand_in(block.text).splitlines():
                    pattern = re.sub(r"\d(\d|,\d|\\\.\d)*", r"\\d[\\d,.]*", pattern_of(line))
                    assert re.search(pattern, self.said), f"{line!r} is not in:\n{self.said}"

    def close(self):
        self._end_python()
        children.stop(self._servers)

    def _stand_in(self, text):
        for printed, run in STAND_INS.items():
            if printed in text:
                values = {name: getattr(self, name) for name in re.findall(r"{(\w+)", run)}
                text = text.replace(printed, run.format(**values))
        return text

    def _follow(self, language, text):
        if named := _NAMED.match(text):
            self.write(named[1], text[named.end() :] if language == "text" else text)
        match language:
            case "console":
                for command, shown in pages.commands(text):
                    if is_not_run(command):
                        unrun.check(command)
                        continue
                    said = self.run(self._stand_in(command)).replace(f"{self.folder}/", "")
                    for line in map(self._stand_in, shown):
                        assert re.search(f"^{pattern_of(line)} *$", said, re.M), (line, said)
            case "python" if named:
                compile(text, named[1], "exec")  # The page or its scene goes on to use it.
            case "python":
                said = iter(lines := self.python(self._stand_in(text)).splitlines())
                for shown in re.findall(r"print\(.*\)  # (.*)", text):
                    assert any(re.fullmatch(pattern_of(shown), line) for line in said), (
                        shown,
                        lines,
                    )
            case "toml":
                self.write("block.toml", text)
                settings.load(self.folder / "block.toml")
            case "json":
                json.loads(text)
            case "sql":
                self.said += f"{self.database.run(text)}\n"
            case _:
                assert named or language in ("", "text"), f"Nothing covers a block of {language}."

    def python(self, code):
        if not self._interpreter:
            with (self.folder / "python.log").open("w") as log:
                self._interpreter = subprocess.Popen(
                    [sys.executable, "-c", _INTERPRETER],
                    cwd=self.folder,
                    env=self.site.variables(**self._environment()),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
        print(json.dumps(code), file=self._interpreter.stdin, flush=True)
        is_answered = select.select([self._interpreter.stdout], [], [], PATIENCE_S)[0]
        answer = is_answered and self._interpreter.stdout.readline()
        log = (self.folder / "python.log").read_text()
        assert answer and not re.search("Warning|WARNING|Traceback", log), log
        self.said += (printed := json.loads(answer))
        return printed

    def _end_python(self):
        if interpreter := self._interpreter:
            self._interpreter = None
            try:
                interpreter.communicate(timeout=90)
            finally:
                interpreter.kill()

    def _environment(self):
        return {"BATCHWELL_REDIS_URL": self.cluster.url} | self._variables

    def run(self, command, status=0):
        """What it printed."""
        words, variables = shlex.split(command, comments=True), {}
        if words[0] == "export":
            self._variables |= dict(word.split("=", 1) for word in words[1:])
            return ""
        while re.match(r"[A-Z_]+=", words[0]):
            variables.update([words.pop(0).split("=", 1)])
        if re.match(_SERVERS, " ".join(words)):
            return self._start([word for word in words if word != "&"], variables)
        if words[:2] == ["batchwell", "run"] and not self._is_served(words):
            words.append("--private")  # As it would be, with no Redis configured.
        if words[0] != "batchwell" or {"|", ">", "<", "&&"} & set(words):
            words = ["bash", "-eo", "pipefail", "-c", command]
        done = self.site.run(*words, timeout=PATIENCE_S, **self._environment() | variables)
        self.said += (said := done.stdout + "\n" + done.stderr)
        assert done.returncode == status, said
        assert not re.search("Warning|WARNING|MainProcess", done.stderr), said
        if "curl" in command:
            assert '"error":{' not in done.stdout, said
        return said

    def _is_served(self, words):
        served = {name for report in self.cluster.reports() for name in report.models}
        return words[words.index("--model") + 1] in served if "--model" in words else bool(served)

    def _start(self, words, variables):
        is_special = self._is_alone or variables or (self.folder / "batchwell.toml").exists()
        if words == PLAIN_UP and not is_special:
            return ""  # The shared service was started with this very command.
        if "up" in words or "worker" in words:
            self.leave_the_service()
        server, gateway = start_server(self.site, words, **self._environment() | variables)
        if "flower" not in words:  # The site kills it. As it starts, it can miss a SIGTERM.
            self._servers.append(server)
        self._own_gateway = gateway or self._own_gateway
        self.said += server.log()
        return server.log()
