"""kind = "lookup" and `batchwell table`, on a real Redis under a key prefix."""

import io
import json
import signal
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import PROBE, ROOT, new_site, until
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer.testing import CliRunner

from batchwell import ConfigError, InputError, PredictorError
from batchwell.config import settings
from batchwell.data import vectors
from batchwell.errors import LimitError, LostError, ModelLoadError, WireError
from batchwell.kinds.lookup import Lookup
from batchwell.launch.redis_server import private_redis
from batchwell.store.server import Server
from batchwell.store.tables import Tables
from batchwell.system.ports import free_port
from client.cli import cli

CONFIG = """
[models.items]
kind = "lookup"
options = { table = "items" }
max_batch_rows = 1024

[models.features]
kind = "lookup"
options = { tables = { user = "users", item = "items", seen = "items" }, pooling = "mean" }

[models.dense]
predictor = "dense:Dense"

[models.ranker]
kind = "pipeline"
steps = ["features", "dense"]
chunk_rows = 40
"""
DENSE = """
import numpy as np
from batchwell import Predictor

class Dense(Predictor):
    def predict(self, batch):
        return np.tanh((batch["user"] + batch["seen"]) * batch["item"]).sum(1) - batch["price"]
"""
ITEMS = np.random.default_rng(0).standard_normal((5000, 8), np.float32)
USERS = {"ann": ITEMS[1] / 2, "bø": ITEMS[2] / 3, "007": ITEMS[3] / 4}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    port = free_port()
    url = f"redis://127.0.0.1:{port}/0?prefix=team"
    with private_redis(port), new_site(tmp_path_factory.mktemp("lookup"), url) as site:
        site.configure(CONFIG)
        site.write("dense.py", DENSE)
        site.worker("cpu")  # Before there is any table.
        yield site


@pytest.fixture
def tables(cluster, monkeypatch):
    monkeypatch.setenv("BATCHWELL_REDIS_URL", cluster.url)
    monkeypatch.setattr("client.terminal.stop_as_by_ctrl_c", lambda: None)
    monkeypatch.chdir(cluster.folder)
    tables = Tables(cluster.redis)
    tables.load("items", [numbered(ITEMS)], "float32")
    yield tables
    cluster.redis.delete("none", *cluster.redis.keys("team:batchwell:table*"))


def numbered(values):
    return list(map(str, range(len(values)))), values


def command(*arguments):
    return CliRunner().invoke(cli, ["table", *arguments], catch_exceptions=False).output


def drafts(cluster):
    return cluster.redis.keys("team:batchwell:table-draft:*")


def is_unchanged(tables):
    return np.array_equal(tables.fetch("items", numbered(ITEMS)[0]).vectors, ITEMS)


def test_ids_are_pooled_and_missing_ones_count_for_nothing(cluster, tables):
    def infer(batch, **params):
        return cluster.client.infer(batch, model="items", params=params, timeout=30)

    rows = [3, "4", [5, 5, 6], np.array([7, 9999], np.int32), [], None, -1]
    sums = np.array([ITEMS[3], ITEMS[4], ITEMS[[5, 5, 6]].sum(0), ITEMS[7], *np.zeros((3, 8))])
    assert infer(rows).dtype == np.float32
    np.testing.assert_allclose(infer(rows), sums, atol=1e-6)
    counts = np.array([1, 1, 3, 1, 1, 1, 1])[:, None]
    np.testing.assert_allclose(infer(rows, pooling="mean"), sums / counts, atol=1e-6)
    np.testing.assert_array_equal(infer(np.array([9, 2])), ITEMS[[9, 2]])
    np.testing.assert_array_equal(infer(np.array([[9, 2]])), [ITEMS[9] + ITEMS[2]])
    np.testing.assert_array_equal(infer([[]]), np.zeros((1, 8)))


def test_a_bad_or_missing_id_can_fail_its_own_row(cluster, tables):
    rows, params = [1, [2, 9999], 1.5, [True], [[1]], 3], {"missing": "error"}
    result = cluster.client.infer(rows, model="items", params=params, partial=True, timeout=30)
    np.testing.assert_array_equal(result.outputs, ITEMS[[1, 3]])
    assert {row: type(e) for row, e in result.errors.items()} == dict.fromkeys(
        [1, 2, 3, 4], InputError
    )
    assert "Table 'items' has no id '9999'" in str(result.errors[1])


def test_a_micro_batch_asks_for_each_id_once(cluster, tables):
    tables.load("users", [(list(USERS), np.array(list(USERS.values())))], "float32")
    batch = {"user": ["ann", "ann"], "item": [1, 2], "seen": [[2, 3, 3], ["1", 3]]}
    with cluster.redis.monitor() as monitor:
        cluster.client.infer(batch, model="features", timeout=30)
        cluster.redis.echo("end")
        seen = iter(lambda: monitor.next_command()["command"], "ECHO end")
        fetches = [line.split() for line in seen if "batchwell:table:" in line]
    assert [(words[1], words[3:]) for words in fetches] == [
        ("team:batchwell:table:users", ["ann"]),
        ("team:batchwell:table:items", ["1", "2", "3"]),
    ]


