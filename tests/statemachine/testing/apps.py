"""Apps for testing `LocalCluster`. They are module globals, so that another process can import them."""

import datetime
import random
import time
import uuid

import statemachine as sm


class Note(sm.Record):
    text: str


app = sm.App("notes")
notes = app.table("notes", Note)
_SOURCES = {
    "time": lambda: time.time(),
    "today": lambda: datetime.date.today(),
    "now": lambda: datetime.datetime.now(),
    "random": lambda: random.randrange(1, 3),
    "strftime": lambda: time.strftime("%Y"),
    "unseeded": lambda: random.Random().randrange(1, 2),
    "uuid": lambda: uuid.uuid4(),
}


@app.command
def write(tx: sm.Transaction, key: str, text: str) -> None:
    tx.put(notes, key, Note(text))


@app.command
def write_from(tx: sm.Transaction, source: str) -> None:
    write(tx, "k", str(_SOURCES[source]()))


@app.command
def write_soundly(tx: sm.Transaction, words: list[str], seed: int) -> None:
    when = datetime.datetime.fromtimestamp(tx.now, datetime.UTC)
    write(tx, "k", f"{when} {random.Random(seed).random()} {sorted(set(words))}")


@app.command
def write_in_set_order(tx: sm.Transaction, words: list[str]) -> None:
    write(tx, "k", " ".join(set(words)))


@app.command
def change_in_place(tx: sm.Transaction, key: str) -> None:
    tx.get(notes, key).text = "changed"
