"""--update reads back an output of any format or release, or says why it cannot."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import release
from rows import beside, json_lines, write_csv
from updates import Jobs, logging_site, texts, vectors

from batchwell import InputError


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with logging_site(tmp_path_factory) as site:
        yield site


@pytest.fixture
def jobs(cluster, tmp_path):
    return Jobs(cluster, tmp_path)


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


def test_a_prompt_is_filled_again_from_the_output(jobs):
    jobs.run([{"n": 1}, {"n": 2}], prompt="row {n}")
    jobs.update([{"n": 2}, {"n": 3}], prompt="row {n}")
    assert (jobs.seen, jobs.column()) == ([3], vectors(2, 3))


def test_an_output_that_was_edited_is_never_matched_by_position(jobs, tmp_path):
    def turn_over():
        output.write_text("".join(output.read_text().splitlines(keepends=True)[::-1]))

    output = tmp_path / "out.jsonl"
    jobs.update(texts(1, 2), "out.jsonl")
    turn_over()
    report = jobs.update(texts(1, 2), "out.jsonl", keep="id")
    assert report.reused == 2 and "out.jsonl has changed since" in " ".join(report.notes)
    assert [row["output"] for row in json_lines(output)] == vectors(1, 2)
    turn_over()
    with pytest.raises(InputError, match=r"no column 'text'.*before it was changed"):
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


def test_a_failed_row_is_not_taken_for_an_empty_text(jobs):
    options = {"name": "out.csv", "keep": [], "max_errors": "100%"}
    jobs.run(["row 1", "bad"], **options)
    report = jobs.update(["row 1", "bad"], **options)
    assert (report.reused, report.failed) == (1, 1)


def test_an_apostrophe_in_doubt_costs_its_whole_row_and_no_other(jobs, tmp_path):
    def echoes():
        return pyarrow.csv.read_csv(tmp_path / "out.csv")["output_echo"].to_pylist()

    options = {"name": "out.csv", "model": "logs", "prompt": "{@a} {b}"}
    other = {"@a": "y", "b": "z", "phone": "+44 20"}
    jobs.run([other | {"@a": "=1", "b": "x"}, other], **options)
    jobs.update(rows := [other | {"@a": "", "b": "x"}, other], **options)
    assert (jobs.seen, echoes()) == ([" x"], ["'- x", "'-y z"])
    jobs.update(rows, exact_csv=True, **options)
    assert echoes() == ["- x", "-y z"]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
@pytest.mark.parametrize(
    "options",
    [{"column": "a,b", "infer_types": True}, {"column": "c", "keep": "c", "dtype": "a=int"}],
)
def test_inputs_that_were_given_types_are_known_again(jobs, tmp_path, name, options):
    rows = [{"a": 1, "b": "", "c": "x"}, {"a": 2, "b": 3, "c": "y"}]
    jobs.run(input := write_csv(tmp_path / "in.csv", rows), name, "logs", **options)
    assert (jobs.update(input, name, "logs", **options).reused, jobs.seen) == (2, [])


def test_the_column_that_a_job_chose_is_not_guessed_again(jobs):
    """In its first row alone, which is all that the output has, the title looks like the text."""
    rows = [{"title": "two words", "body": "one"}] + [{"title": "t", "body": "more words"}] * 9
    jobs.run(rows, model="logs", limit=1)
    assert jobs.seen == ["one"]
    jobs.update(rows[:1], model="logs", column="title")
    assert jobs.column("output_echo") == ["-two words"]