def test_it_feeds_a_dense_model_in_a_pipeline(cluster, tables):
    users = pa.table({"name": list(USERS), "vector": list(USERS.values())})
    pq.write_table(users, "users.parquet")
    command("load", "users", "users.parquet", "--id-column", "name")
    random = np.random.default_rng(1)
    batch = {
        "user": random.choice(list(USERS), 100).tolist(),
        "item": random.integers(5000, size=100),
        "seen": [random.integers(5000, size=size) for size in random.integers(1, 30, 100)],
        "price": random.random(100),
    }
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    expected = [
        np.tanh((USERS[r["user"]] + ITEMS[r["seen"]].mean(0)) * ITEMS[r["item"]]).sum() - r["price"]
        for r in rows
    ]
    for sent, count in ((batch, 100), (rows[:5], 5)):
        scores = cluster.client.infer(sent, model="ranker", timeout=30)
        np.testing.assert_allclose(scores, expected[:count], atol=1e-5)
    with pytest.raises(InputError, match="needs the columns user, item, seen"):
        cluster.client.infer({"user": ["ann"]}, model="ranker", timeout=30)


def test_a_caller_cannot_choose_the_table(cluster, tables):
    for params in ({"table": "users"}, {"tables": {"id": "users"}}):
        with pytest.raises(InputError, match="has no parameter 'table"):
            cluster.client.infer([1], model="items", params=params, timeout=30)


def test_a_missing_table_is_no_fault_of_the_rows(cluster, tables):
    assert command("drop", "items") == "Dropped items.\n"
    with pytest.raises(PredictorError, match="batchwell table load items FILE"):
        cluster.client.infer([1, 2], model="items", partial=True, timeout=30)
    with pytest.raises(InputError, match="no table 'items'"):
        command("drop", "items")
    assert not cluster.redis.keys("*table*")


def test_the_config_is_checked(tmp_path):
    for options in ({}, {"table": "a", "tables": {"b": "b"}}, {"tables": ["a"]}):
        with pytest.raises(ModelLoadError, match="either table"):
            Lookup(settings.ModelSettings(kind="lookup"), tmp_path, **options)
    for line in ('source = "a.npy"', 'precision = "int8"'):
        (path := tmp_path / "batchwell.toml").write_text(
            f'{PROBE}[models.a]\nkind="lookup"\n{line}'
        )
        with pytest.raises(ConfigError, match="does not go with kind 'lookup'"):
            settings.load(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", '{"key": 7, "v": [1, 2.5]}\n{"key": "x", "v": [3, 4]}\n'),
        ("in.csv", 'key,v\n7,"[1, 2.5]"\nx,"[3,4]"\n'),
    ],
)
def test_tables_are_loaded_from_text(tables, name, text):
    Path(name).write_text(text)
    assert "To use 'key'" in command("load", "new", name)
    assert tables.fetch("new", ["1", "x"]).vectors.tolist() == [[3, 4], [0, 0]]
    command("load", "new", name, "--id-column", "key", "--column", "v")
    assert tables.fetch("new", ["x", "7", "1"]).vectors.tolist() == [[3, 4], [1, 2.5], [0, 0]]


def test_an_array_is_loaded_in_bounded_memory_and_listed(cluster, tables):
    np.save("wide.npy", wide := np.random.default_rng(2).standard_normal((8000, 2048), np.float32))
    tracemalloc.start()
    command("load", "wide", "wide.npy", "--int8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wide.nbytes / 2
    np.testing.assert_allclose(tables.fetch("wide", ["7999"]).vectors, wide[-1:], atol=0.02)
    assert cluster.redis.ttl("team:batchwell:table:wide") == -1
    assert json.loads(command("list", "--json")) == [
        {"name": "items", "rows": 5000, "width": 8, "encoding": "float32"},
        {"name": "wide", "rows": 8000, "width": 2048, "encoding": "int8"},
    ]
    assert command("list").split()[-4:] == ["wide", "int8", "8,000", "2048"]


@given(arrays(np.float32, (3, 5), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_codes_are_within_half_a_step(values):
    decoded = vectors.decode(vectors.encode(values, "int8"), "int8", 5)
    bound = np.ptp(values, axis=1) / 508 + 1e-6 * abs(values).max(1) + 1e-40
    assert (abs(decoded - values).max(1) <= bound).all()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"id": "5", "v": [1, 2]}', "Row 3000 repeats the id '5'"),
        ('{"id": -1, "v": [1]}', "Row 3000 has 1 values, and the rows before it have 2"),
        ('{"id": -1, "v": [1.5, NaN]}', "Row 3000 has a value that is not finite"),
        ('{"id": -1, "v": [1, 1e39]}', "Row 3000 has a value that is not finite"),
        ('{"id": -1, "v": [1, null]}', "Row 3000 has no vector"),
        ('{"id": -1, "v": [1, "a"]}', "Row 3000 has no vector"),
        ('{"id": -1}', "Row 3000 has no vector"),
        ('{"id": 0.5, "v": [1, 2]}', "Row 3000 has the id 0.5"),
        ('{"id": "7.0", "v": [1, 2]}', "Row 3000 has the id '7.0'"),
        ('{"v": [1, 2]}', "Row 3000 has the id None"),
        ('{"id": -1, "v": [1,', "Line 3001 is not valid JSON"),
    ],
)
def test_a_bad_file_changes_nothing(cluster, tables, last, message):
    lines = [json.dumps({"id": id, "v": [0.5, 2.5]}) for id in range(3000)]
    cluster.write("bad.jsonl", "\n".join([*lines, last]))
    with pytest.raises(InputError, match=message):
        command("load", "items", "bad.jsonl", "--id-column", "id")
    assert is_unchanged(tables) and not drafts(cluster)


