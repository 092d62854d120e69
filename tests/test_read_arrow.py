"""Arrow IPC files and streams, and the folders that `datasets` saves."""

import gzip
import json
import random

import datasets
import every_type
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from every_type import meanings
from rows import read

from batchwell import InputError
from batchwell.files import plan
from batchwell.files.arrow import tables
from batchwell.files.input.readers import ipc
from batchwell.files.input.source import Source

TABLE = pa.table({"id": range(100), "text": [f"row {n}" for n in range(100)]})


def encoded(table, new=pa.ipc.new_stream, rows=None, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def saved(path, data):
    path.write_bytes(data)
    return path


def fragments(path):
    return Source(plan.make(path, "unused.parquet")).fragments()


@pytest.mark.parametrize("name", ["in.arrow", "in.feather", "in.ipc", "unnamed", "in.arrow.gz"])
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_files_and_streams_are_read(tmp_path, name, new, compression):
    data = encoded(TABLE, new, 40, compression=compression)
    path = saved(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    assert read(path) == read(path, format="arrow") == TABLE.to_pylist()


@pytest.mark.parametrize("writer", ["Arrow", "Polars"])
def test_every_type_keeps_its_values(tmp_path, writer):
    table, path = pa.table(every_type.columns(random.Random(0))), tmp_path / "in.arrow"
    if writer == "Polars":
        lacks = ("decimal256", "-03:30", "json")
        names = [f.name for f in table.schema if not any(kind in str(f.type) for kind in lacks)]
        pl.from_arrow(table.select(names)).write_ipc(path)
        table = pa.ipc.open_file(path).read_all()
    else:
        saved(path, encoded(table))
    found = tables.join(list(fragments(path)))
    for name in table.column_names:
        assert meanings(found[name]) == meanings(table[name]), table[name].type


def test_pandas_keeps_its_index_and_polars_its_categories(tmp_path):
    frame = pd.DataFrame({"k": pd.Categorical(["a", "b"])}, pd.RangeIndex(5, 7, name="id"))
    frame.to_feather(path := tmp_path / "in.feather")
    assert read(path) == [{"k": "a", "id": 5}, {"k": "b", "id": 6}]
    pl.DataFrame({"k": ["a", None]}, {"k": pl.Categorical}).write_ipc_stream(path)
    assert read(path) == [{"k": "a"}, {"k": None}]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_file_that_is_cut_anywhere_gives_no_row(tmp_path, new):
    # Each batch ends in the bytes that end a stream.
    data = encoded(pa.table({"n": [2**32 - 1] * 3}), new, 1)
    for size in range(0, len(data), 4):
        with pytest.raises(InputError):
            next(fragments(saved(tmp_path / "in.arrow", data[:size])))


@pytest.mark.parametrize("rows", [["a" * 77, "b"], [[1] * 77, [2]]])
def test_a_damaged_offset_is_an_error(tmp_path, rows):
    data = encoded(pa.table({"v": rows})).replace(b"M\0\0\0N", b"M\0\0\x7fN")
    with pytest.raises(InputError, match="damaged"):
        read(saved(tmp_path / "in.arrow", data))


def test_streams_that_are_joined_are_all_read(tmp_path):
    assert read(saved(tmp_path / "in.arrow", encoded(TABLE) * 2)) == TABLE.to_pylist() * 2
    with pytest.raises(InputError, match="columns differ"):
        read(saved(tmp_path / "in.arrow", encoded(TABLE) + encoded(TABLE.select(["id"]))))


def test_one_large_batch_is_read_in_small_fragments(tmp_path, monkeypatch):
    monkeypatch.setattr(ipc, "FRAGMENT_BYTES", 2**16)
    pl.DataFrame({"text": [f"{n:01000}" for n in range(2000)]}).write_ipc(tmp_path / "in.arrow")
    found = list(fragments(tmp_path / "in.arrow"))
    assert sum(map(len, found)) == 2000
    assert max(table.get_total_buffer_size() for table in found) < 2**17


def test_a_saved_dataset_is_its_shards_in_the_order_of_its_state(tmp_path):
    datasets.Dataset(TABLE).save_to_disk(folder := tmp_path / "saved", num_shards=4)
    saved(folder / "cache-0123.arrow", encoded(TABLE))
    assert read(folder) == read(f"{folder}/*") == TABLE.to_pylist()
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"].reverse()
    (folder / "state.json").write_text(json.dumps(state))
    assert [row["id"] for row in read(folder)][::25] == [75, 50, 25, 0]
    saved(shard := folder / "data-00001-of-00004.arrow", b"")
    with pytest.raises(InputError, match=f"{shard.name} is missing or empty"):
        read(folder)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        read(folder)


def test_an_arrow_copy_beside_another_table_gives_no_second_row(tmp_path):
    (tmp_path / "t.csv").write_text("text\nonce\n")
    table = pa.table({"text": ["once"]})
    with pa.ipc.new_file(tmp_path / "t.feather", table.schema) as to:
        to.write(table)
    assert read(tmp_path) == [{"text": "once"}]


def test_a_dataset_dict_is_refused_with_its_splits(tmp_path):
    splits = {"train": datasets.Dataset(TABLE), "test": datasets.Dataset(TABLE[:2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.raises(InputError, match=r"splits train, test\. Name one, as in .*/train"):
        read(tmp_path)
    assert read([tmp_path / "test", tmp_path / "train"]) == [
        *TABLE[:2].to_pylist(),
        *TABLE.to_pylist(),
    ]
