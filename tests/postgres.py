"""A database of a test's own, on a real server, and the usual job on it."""

from itertools import count

import psycopg

_DOCS = """
CREATE TABLE docs (id integer PRIMARY KEY, text text NOT NULL);
INSERT INTO docs SELECT n, 'row ' || n FROM generate_series(0, 9) n
"""

_numbers = count()


class Database:
    def __init__(self, server_url):
        name = f"test_{next(_numbers)}"
        with psycopg.connect(server_url, autocommit=True) as server:
            server.execute(f"CREATE DATABASE {name}")
        self.url = f"{server_url.rpartition('/')[0]}/{name}"
        self.connection = psycopg.connect(self.url, autocommit=True)

    def run(self, statement, *values):
        """Its rows, if it has any."""
        cursor = self.connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None

    def value(self, statement, *values):
        return self.run(statement, *values)[0][0]

    def types(self, table):
        return dict(
            self.run(
                "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute"
                " WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped",
                table,
            )
        )

    def tables(self):
        names = self.run("SELECT relname FROM pg_stat_user_tables WHERE schemaname !~ '^pg_'")
        return sorted(name for (name,) in names)

    def close(self):
        self.connection.close()


def runner(client, database):
    """Fills `docs`, and returns a `Client.run` that goes from there to `out` by default."""
    database.run(_DOCS)

    def run(input=None, output=None, **options):
        usual = {"key": "id", "column": "text"} | ({} if output else {"table": "out"})
        usual |= {} if input or "query" in options else {"from_table": "docs"}
        return client.run(input or database.url, output or database.url, **usual | options)

    return run


def stored(database, table="out", column="output"):
    return dict(database.run(f"SELECT id, {column}::real[] FROM {table} ORDER BY id"))
