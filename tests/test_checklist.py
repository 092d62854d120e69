"""The GPU checklist's runner. Its items run only by hand."""

import re

from harness import ROOT

from benchmarks.checklist import runner
from benchmarks.checklist.runner import Item

ITEMS = """
import os, time

def crashes(folder):
    yield "Before the crash", "1", "", ""
    os.abort()

def hangs(folder):
    time.sleep(60)
    yield

def raises(folder):
    raise ValueError("no such card")

def passes(folder):
    yield "After them all", "2", "", ""
"""


def items(tmp_path, monkeypatch):
    (tmp_path / "items.py").write_text(ITEMS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    return {name: Item(f"items:{name}") for name in re.findall(r"def (\w+)", ITEMS)}


def test_an_item_that_dies_keeps_its_lines_and_costs_no_other(tmp_path, monkeypatch, capsys):
    known = items(tmp_path, monkeypatch)
    assert not runner.run(["crashes", "raises", "passes"], tmp_path, known)
    before, crashed, raised, after = capsys.readouterr().out.splitlines()[2:6]
    assert "Before the crash | 1" in before and "After them all | 2" in after
    assert "FAILED |  | signal 6" in crashed and "ValueError: no such card" in raised
    assert "Traceback" in (tmp_path / "checklist.log").read_text()
    assert runner.run(["passes"], tmp_path, known)


def test_the_whole_run_has_a_deadline(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "_ALL_S", 1)
    assert not runner.run(["hangs", "passes"], tmp_path, items(tmp_path, monkeypatch))
    hung, left_out = capsys.readouterr().out.splitlines()[2:4]
    assert "stopped after" in hung and "no time was left" in left_out


def test_all_that_the_bundle_packs_is_pinned():
    def names(file):
        text = (ROOT / "requirements" / file).read_text()
        return set(re.findall(r"^[a-z0-9-]+", text.lower().replace("_", "-"), re.MULTILINE))

    assert {"celery", "transformers"} < names("bundle.txt") < names("constraints.txt")
