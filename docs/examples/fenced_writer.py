"""A lock alone can't stop a holder that froze and woke up late. A resource that checks tokens can:

python fenced_writer.py counter.db
"""

import contextlib
import sqlite3
import sys

import statemachine as sm


class Stale(Exception):
    """A later holder has used the resource."""


class Counter:
    """Every use, reads too, must show a token at least as large as any before."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS value, 0 AS token")

    def read(self, token: int) -> int:
        return self._use(token, None)

    def write(self, token: int, value: int) -> None:
        self._use(token, value)

    def _use(self, token: int, value: int | None) -> int:
        update = "UPDATE counter SET token = :token, value = coalesce(:value, value) WHERE token <= :token"
        with self._database as database:
            if not database.execute(update, {"token": token, "value": value}).rowcount:
                raise Stale(f"token {token} has been overtaken")
            return int(database.execute("SELECT value FROM counter").fetchone()[0])


def main(path: str) -> None:
    with sm.connect() as cluster, contextlib.closing(sqlite3.connect(path)) as database:
        counter = Counter(database)
        with cluster.lock("counter") as held:
            value = counter.read(held.token) + 1
            counter.write(held.token, value)
    print(value)


if __name__ == "__main__":
    main(*sys.argv[1:])
