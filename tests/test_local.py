"""`batchwell.local` and `--model module:Class`: a private cluster with no config file."""

import sys
import textwrap

import psutil
import pytest
from harness import is_gone, until
from rows import json_lines

import batchwell
from batchwell import ConfigError, ModelLoadError, RedisUnavailableError

LENGTHS = """
    from batchwell import Predictor

    class Lengths(Predictor):
        def load(self, device):
            print("Warning: it only counts.", flush=True)

        def predict(self, batch):
            print("a line from the predictor")
            return [len(text) for text in batch]
    """


def family(process):
    return {child.pid for child in psutil.Process(process).children(recursive=True)}


def test_a_script_that_never_closes_its_cluster_leaves_nothing(site):
    """The predictor is beside the script, as are modules that hide ours, and a thread starts it.

    The current folder has another module of the predictor's name.
    """
    (app := site.folder / "app").mkdir()
    (scratch := site.folder / "scratch").mkdir()
    site.write("app/lengths.py", LENGTHS)
    site.write("lengths.py", LENGTHS.replace("len(text)", "0"))
    for name in ("client", "tasks"):
        site.write(f"app/{name}.py", "raise SystemExit('not this one')")
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import pathlib, sys
        import batchwell, lengths, psutil

        sys.path.append(pathlib.Path("not a str"))
        with ThreadPoolExecutor() as pool:
            client = pool.submit(batchwell.local, lengths.Lengths).result()
        print(*client.infer(["one", "three"]))
        print(*(child.pid for child in psutil.Process().children(recursive=True)))
        """
    (app / "main.py").write_text(textwrap.dedent(script))
    done = site.run(sys.executable, "app/main.py", TMPDIR=str(scratch))
    assert done.returncode == 0, done.stderr
    lengths, pids = done.stdout.splitlines()
    assert lengths == "3 5" and len(pids.split()) == 3
    assert done.stderr.splitlines()[-2] == "Lengths is ready: your predictor, on cpu."
    assert all(is_gone(int(pid)) for pid in pids.split()) and not list(scratch.iterdir())


def test_a_cluster_whose_worker_dies_gives_errors_and_ends_with_its_block(site, caplog):
    before = family(None)
    with batchwell.local(site.folder / "batchwell.toml") as client:
        assert client.infer([7])[0]["row"] == 7
        started = family(None) - before
        next(p for p in map(psutil.Process, started) if "worker" in p.cmdline()).kill()
        with pytest.raises(RedisUnavailableError):
            client.infer([8])
        assert "The worker for gpu0 ended with signal 9" in caplog.text
    until(lambda: all(map(is_gone, started)))


def test_a_model_that_cannot_load_says_why(site):
    site.write("config.json", '{"architectures": ["BertForTokenClassification"]}')
    before = family(None)
    with pytest.raises(ModelLoadError, match="Use --kind entities"):
        batchwell.local(site.folder, kind="classify")
    assert family(None) <= before


def test_a_predictor_that_no_worker_can_import_is_refused():
    class Inner(batchwell.Predictor):
        predict = list

    with pytest.raises(ConfigError, match="%%writefile"):
        batchwell.local(Inner)
    with pytest.raises(ConfigError, match="not an instance"):
        batchwell.local(Inner())


def test_a_file_job_shows_its_first_results_and_no_log(site):
    site.write("lengths.py", LENGTHS)
    site.write("in.csv", "text\none\n\x1b[2Jtwo\n")
    command = ("batchwell", "run", "in.csv", "-o", "out.jsonl", "--model", "lengths:Lengths")
    quiet = site.run(*command, "--private")
    assert [row["output"] for row in json_lines(site.folder / "out.jsonl")] == [3, 7]
    assert ["one", "3"] in map(str.split, quiet.stderr.splitlines())
    assert "Warning: it only counts." in quiet.stderr
    for noise in ("superuser", "MainProcess", "shutdown", "from the predictor", "\x1b"):
        assert noise not in quiet.stderr + quiet.stdout
    verbose = site.run(*command, "--private", "--overwrite", "--verbose")
    assert "from the predictor" in verbose.stderr and "superuser" not in verbose.stderr
    assert "--private" in site.run(*command, "--overwrite", "--kind", "embed").stderr


def test_up_serves_a_model_with_no_config_file(site):
    site.write("lengths.py", LENGTHS)
    up = site.start("batchwell", "up", "--model", "lengths:Lengths", "--no-flower", "--no-gateway")
    until(lambda: up.require_running() or "Ready:" in up.log())
    assert site.client.infer(["three"]) == [5]
