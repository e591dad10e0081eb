"""A counter that checks fencing tokens, so that a lock holder that froze and resumed too late cannot change it:

python fenced_writer.py counter.db
"""

import contextlib
import sqlite3
import sys

import statemachine as sm


class Stale(Exception):
    """The token is out of date, because a later lock holder has already used the counter."""


class Counter:
    """A counter in SQLite. Every read and write must pass a token that is at least as large as any earlier token."""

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
