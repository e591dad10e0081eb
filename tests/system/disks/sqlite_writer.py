"""A service that commits rows to SQLite, and notes each in a file elsewhere once it is committed."""

import os
import sqlite3
import sys
import time

variable, receipts = sys.argv[1:]
node = os.environ["RAFTCTL_NODE"]
database = sqlite3.connect(os.path.join(os.environ[variable], "books.db"), isolation_level=None)
database.execute("PRAGMA journal_mode = WAL")
database.execute("PRAGMA synchronous = FULL")
database.execute("CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY, value TEXT)")
with open(receipts, "a", buffering=1) as file:
    while True:
        value = f"{node}-{os.urandom(100).hex()}"
        database.execute("INSERT INTO rows (value) VALUES (?)", [value])
        file.write(f"{value}\n")
        time.sleep(0.001)
