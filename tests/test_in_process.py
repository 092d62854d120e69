"""`InProcess` and `batchwell try`: a predictor in the caller's own process."""

import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import predictors
import pytest
import tiny
from harness import BIN, ROOT, column
from loaded import untimed
from typer.testing import CliRunner

from batchwell import ConfigError, InputError, ModelLoadError, Predictor, PredictorError
from batchwell.testing import InProcess
from client.cli import cli

MINE = """
from batchwell import Predictor

class Forms(Predictor):
    def predict(self, batch):
        print("a stray line")
        if isinstance(batch, dict):
            return [{name: type(column).__name__ for name, column in batch.items()}] * 2
        return [[type(batch).__name__, type(row).__name__, row] for row in batch]

class Exits(Predictor):
    def predict(self, batch):
        raise SystemExit

class Stops(Predictor):
    def predict(self, batch):
        hidden = batch[0][::-1]
        breakpoint()
        return [{}[row] for row in batch]
"""
CONFIG = """
default_model = "triple"
[models.triple]
predictor = "predictors:Scaled"
options = { scale = 3 }
[models.twice]
kind = "pipeline"
steps = ["triple", "triple"]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/predictors.py", tmp_path)
    (tmp_path / "tried.py").write_text(MINE)
    (tmp_path / "batchwell.toml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("BATCHWELL_REDIS_URL", "there is none")
    return tmp_path


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (predictors.Scaled(3), {}),
        (predictors.Scaled, {"options": {"scale": 3}}),
        ("predictors:Scaled", {"options": {"scale": 3}}),
        ("triple", {}),
        (None, {}),
    ],
)
def test_a_model_may_be_given_in_any_way(model, settings):
    loaded = InProcess(model, **settings)
    assert loaded.infer([1, 2], {"offset": 1}).tolist() == [4, 7]
    assert loaded.predictor.scale == 3


def test_an_option_may_be_any_object():
    assert InProcess(predictors.Scaled, options={"scale": np.int8(3)}).infer([1]).tolist() == [3]


def test_a_source_is_set_before_loading(folder):
    (folder / "weight").write_text("7")
    assert InProcess(predictors.Weighted, source=folder).infer(["a"]) == [7]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (dict, {}, "must be a subclass"),
        (predictors.Scaled(1), {"options": {"scale": 2}}, "options are for a class"),
        (predictors.Echo, {"max_batch_row": 2}, "Did you mean 'max_batch_rows'"),
        ("twice", {}, "Try one of its steps: triple"),
        ("predictors:Ecko", {}, "no class 'Ecko'. Did you mean 'Echo'"),
        ("tripel", {}, "Did you mean 'triple'"),
    ],
)
def test_a_wrong_model_is_refused(model, settings, message):
    with pytest.raises((InputError, ConfigError, ModelLoadError), match=message):
        InProcess(model, **settings)


def test_values_are_converted_as_they_are_for_a_worker():
    class Converts(Predictor):
        def predict(self, batch, pair):
            self.seen = batch[0], pair, threading.current_thread()
            batch[0].append("changed")
            return [(1, 2)]

    loaded, rows = InProcess(Converts), [("a",)]
    assert loaded.infer(rows, {"pair": (3, 4)}) == [[1, 2]]
    assert loaded.predictor.seen == (["a", "changed"], [3, 4], threading.current_thread())
    assert rows == [("a",)]


def test_rows_are_prepared_cut_into_micro_batches_and_put_back_in_order():
    rows = ["a" * (n * 7 % 11 + 1) for n in range(11)]
    outputs = InProcess(predictors.Padded, max_batch_rows=4).infer(rows)
    assert column(outputs) == [row.upper() for row in rows]
    assert max(column(outputs, "size")) == 4


def test_no_rows_get_the_shape_that_a_worker_gives_them():
    assert InProcess(predictors.Padded).infer([]) == []
    assert InProcess(predictors.Scaled(3)).infer(np.ones((0, 4))).shape == (0, 4)


def test_a_predictor_may_reuse_its_buffer():
    class Reuses(Predictor):
        buffer = np.zeros(2)

        def predict(self, batch):
            self.buffer[:] = batch
            return self.buffer

    assert InProcess(Reuses, max_batch_rows=2).infer([1, 2, 3, 4]).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("batch", "params", "kind", "message"),
    [
        ("text", {}, InputError, "Wrap a single row"),
        ([1, {2}], {}, InputError, "on row 1: Values of type set"),
        ([1], {"slep": 1}, InputError, "Did you mean 'sleep'"),
        ([1, 2], {"returns": "too few"}, PredictorError, "returned 1 for 2 rows"),
        ([1], {"returns": "objects"}, PredictorError, "bad output on row 0"),
    ],
)
def test_a_workers_checks_are_made(batch, params, kind, message):
    with pytest.raises(kind, match=message):
        InProcess(predictors.Probe).infer(batch, params)


def test_an_exception_is_raised_as_it_is():
    with pytest.raises(ValueError, match="secret") as raised:
        InProcess(predictors.Probe).infer([1, "raise"])
    assert raised.traceback[-1].name == "_misbehave"
    with pytest.raises(FileNotFoundError):
        InProcess(predictors.FailsToLoad)
    with pytest.raises(ValueError, match="secret"):
        InProcess(predictors.FailsToWarm)


def test_it_streams():
    assert list(InProcess(predictors.Counts).stream([1, 2])) == [(0, 0), (1, 0), (1, 1)]
    assert list(InProcess(predictors.Echo).stream(["a", "b"])) == [(0, "a"), (1, "b")]


def tried(*arguments):
    return CliRunner().invoke(cli, ["try", *arguments], catch_exceptions=False).stdout


def test_try_prints_each_row_above_its_output():
    assert tried("--as=json", "--param=offset=0.5", "1", "2") == "1\n    3.5\n2\n    6.5\n"
    assert (
        tried("--model=predictors:Counts", "--as=json", "--stream", "2") == "2\n    0\n2\n    1\n"
    )
    assert len(tried("--as=array", json.dumps(list(range(900))))) < 200


@pytest.mark.parametrize(
    ("form", "row", "output"),
    [
        ("text", "007", ["list", "str", "007"]),
        ("json", '{"a": 1}', ["list", "dict", {"a": 1}]),
        ("array", "[1, 2]", ["ndarray", "ndarray", [1, 2]]),
        ("columns", '{"age": 31, "city": "Oslo"}', {"age": "ndarray", "city": "list"}),
        ("file", "a.txt", ["list", "str", "é"]),
        ("file", "a.bin", ["list", "bytes", "w6k="]),
    ],
)
def test_try_takes_rows_of_each_form(folder, form, row, output):
    for name in ("a.txt", "a.bin"):
        (folder / name).write_text("é")
    printed = tried("--model=tried:Forms", "--json", "--as", form, row, row)
    assert json.loads(printed) == [output, output]


@pytest.mark.parametrize(
    ("form", "rows", "message"),
    [
        ("json", ["{oops"], "is not JSON"),
        ("array", ["[1]", "[1, 2]"], "equally long"),
        ("array", ['"a"'], "numbers"),
        ("columns", ['{"a": 1}', '{"b": 1}'], "the same keys"),
        ("columns", ["1", '{"b": 1}'], "JSON objects"),
        ("file", ["missing.png"], "There is no file"),
    ],
)
def test_try_refuses_rows_of_another_form(form, rows, message):
    with pytest.raises(InputError, match=message):
        tried("--as", form, *rows)


def test_try_fails_if_the_predictor_exits():
    done = CliRunner().invoke(cli, ["try", "--model=tried:Exits", "a row"])
    assert done.exit_code == 1 and done.stderr.endswith("SystemExit\n")


def test_try_takes_a_folder_and_a_kind(folder):
    tiny.save(folder / "tiny", "bert", "AutoModelForSequenceClassification")
    with untimed():
        (labelled,) = json.loads(tried("--model=tiny", "--json", "the ferry"))
        (vector,) = json.loads(tried("--model=tiny", "--kind=embed", "--json", "the ferry"))
    assert "LABEL_" in str(labelled)
    assert len(vector) == 16


def test_try_stops_at_a_breakpoint_and_at_an_exception():
    done = subprocess.run(
        [BIN / "batchwell", "try", "--pdb", "--model", "tried:Stops", "desserts"],
        input="p hidden\ncontinue\np row.upper()\nquit\n",
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 1
    assert "'stressed'" in done.stdout and "'DESSERTS'" in done.stdout
    first_frame, last_line = (done.stderr.splitlines()[at] for at in (1, -1))
    assert first_frame.endswith("in predict") and last_line == "KeyError: 'desserts'"
