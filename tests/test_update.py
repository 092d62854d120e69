"""--update: which rows are computed, and which keep their outputs."""

import os
import random
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import beside, json_lines
from updates import Jobs, logging_site, texts, vectors

from batchwell import InputError
from batchwell.files.input.section import Section
from batchwell.files.update import digests, memo


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with logging_site(tmp_path_factory) as site:
        yield site


@pytest.fixture
def jobs(cluster, tmp_path):
    return Jobs(cluster, tmp_path)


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


def test_a_limit_never_cuts_an_output_short(jobs):
    jobs.update(texts(1, 2, 3), limit=2)
    jobs.update(texts(4, 2, 3), limit=2)
    with pytest.raises(InputError, match=r"made from 2 rows.*--limit 1 would drop the rest"):
        jobs.update(texts(4, 2, 3), limit=1)
    assert jobs.column() == vectors(4, 2)
    jobs.update(texts(4, 2, 3))
    assert (jobs.seen, jobs.column()) == ([3], vectors(4, 2, 3))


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
