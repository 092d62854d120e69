"""--update: an output is brought up to date, and no row is computed twice."""

import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import release
from harness import FILE_MODELS, new_site, until
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import beside, committed, json_lines, write_csv

from batchwell import CancelledError, InputError
from batchwell.files.input.section import Section
from batchwell.files.update import digests, memo
from batchwell.storage.places import Place

PREDICTORS = """
import json, random
from pathlib import Path
import numpy as np
from batchwell import Predictor

class Logs(Predictor):
    def __init__(self, temperature=0):
        self.temperature = temperature

    def predict(self, batch, log, temperature=None, seed=None):
        rows = list(zip(*batch.values())) if isinstance(batch, dict) else batch
        rows = [row if isinstance(row, str) else str(np.array(row).tolist()) for row in rows]
        with open(log, "a") as calls:
            print(json.dumps(rows), file=calls)
        if Path(f"{log}.fails").exists() and any("flaky" in row for row in rows):
            raise ValueError("not today")
        if self.temperature or temperature:
            return [random.random() for _ in rows]
        sizes = np.array([len(row) for row in rows], np.float32)
        echoes = [f"-{row}" for row in rows]
        return {"echo": echoes, "score": 1 / sizes, "pair": np.outer(sizes, [1, 0.1])}
"""
MODELS = f"""{FILE_MODELS}
[models.logs]
predictor = "mine:Logs"
[models.samples]
predictor = "mine:Logs"
options = {{ temperature = 0.7 }}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("update")) as site:
        site.write("mine.py", PREDICTORS)
        site.configure(f'read_roots = ["{tmp_path_factory.getbasetemp()}"]\n{MODELS}')
        site.worker()
        yield site


class Jobs:
    def __init__(self, site, folder):
        self.site, self.folder, self.log = site, folder, site.log()

    def run(self, rows, name="out.parquet", model=None, params=None, **options):
        """Sets `seen` to what the model got."""
        if isinstance(rows, list):
            rows = [{"id": at, "text": r} if isinstance(r, str) else r for at, r in enumerate(rows)]
            pq.write_table(pa.Table.from_pylist(rows), rows := self.folder / "in.parquet")
        before, params = len(self.log.rows()), self.log.params | (params or {})
        output = name if "://" in name else f"{self.folder}/{name}"
        report = self.site.client.run(rows, output, model, params, **options)
        self.seen = self.log.rows()[before:]
        return report

    def update(self, *arguments, **options):
        return self.run(*arguments, update=True, **options)

    def column(self, name="output"):
        return pq.read_table(self.folder / "out.parquet")[name].to_pylist()


@pytest.fixture
def jobs(cluster, tmp_path):
    return Jobs(cluster, tmp_path)


def texts(*numbers):
    return [f"row {n}" for n in numbers]


def vectors(*numbers):
    return [[n, 2 * n] for n in numbers]


def test_only_new_rows_are_computed_wherever_the_others_have_moved(jobs, tmp_path):
    assert jobs.run(texts(*range(5000))).reused == 0
    assert not beside(tmp_path / "out.parquet", "digests").exists()
    numbers = [*range(1000, 5000), *range(7000, 7050), 7000, 7001, 1000]
    for round in range(2):  # From the output's own columns, and then from its digests.
        random.Random(round).shuffle(numbers)
        with mock.patch.object(memo, "_PART_BYTES", 999):
            report = jobs.update(texts(*numbers))
        assert sorted(jobs.seen) == [[*range(7000, 7050)], []][round]
        assert jobs.column() == vectors(*numbers)
        assert jobs.column("id") == list(range(4053))
        assert (report.done, report.reused, report.empty) == (4053, [4003, 4053][round], 0)


@settings(max_examples=12)
@given(st.lists(st.lists(st.sampled_from([*range(60), "bad", " "]), max_size=150), max_size=3))
def test_each_update_gives_what_a_first_run_would(cluster, tmp_path_factory, versions):
    jobs, known = Jobs(cluster, tmp_path_factory.mktemp("versions")), set()
    for version in ([0, *each] for each in versions):
        rows = [f"row {n}" if isinstance(n, int) else n for n in version]
        report = jobs.update(rows, column="text", max_errors="100%")
        numbers = {n for n in version if isinstance(n, int)}
        assert sorted(jobs.seen) == sorted(numbers - known)
        assert jobs.column() == [[n, 2 * n] if n in numbers else None for n in version]
        assert (report.failed, report.empty) == (version.count("bad"), version.count(" "))
        assert report.reused + report.failed + report.empty + len(jobs.seen) == len(version)
        if report.failed:
            errors = json_lines(beside(jobs.folder / "out.parquet", "errors.jsonl"))
            assert [e["row"] for e in errors] == [at for at, n in enumerate(version) if n == "bad"]
            assert sum("traceback" in error for error in errors) == 1
        known = numbers


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.csv", "out.tsv.zst", "parts/"])
@pytest.mark.parametrize("keep", [None, "id"])
def test_every_format_reads_as_if_all_were_computed(jobs, tmp_path, name, keep):
    def contents(name):
        if name.endswith("/"):
            return pq.read_table(tmp_path / name)
        with pa.input_stream(tmp_path / name) as file:  # CSV has quotes round reused numbers.
            return file.read().replace(b'"', b"" if "sv" in name else b'"')

    old = ['say "hi",\r\nyou', "007", "'=1", "=1", "nul\u2028l", " ", "gone"]
    jobs.run(old, name, "logs", keep=keep, column="text")
    jobs.update(new := ["new", *old[-2::-1]], name, "logs", keep=keep, column="text")
    is_ambiguous = "sv" in name and keep is None  # Both are written as '=1.
    assert sorted(jobs.seen) == ["'=1", "=1"] * is_ambiguous + ["new"]
    jobs.run(new, f"fresh-{name}", "logs", keep=keep, column="text")
    assert contents(name) == contents(f"fresh-{name}")
    assert jobs.update(new, name, "logs", keep=keep, column="text").reused == 6


def test_an_array_is_updated_by_its_digests(jobs, tmp_path):
    jobs.run([*texts(1, 2), "bad"], "out.npy")
    jobs.update(texts(3, 2, 1), "out.npy")
    array = np.load(tmp_path / "out.npy")
    assert (jobs.seen, array.tolist(), array.dtype) == ([3], vectors(3, 2, 1), np.float32)


def test_an_output_in_an_object_store(jobs, s3):
    for name in ("s3://bucket/out.parquet", "s3://bucket/parts/"):
        jobs.run(texts(1, 2), name, keep="id")
        jobs.update(texts(2, 3), name, keep="id")
        found = pq.read_table(name.removeprefix("s3://"), filesystem=s3)["output"].to_pylist()
        assert (jobs.seen, found) == ([3], vectors(2, 3))


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.csv"])
def test_named_inputs_count_and_other_columns_do_not(jobs, name):
    rows = [{"a": n, "b": n / 2, "note": "old"} for n in range(3)]
    jobs.run(rows, name, "logs", column="a,b")
    rows[0]["note"], rows[1]["b"] = "new", 9.0
    jobs.update(rows, name, "logs", column="a,b")
    assert jobs.seen == ["[1.0, 9.0]"]
    assert jobs.update(rows, name, "logs", column="b,a").reused == 0


def test_failed_rows_are_tried_again(jobs, tmp_path):
    (fails := tmp_path / f"{jobs.log.params['log']}.fails").touch()
    assert jobs.update(["a", "flaky", "flaky"], model="logs").failed == 2
    fails.unlink()
    assert jobs.update(["a", "flaky", "flaky"], model="logs").failed == 0
    assert (jobs.seen, jobs.column("output_echo")) == (["flaky"], ["-a", "-flaky", "-flaky"])
    assert not beside(tmp_path / "out.parquet", "errors.jsonl").exists()


def test_nothing_is_reused_from_other_work_and_the_job_says_so(jobs, tmp_path):
    def note(**options):
        report = jobs.update(texts(1, 2), **options)
        assert report.reused == 0 and len(jobs.seen) == 2
        return next(note for note in report.notes if note.startswith("Nothing is reused"))

    jobs.run(texts(1, 2))
    assert "scale was not set, and is now 3" in note(params={"scale": 3})
    assert jobs.column() == vectors(3, 6)
    assert "prompt was not set" in note(params={"scale": 3}, prompt="{text} again")
    assert "and is now logs" in note(model="logs")
    manifest = beside(tmp_path / "out.parquet", "manifest.json")
    manifest.write_text(manifest.read_text().replace('"code-', '"other-'))
    assert "revision other-" in note(model="logs")


def test_a_prompt_is_filled_again_from_the_output(jobs):
    jobs.run([{"n": 1}, {"n": 2}], prompt="row {n}")
    jobs.update([{"n": 2}, {"n": 3}], prompt="row {n}")
    assert (jobs.seen, jobs.column()) == ([3], vectors(2, 3))


@pytest.mark.parametrize(("model", "params"), [("logs", {"temperature": 1}), ("samples", {})])
def test_equal_rows_keep_their_own_samples_unless_there_is_a_seed(jobs, model, params):
    jobs.update(["a", "a", "b"], model=model, params=params)
    first, second, other = jobs.column()
    jobs.update(["b", "a", "a", "a"], model=model, params=params)
    *kept, third = jobs.column()
    assert (jobs.seen, kept, len({first, second, third})) == (["a"], [other, first, second], 3)
    jobs.update(["a", "a"], model=model, params=params | {"seed": 0})
    assert jobs.seen == ["a"]


@pytest.mark.parametrize("options", [{}, {"by_reference": True, "update": True}])
def test_unchanged_files_are_not_sent(jobs, tmp_path, options):
    (folder := tmp_path / "docs").mkdir()
    for n in range(4):
        (folder / f"{n}.txt").write_text(f"row {n}")
    jobs.run(folder, **options)
    (folder / "0.txt").unlink()
    (folder / "1.txt").write_text("row 7")
    (folder / "4.txt").write_text("row 4")
    os.utime(folder / "2.txt", (0, 0))
    jobs.run(folder, **options | {"update": True})
    assert sorted(jobs.seen) == [2] * bool(options) + [4, 7]
    assert jobs.column() == vectors(7, 2, 3, 4)


def test_truncated_rows_stay_marked_and_counted(jobs):
    rows = ["row 1", "row 2 goes on and on and on"]
    jobs.run(rows)
    assert "did not record which" in " ".join(jobs.update(rows).notes)
    jobs.update(rows, truncated_column="cut")
    assert sorted(jobs.seen) == [1, 2]
    report = jobs.update([*rows, rows[1]], truncated_column="cut")
    assert (jobs.seen, report.truncated, jobs.column("cut")) == ([], 2, [False, True, True])


def test_an_output_that_was_edited_is_never_matched_by_position(jobs, tmp_path):
    def turn_over():
        output.write_text("".join(output.read_text().splitlines(keepends=True)[::-1]))

    output = tmp_path / "out.jsonl"
    jobs.update(texts(1, 2), "out.jsonl")
    turn_over()
    assert jobs.update(texts(1, 2), "out.jsonl", keep="id").reused == 2
    assert [row["output"] for row in json_lines(output)] == vectors(1, 2)
    turn_over()
    with pytest.raises(InputError, match=r"the column 'text'.*before it was changed"):
        jobs.update(texts(1, 2), "out.jsonl", keep="id")


def test_what_cannot_be_updated_is_left_as_it_is(jobs, tmp_path):
    jobs.run(texts(1))
    with pytest.raises(InputError, match="Not both"):
        jobs.update(texts(1), overwrite=True)
    (output := tmp_path / "out.parquet").write_bytes(b"junk")
    with pytest.raises(InputError, match="cannot be read"):
        jobs.update(texts(1))
    beside(output, "manifest.json").unlink()
    with pytest.raises(InputError, match=r"manifest.json, which says what made it, is missing"):
        jobs.update(texts(1))
    assert output.read_bytes() == b"junk" and not beside(output, "partial").exists()


def test_outputs_of_the_release(cluster, jobs, tmp_path, tmp_path_factory):
    def old(input, name, model=None, **options):
        caller.run(str(input), str(tmp_path / name), model, jobs.log.params, **options)

    input = write_csv(tmp_path / "old.csv", [{"text": t, "output_x": 0} for t in texts(1, 2)])
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.txt").write_text("row 1")
    with release.caller_on(cluster, release.extract(tmp_path_factory.getbasetemp())) as caller:
        for name in ("out.parquet", "out.jsonl", "out.csv", "out.npy"):
            old(input, name)
        old(input, "fields.parquet", "logs")
        old(input, "few.parquet", keep=["output_x"])
        old(folder, "files.parquet")
    write_csv(input, [{"text": t, "output_x": 0} for t in texts(3, 2)])
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        assert (jobs.update(input, name).reused, jobs.seen) == (1, [3])
    assert jobs.column() == vectors(3, 2)
    assert jobs.update(input, "fields.parquet", "logs").reused == 1
    echoes = pq.read_table(tmp_path / "fields.parquet")["output_echo"].to_pylist()
    assert echoes == ["-row 3", "-row 2"]
    for name in ("few.parquet", "out.npy"):
        with pytest.raises(InputError, match=r"does not hold the model's input, the column 'text'"):
            jobs.update(input, name)
    with pytest.raises(InputError, match="paths, and not their contents"):
        jobs.update(folder, "files.parquet")


def test_kills_leave_the_old_output_until_the_new_one_is_whole(cluster, jobs, tmp_path):
    output, params = tmp_path / "out.parquet", {"row_s": 0.002}
    jobs.run(texts(*range(500)), params=params)
    old, chance = output.read_bytes(), random.Random(0)
    numbers = chance.choices(range(2000), k=3000)
    input = write_csv(tmp_path / "new.csv", [{"text": text} for text in texts(*numbers)])
    command = ["batchwell", "run", input, "-o", output, "--update", "--window", "120"]
    command += [f"--param={name}={value}" for name, value in (jobs.log.params | params).items()]
    for _ in range(3):
        before, process = committed(output), cluster.start(*command)
        until(lambda: committed(output) > before)  # noqa: B023
        time.sleep(chance.uniform(0, 0.1))
        process.send_signal(signal.SIGKILL)
        assert process.wait(60) == -9 and output.read_bytes() == old
    new = {n for n in numbers if n >= 500}
    assert f"{3000 - len(new):,} of them were reused" in cluster.run(*command).stdout
    assert jobs.column() == vectors(*numbers)
    runs = Counter(jobs.log.rows()[500:])
    assert runs.keys() == new and runs.total() - len(new) <= 3 * 120


def stop_halfway(jobs, rows, gate):
    def stop(report):
        if report.committed and not report.has_ended:
            raise CancelledError

    with pytest.raises(CancelledError):
        jobs.update(rows, params=gate.params, window=90, on_progress=stop)
    gate.open()
    return committed(jobs.folder / "out.parquet")


def test_a_stopped_update_goes_on_with_an_input_that_has_changed(cluster, jobs):
    done = stop_halfway(jobs, texts(*range(300)), gate := cluster.gate())
    report = jobs.update(texts(*range(299, -1, -1)), params=gate.params)
    assert "starts again, as the input has changed" in " ".join(report.notes)
    assert (report.reused, jobs.column()) == (done, vectors(*range(299, -1, -1)))


def test_a_stopped_update_starts_again_with_another_revision(cluster, jobs, tmp_path):
    stop_halfway(jobs, texts(*range(300)), gate := cluster.gate())
    manifest = tmp_path / "out.parquet.partial/manifest.json"
    assert json.loads(manifest.read_text())["version"] == 2  # The release cannot read its parts.
    manifest.write_text(manifest.read_text().replace('"code-', '"other-'))
    report = jobs.update(tmp_path / "in.parquet", params=gate.params)
    assert (report.resumed, report.reused, report.done) == (0, 0, 300)
    assert jobs.column() == vectors(*range(300))


@pytest.mark.parametrize("name", ["out.parquet", "parts"])
def test_a_crash_at_each_step_on_the_disk_is_mended_by_the_next_update(jobs, tmp_path, name):
    class Crash(BaseException):
        pass

    def or_crash(method):
        def call(*arguments):
            if next(steps, None) is None:
                raise Crash
            return method(*arguments)

        return call

    jobs.run(texts(1, 2), f"first/{name}", keep="id")
    for step in range(100):
        shutil.copytree(tmp_path / "first", tmp_path / str(step))
        steps, changes = (
            iter(range(step)),
            {n: or_crash(getattr(Place, n)) for n in ("move_to", "remove")},
        )
        try:
            with mock.patch.multiple(Place, **changes):
                jobs.update(texts(2, 3), f"{step}/{name}", keep="id")
            break
        except Crash:
            jobs.update(texts(4, 2), f"{step}/{name}", keep="id")
        found = pq.read_table(tmp_path / str(step) / name)["output"].to_pylist()
        assert found == vectors(4, 2) and 2 not in jobs.seen
    assert 5 < step < 99


def digests_of(column):
    column, sent = column if isinstance(column, list) else pa.array(column), np.arange(len(column))
    return digests.of(Section(0, pa.table({}), {None: column}, {None: column}, sent, {}, 0))


def test_digests_tell_values_apart_and_stay_the_same():
    values = ["1", b"1", 1, 1.0, True, [1], [1.0], ["1"], {"1": 1}, [[1]], 2**63, [2**63, -1], None]
    found = digests_of(values)
    assert len(set(found)) == len(values)
    starts = "".join(digest.hex()[:4] for digest in found)
    assert starts == "6b86e6f8ac2952d8833af00fc3a52b0fdea3a22c0c62d1593b65"
    assert digests_of(np.array(["1"])) + digests_of(np.array([1])) == [found[0], found[2]]
    assert digests_of(pa.array([[1]], pa.list_(pa.int64(), 1))) == [found[5]]
    assert digests_of(np.array([1], np.uint8)) != [found[2]]
