"""docs/search.md, run as it is printed."""

import re
import shlex
import sys

from harness import ROOT

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/search.md").read_text(), re.S)


def test_each_command_prints_what_the_guide_shows(site, brief_timing):
    (site.folder / "batchwell.toml").unlink()
    (site.folder / "handbook").mkdir()
    (site.folder / "examples").symlink_to(ROOT / "examples")
    shown = []
    for language, code in BLOCKS:
        first, _, rest = code.partition("\n")
        if language == "text":
            site.write(first.removeprefix("# "), rest)
            continue
        for line in code.splitlines():
            if line.startswith("$ "):
                program, *arguments = shlex.split(line[2:])
                arguments += ["--private"] * (program == "batchwell")  # Or it may find yours.
                program = sys.executable if program == "python" else program
                done = site.run(program, *arguments, timeout=400)
                assert done.returncode == 0, done.stderr
            else:
                assert line in done.stdout.replace(f"{site.folder}/", "")
                shown.append(line)
    assert len(shown) == 3 and shown[-1] in done.stdout.splitlines()[0]
