import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT

from benchmarks.chaos.judging import judge
from benchmarks.predictors import known_answers


def test_a_short_run_of_the_chaos_command():
    command = [sys.executable, "-m", "benchmarks.chaos", "--faults=21", "--seed=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " rows, lost: 0, duplicated: 0, misplaced: 0, hung: 0" in done.stdout
    (answered,) = (line for line in done.stdout.splitlines() if line.startswith("Answered:"))
    for work in ("pipelines", "chat streams", "detached file jobs", "HTTP jobs"):
        assert work in answered


@pytest.mark.parametrize(
    ("answered", "wrong"),
    [
        ([1, 2, 3], {}),
        ([1, 2], {"lost": 1}),
        ([1, 2, 3, 3], {"duplicated": 1}),
        ([2, 1, 3], {"misplaced": 2}),
    ],
)
def test_its_judge_sees_each_kind_of_wrong_answer(answered, wrong):
    assert +judge(np.array([1, 2, 3]), known_answers(answered)) == wrong