def test_no_rows_and_bad_names_are_refused(tables):
    np.save("none.npy", ITEMS[:0])
    with pytest.raises(InputError, match="no rows"):
        command("load", "items", "none.npy")
    with pytest.raises(ConfigError, match="name takes letters"):
        command("load", "a:b", "none.npy")
    assert is_unchanged(tables)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_redis_keeps_the_old_table(site, tables, monkeypatch, is_foreseen):
    monkeypatch.setenv("BATCHWELL_REDIS_URL", site.url)
    (own := Tables(site.redis)).load("items", [numbered(ITEMS)], "float32")
    site.redis.config_set("maxmemory", site.redis.info("memory")["used_memory"] + 12 * 2**20)
    if not is_foreseen:
        site.redis.execute_command("ACL", "SETUSER", "default", "-info")
    np.save("large.npy", np.ones((5000, 1024), np.float32))
    with pytest.raises(LimitError, match=r"too full for table 'items'.*--int8"):
        command("load", "items", "large.npy")
    assert is_unchanged(own) and not site.redis.keys("*draft*")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_load_that_is_stopped_leaves_nothing_lasting(cluster, tables, number):
    np.save(file := io.BytesIO(), np.ones((4000, 1024), np.float32))
    load = ["batchwell", "table", "load", "items", "-"]
    with subprocess.Popen(load, stdin=subprocess.PIPE, env=cluster.variables()) as process:
        process.stdin.write(file.getvalue()[: -(2**20)])
        process.stdin.flush()
        until(lambda: drafts(cluster))
        assert is_unchanged(tables)
        process.send_signal(number)
        assert process.wait(30) != 0
    lives = [0 < cluster.redis.ttl(draft) <= 300 for draft in drafts(cluster)]
    assert lives == ([True] if number == signal.SIGKILL else [])
    assert is_unchanged(tables)


def test_a_draft_that_expired_is_not_published(cluster, tables):
    def pieces():
        yield ["a"], ITEMS[:1]
        cluster.redis.delete(*drafts(cluster))
        yield ["b"], ITEMS[:1]

    with pytest.raises(LostError):
        tables.load("items", pieces(), "float32")
    assert is_unchanged(tables) and not drafts(cluster)


def test_a_fetch_never_mixes_two_loads(cluster, tables):
    replacements = [numbered(-ITEMS)]

    class Overtaken(Server):
        def in_one_trip(self, first, *others):
            replies = super().in_one_trip(first)
            if replacements:
                tables.load("items", [replacements.pop()], "float32")
            return replies + super().in_one_trip(*others)

    found = Tables(Overtaken(cluster.redis.address)).fetch("items", numbered(ITEMS)[0])
    np.testing.assert_array_equal(found.vectors, -ITEMS)


def test_version_1_is_read_and_a_later_one_refused(cluster, tables):
    stored = json.loads((ROOT / "tests/stored/tables-1.json").read_text())
    for name, fields in stored.items():  # Each character stands for a byte.
        raw = {field.encode("latin-1"): value.encode("latin-1") for field, value in fields.items()}
        cluster.redis.hset(f"team:batchwell:table:{name}", mapping=raw)
        found = tables.fetch(name, ["é", "7"]).vectors
        assert found.tolist() == [[2.5, 2.5, 2.5], [-62.5, 2, 64.5]]
    assert list(stored) == ["float32", "int8"]
    cluster.redis.hset("team:batchwell:table:int8", b"\xffheader", '{"version": 2}')
    with pytest.raises(WireError, match="format version 2"):
        tables.fetch("int8", ["7"])
