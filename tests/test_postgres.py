"""Jobs that read and write a real Postgres: types, names, keys, and what is refused."""

import json
from decimal import Decimal
from uuid import UUID

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import DESCRIBES, FILE_MODELS, new_site
from postgres import runner, stored
from rows import json_lines, numbered, vectors, write_csv

from batchwell import InputError, StorageError
from batchwell.storage import places
from batchwell.system.ports import LOOPBACK, free_port
from benchmarks.postgres_server import PASSWORD


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("postgres")) as site:
        site.configure(FILE_MODELS + DESCRIBES)
        site.worker()
        yield site


@pytest.fixture
def run(cluster, database):
    return runner(cluster.client, database)


def test_a_table_becomes_a_file_in_the_order_of_its_key(run, database, tmp_path):
    database.run("INSERT INTO docs VALUES (11, 'row 11'), (10, 'row 10')")
    run(output=tmp_path / "out.jsonl", from_table=None, table="public.DOCS")
    assert json_lines(tmp_path / "out.jsonl") == [
        {"id": n, "text": f"row {n}", "output": [n, 2 * n]} for n in range(12)
    ]
    query = "SELECT * FROM docs WHERE text LIKE '%7' -- One row.\n;"
    assert run(output=tmp_path / "seven.npy", query=query, key=None).done == 1


def test_a_file_becomes_a_table_with_vectors_and_findable_causes(cluster, database, tmp_path):
    input = numbered(tmp_path / "in.csv", 40)
    input.write_text(input.read_text().replace("row 3\n", "bad\n").replace("row 4\n", "\n"))
    done = cluster.run("batchwell", "run", input, "-o", database.url, "--table=out", "--key=id")
    assert done.returncode == 3
    assert "are in the column batchwell_error of public.batchwell_out__output_rows" in done.stdout
    assert database.types("out") == {"id": "text", "text": "text", "output": "vector(2)"}
    assert list(stored(database).values()) == [*vectors(3), None, None, *vectors(40)[5:]]
    ((id, error),) = database.run(
        "SELECT id, batchwell_error FROM batchwell_out__output_rows WHERE batchwell_error NOTNULL"
    )
    assert (id, error["input"], error["cause_type"]) == ("00003", "bad", "ValueError")


