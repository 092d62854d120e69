"""docs/chat.md and its example, on the real model.

Loading it is most of the cost, so only the first command starts a cluster of its own. The others
run as they are printed, but for the model's name, on one worker.
"""

import re
import shlex
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest
from harness import ROOT, new_site

MODEL, TEAMS = "HuggingFaceTB/SmolLM2-135M-Instruct", {"billing", "cards", "other"}
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/chat.md").read_text(), re.S | re.M)
CHOICES, SCHEMA = (
    shlex.split(code.removeprefix("$ ").replace("\\\n", ""))
    for language, code in BLOCKS
    if language == "console"
)
(SCRIPT,) = (code for language, code in BLOCKS if language == "python")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("chat")) as site:
        (site.folder / "batchwell.toml").unlink()
        for _, code in BLOCKS:
            if named := re.match(r"# (\S+)\n", code):
                site.write(named[1], code[named.end() :])
        yield site


@pytest.fixture(scope="module")
def served(site):
    worker = site.start_worker(BATCHWELL_CONFIG=str(ROOT / "examples/models/chat.toml"))
    site.await_ready(worker, timeout=400)
    return site


def succeeds(site, *command):
    done = site.run(*command, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_trial_with_choices(site):
    said = succeeds(site, *CHOICES, "--private")
    shown = next(code for _, code in BLOCKS if code.startswith("Row 0")).rpartition(" ")[0]
    assert shown in said and "tokens/s" in said and "Warning" not in said
    assert set(pd.read_csv(site.folder / "teams.csv").output) <= TEAMS


def test_typed_columns(served):
    succeeds(served, *(word.replace(MODEL, "assistant") for word in SCHEMA))
    found = pq.read_table(served.folder / "triage.parquet")
    assert found["id"].to_pylist() == ["00123", "00124"]
    assert set(found["output_team"].to_pylist()) <= TEAMS and found["output_urgent"].type == "bool"


def test_a_pydantic_class(served):
    script = SCRIPT.replace(f'batchwell.local("{MODEL}")', "batchwell.Client()")
    said = served.python(f"{script}print(frame.output_urgent.dtype, *frame.output_team)")
    kind, *teams = said.split()
    assert kind == "bool" and len(teams) == 2 and set(teams) <= TEAMS


def test_the_example(served):
    said = succeeds(served, sys.executable, ROOT / "examples/triage.py", "tickets.csv", "out.csv")
    assert re.fullmatch(r"Sorted 2 tickets with \d{3} tokens, and 0 failed.\n", said)
    assert set(pd.read_csv(served.folder / "out.csv").output_team) <= TEAMS
