"""Postgres as a job's input and output. Only this package imports psycopg, which is an extra."""