def test_a_folder_is_keyed_by_path_and_other_outputs_have_their_types(run, database, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.txt").write_text("three")
    options = {"model": "describes", "key": "path", "column": None, "truncated_column": "cut"}
    run(tmp_path, **options)
    (tmp_path / "b.txt").rename(tmp_path / "c.txt")
    assert run(tmp_path, update=True, **options).reused == 2
    assert list(database.types("out").values()) == ["text", "text", "bigint", "boolean"]
    assert database.run("SELECT path, output_type, output_size, cut FROM out ORDER BY 1") == [
        ("a.txt", "str", 3, False),
        ("c.txt", "str", 5, False),
    ]


EVERY_TYPE = {
    "uuid": ["00000000-0000-0000-0000-00000000000a"],
    "numeric": ["123456789012345678901234567890123456789012.50", "NaN"],
    "numeric(5,2)": ["1.50"],
    "numeric(6,1)": ["NaN"],
    "jsonb": ['{"a": [1.10, "NaN"]}', "null", '"text"'],
    "json": ['{ "a" :\n 1 }'],
    "integer[]": ["{1,NULL}", "{}"],
    "real[]": ["{{0.1,2},{3,NaN}}"],
    "text[]": [r'{"a\"b","c\\d",NULL,"NULL",""}'],
    "jsonb[]": [r'{"\"a\"","[1]"}'],
    "timestamptz": ["2026-01-02 03:04:05.678901+02", "infinity", "0044-03-15 12:00+00 BC"],
    "timestamp": ["-infinity", "12026-01-02 03:04:05"],
    "date": ["2026-01-02", "0001-01-01 BC", "infinity"],
    "time": ["24:00"],
    "interval": ["1 year -2 days 00:00:03.5"],
    "bytea": [r"\x00ff", ""],
    "vector(2)": ["[0.1,2]"],
    "vector": ["[1]", "[1,2]"],
    "halfvec(2)": ["[0.5,2]"],
    "mood": ["glad"],
    "mood[]": ["{glad}"],
    "character(4)": ["a"],
    "character varying(4)": ["é", ""],
    "double precision": ["0.1", "-Infinity", "5e-324"],
    "smallint": ["-1"],
    "bigint": ["9223372036854775807"],
    "boolean": ["f"],
    "inet": ["10.0.0.1"],
    "bit(3)": ["101"],
}


def test_every_type_goes_back_as_it_was(run, database, tmp_path):
    database.run("CREATE EXTENSION vector; CREATE TYPE mood AS ENUM ('glad')")
    for kind, values in EVERY_TYPE.items():
        database.run(f'ALTER TABLE docs ADD "{kind}" {kind}')
        for id, value in enumerate(values, 1):
            database.run(f'UPDATE docs SET "{kind}" = %s::text::{kind} WHERE id = {id}', value)
    run()
    assert database.types("out") == database.types("docs") | {"output": "vector(2)"}
    for kind in EVERY_TYPE:
        query = f'SELECT "{kind}"::text FROM {{}} ORDER BY id'
        assert database.run(query.format("out")) == database.run(query.format("docs")), kind
    versions = database.run("SELECT xmin::text FROM out ORDER BY id")
    assert run(update=True).reused == 10
    assert database.run("SELECT xmin::text FROM out ORDER BY id") == versions

    run(output=tmp_path / "out.jsonl")
    run(output=tmp_path / "out.csv")
    run(output=(file := tmp_path / "out.parquet"))
    expected = {
        "uuid": UUID(int=10),
        "numeric(5,2)": Decimal("1.50"),
        "integer[]": [1, None],
        "bytea": b"\0\xff",
        "halfvec(2)": [0.5, 2],
        "mood": "glad",
    }
    assert pq.read_table(file, columns=list(expected)).to_pylist()[1] == expected
    assert pq.read_schema(file).field("timestamptz").type == pa.timestamp("us", "UTC")
    kept = ["uuid", "bytea", "timestamptz", "date", "text[]", "numeric(5,2)", "jsonb", "boolean"]
    run(file, table="again", keep=kept)
    for kind in kept:
        query = f'SELECT "{kind}"::text FROM {{}} ORDER BY id'
        assert database.run(query.format("again")) == database.run(query.format("docs")), kind


def test_odd_names_and_a_key_of_two_columns(run, database):
    database.run('CREATE SCHEMA "a.b"')
    query = 'SELECT id % 2 AS "x""; %s", id / 2 AS "Order", text FROM docs'
    options = {"query": query, "key": ['x"; %s', "order"], "table": '"a.b".My $1 t' + "é" * 25}
    run(**options)
    assert run(**options, update=True).reused == 10
    table = f'"a.b"."My $1 t{"é" * 25}"'
    assert database.run(f'SELECT output::text FROM {table} WHERE "Order" = 4') == [
        ("[8,16]",),
        ("[9,18]",),
    ]


def test_vectors_are_added_to_the_table_that_is_read(run, database, tmp_path):
    database.run("CREATE EXTENSION vector; ALTER TABLE docs ADD embedding vector(2)")
    database.run("ALTER TABLE docs ADD owner text NOT NULL DEFAULT 'me'")
    database.run("ALTER TABLE docs ALTER owner DROP DEFAULT")
    options = {"table": "docs", "output_column": "embedding"}
    run(**options)
    assert list(stored(database, "docs", "embedding").values()) == vectors(10)
    query = "SELECT id, text FROM docs WHERE id < 5"
    assert run(query=query, update=True, own_table=True, **options).reused == 5
    input = write_csv(tmp_path / "in.csv", [{"id": "3", "text": "row 33"}])
    assert "They were left" in run(input, keep=[], update=True, **options).notes[-1]
    assert database.run("SELECT text, embedding::text FROM docs WHERE id = 3") == [
        ("row 3", "[33,66]")
    ]
    assert database.value("SELECT count(*) FROM docs WHERE owner = 'me'") == 10


def test_a_csvs_cells_are_parsed_as_the_tables_types(run, database, tmp_path):
    database.run("CREATE TABLE out (id int PRIMARY KEY, due date, output real[])")
    (input := tmp_path / "in.csv").write_text("id,due,text\n01,2026-01-02,row 1\n2,,row 2\n")
    run(input)
    assert database.run("SELECT id, due::text, output FROM out ORDER BY id") == [
        (1, "2026-01-02", [1, 2]),
        (2, None, [2, 4]),
    ]


@pytest.mark.parametrize(
    ("columns", "why", "is_sent"),
    [
        ("id int PRIMARY KEY", "no column 'output'", False),
        ("name int PRIMARY KEY, output vector(2)", "no column 'id'", False),
        ("id int, output vector(2)", "no primary key or unique index", False),
        ("id uuid PRIMARY KEY, output vector(2)", "'id' is uuid", False),
        ("id int PRIMARY KEY, output vector(2), due date NOT NULL", "'due' is NOT NULL", False),
        ("id int PRIMARY KEY, output vector(3)", r"is vector\(3\).*has vector\(2\)", True),
        ("id int PRIMARY KEY, output text", "'output' is text", True),
        ("id int PRIMARY KEY, output vector, text varchar(2)", "too long", True),
    ],
)
def test_a_table_that_does_not_fit_is_left_as_it_was(run, cluster, database, columns, why, is_sent):
    database.run(f"CREATE EXTENSION vector; CREATE TABLE out ({columns})")
    log = cluster.log()
    with pytest.raises(InputError, match=why):
        run(params=log.params)
    assert bool(log.rows()) == is_sent
    assert database.tables() == ["docs", "out"] and not database.run("TABLE out")


def test_a_null_or_repeated_key_is_an_error(run, database, tmp_path):
    with pytest.raises(InputError, match=r"key \(id\) is null in 1 "):
        run(query="SELECT nullif(id, 4) AS id, text FROM docs", output=tmp_path / "out.csv")
    with pytest.raises(InputError, match=r"\(id\) = \(8\)"):
        run(query="SELECT least(id, 8) AS id, text FROM docs")
    input = tmp_path / "in.jsonl"
    for ids, why in [
        ([1, None], "Row 1 has no value for the key 'id'"),
        ([1, 1], r"\(id\) = \(1\)"),
        ([*range(100), 5], r"\(id\) = \(5\)"),
    ]:
        input.write_text("".join(f'{{"id": {json.dumps(id)}, "text": "row 1"}}\n' for id in ids))
        for _ in range(2):  # The second finds a table that the first has made.
            with pytest.raises(InputError, match=why):
                run(input, window=20, restart=True)


def test_columns_widen_as_a_file_is_read_and_nul_is_replaced(run, database, tmp_path):
    for name, rows in {
        "a": [{"id": n, "text": "bad" if n < 20 else f"row {n}", "n": n} for n in range(40)],
        "b": [{"id": 40, "text": "row 40 \0", "n": 0.5, "more": {"a": "\0\\u0000"}}],
    }.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = run(tmp_path, window=10, max_errors=20)
    assert "'text' has the character NUL" in " ".join(report.notes)
    assert database.run("SELECT text, n, more FROM out WHERE id > 38 ORDER BY id") == [
        ("row 39", 39, None),
        ("row 40 \ufffd", 0.5, {"a": "\ufffd\\u0000"}),
    ]
    assert list(stored(database).values()) == [None] * 20 + vectors(41)[20:]


@pytest.mark.parametrize(("kind", "huge"), [(None, 10**9), ("halfvec(2)", 40_000)])
def test_a_vector_that_pgvector_refuses_fails_only_its_row(run, database, kind, huge):
    scale = 1 if kind else 2.0**100
    if kind:
        database.run(f"CREATE EXTENSION vector; CREATE TABLE out (id int UNIQUE, output {kind})")
    database.run(f"UPDATE docs SET text = 'row {huge}' WHERE id IN (3, 9)")
    database.run("UPDATE docs SET text = '' WHERE id = 1")
    for update in (False, True):
        assert run(params={"scale": scale}, update=update, max_errors=2).failed == 2
        assert stored(database) == {
            n: None if n in (1, 3, 9) else pytest.approx([n * scale, 2 * n * scale])
            for n in range(10)
        }
        assert database.run(
            "SELECT id FROM batchwell_out__output_rows"
            " WHERE batchwell_error->>'cause' LIKE '%pgvector%' ORDER BY id"
        ) == [(3,), (9,)]


def test_the_input_is_read_only(run, database):
    database.run("CREATE SEQUENCE s")
    with pytest.raises(InputError, match="read-only"):
        run(query="SELECT id, text, nextval('s') FROM docs")


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"key": None}, "--key"),
        ({"table": None}, "--table"),
        ({"query": "TABLE docs", "from_table": "docs"}, "one of --query, --from-table"),
        ({"from_table": "nowhere"}, "does not exist"),
        ({"key": "idd"}, "Did you mean 'id'"),
        ({"query": "SELECT id, text, text FROM docs"}, "2 columns 'text'"),
        ({"table": "t" * 64}, "63 bytes"),
        ({"detach": True}, "cannot be detached"),
        ({"input": "in.csv", "output": "out.csv"}, "--key needs a postgresql:// URL"),
    ],
)
def test_mistakes_are_named(run, options, why):
    with pytest.raises(InputError, match=why):
        run(**options)


