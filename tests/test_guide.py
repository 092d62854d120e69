"""Each section of docs/guide.md, run as it is printed."""

import re
import shlex
import shutil
import sys
from importlib import resources

import joblib
import numpy as np
import pandas as pd
import pytest
from harness import ROOT
from rows import json_lines
from sklearn.linear_model import LogisticRegression

_, *SECTIONS = (ROOT / "docs/guide.md").read_text().split("\n## ")


def blocks(text):
    return re.findall(r"```(\w+)\n(.*?)```", text, re.S)


@pytest.fixture
def follow(site, brief_timing):
    """Follows the section with this word in its title, and returns what that printed."""
    (site.folder / "batchwell.toml").unlink()
    scripts = {}
    for section in SECTIONS:
        for language, code in blocks(section):
            if named := re.match(r"# (\S+)\n", code):
                site.write(named[1], code[named.end() :])
            else:
                scripts[section.partition("\n")[0]] = language, code

    def follow(word, then=""):
        ((language, code),) = (each for title, each in scripts.items() if word in title)
        if language == "python":
            assert len([line for line in code.splitlines() if line]) <= 5
            command = [sys.executable, "-c", code + then]
        else:
            command = [*shlex.split(code.removeprefix("$ ")), "--private"]  # Or it may find yours.
        done = site.run(*command, timeout=400)
        assert done.returncode == 0, done.stderr
        assert not re.search("Warning|WARNING|MainProcess", done.stderr)
        return done.stdout + done.stderr

    return follow


def test_every_section_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    assert len(SECTIONS) == len(tests) - 1


def test_sentiment(site, follow):
    said = follow("Sentiment")
    assert "kind classify" in said and "POSITIVE" in said
    found = pd.read_csv(site.folder / "sentiment.csv")
    assert list(found.output_label) == ["POSITIVE", "NEGATIVE"] and found.output_score.min() > 0.9


def test_names(site, follow):
    follow("Names")
    first, second = (row["output"] for row in json_lines(site.folder / "names.jsonl"))
    found = [(each["text"], each["label"]) for each in first]
    assert (found, second) == ([("Ada Lovelace", "PER"), ("London", "LOC")], [])


def test_a_dataframe(follow):
    said = follow("DataFrame", "print(frame.output.map(len).to_dict(), *frame)")
    assert said.startswith("{1: 384, 2: 384} text output\n")


def test_recordings(site, follow):
    (folder := site.folder / "calls").mkdir()
    shutil.copy(ROOT / "tests/recordings/call.opus", folder)
    (folder / "notes.csv").write_text("file,agent\ncall.opus,7\n")
    follow("recordings")
    (row,) = json_lines(site.folder / "calls.jsonl")
    assert row["path"].endswith("call.opus") and "change the address" in row["output"]


def test_photos(site, follow):
    (folder := site.folder / "photos").mkdir()
    for number, name in enumerate(["flower", "china", "flower"]):
        photo = resources.files("sklearn") / f"datasets/images/{name}.jpg"
        shutil.copy(photo, folder / f"{number}.jpg")
    follow("photos")
    vectors = np.stack(pd.read_parquet(site.folder / "photos.parquet").output)
    same, other = np.corrcoef(vectors)[0, [2, 1]]
    assert vectors.shape == (3, 384) and same > 0.999 and other < 0.5


def test_scikit_learn(site, follow):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(18, 80, 300), "spend": random.normal(size=300)})
    model = LogisticRegression().fit(table, table.age / 30 + table.spend > 1.5)
    joblib.dump(model, site.folder / "model.joblib")
    table.rename("{:05}".format).to_csv(site.folder / "customers.csv", index_label="id")
    follow("scikit-learn")
    found = pd.read_parquet(site.folder / "churn.parquet")
    assert list(found.output) == list(model.predict(table)) and found.id[7] == "00007"