def test_a_password_is_kept_nowhere(run, cluster, database, tmp_path, monkeypatch):
    bare = database.url.replace(f":{PASSWORD}", "")
    reports = [run(), run(f"{bare}?password={PASSWORD}", tmp_path / "out.csv", from_table="docs")]
    (passwords := tmp_path / "pgpass").write_text(f"*:*:*:*:{PASSWORD}")
    passwords.chmod(0o600)
    monkeypatch.setenv("PGPASSFILE", str(passwords))
    monkeypatch.setenv("PGDATABASE", bare.rpartition("/")[2])
    url = bare.rpartition("/")[0].replace("postgresql:", "postgres:")
    assert run(url, tmp_path / "other.csv", from_table="docs").done == 10
    kept = [reports, cluster.client.jobs(), (tmp_path / "out.csv.manifest.json").read_text()]
    assert PASSWORD not in str([*kept, database.run("TABLE batchwell_out__output_job")])

    where = bare.partition("@")[2]
    closed = f"{LOOPBACK}:{free_port()}/db"
    for odd in ["", "@", "/", "?", "#", "%", "%zz", " ", "&", "=", ":", "?a=", "@x/", "&a=b"]:
        secret = f"hush{odd}hush"
        for url in (f"postgresql://me:{secret}@{where}", f"{bare}?password={secret}"):
            with pytest.raises(InputError) as raised:
                run(url, tmp_path / "no.csv", from_table="docs")
            assert "hush" not in f"{raised.value} {raised.value.__cause__} {places.shown(url)}"
    with pytest.raises(StorageError, match=f"Cannot connect to postgresql://me@{closed}"):
        run(f"postgresql://me:hush@{closed}", tmp_path / "no.csv", from_table="docs")
    assert "hush" not in str(cluster.client.jobs())


def test_a_role_without_privileges_is_refused_before_any_work(run, cluster, database):
    with psycopg.connect(database.url) as admin:
        admin.execute("CREATE ROLE reader LOGIN PASSWORD 'p@/ %'; GRANT SELECT ON docs TO reader")
    url, log = database.url.replace(f"postgres:{PASSWORD}", "reader:p%40%2F%20%25"), cluster.log()
    with pytest.raises(InputError, match="permission denied"):
        run(url, url, from_table="docs", table="out", params=log.params)
    assert not log.rows()
