"""`app`: the tables and commands of the apps that the managers run."""

import json
from itertools import islice

import click

from raftctl.cli.support import values
from raftctl.cli.support.invocation import Group, Invocation


@click.group(cls=Group)
def app() -> None:
    """Look into the managers' apps, and compact their logs."""


@app.command("tables")
def list_tables(invocation: Invocation) -> None:
    """List the tables, with their versions and the progress of any migration."""
    found = invocation.cluster.apps.tables()
    rows = [(t.name, t.version, t.storage_version, t.rows, t.unmigrated, " ".join(t.fields)) for t in found]
    invocation.show_table(found, ("NAME", "VERSION", "STORAGE-VERSION", "ROWS", "UNMIGRATED", "FIELDS"), rows)


@app.command("rows")
@click.argument("table")
@click.option("--limit", type=values.whole(1, 2**62), help="Show only this many rows.")
def list_rows(invocation: Invocation, table: str, limit: int | None) -> None:
    """List a table's rows, in order of key. It needs an admin."""
    found = list(islice(invocation.cluster.apps.rows(table), limit))
    rows = [(json.dumps(row.key, ensure_ascii=False), json.dumps(row.record, ensure_ascii=False)) for row in found]
    invocation.show_table(found, ("KEY", "RECORD"), rows)


@app.command("commands")
def list_commands(invocation: Invocation) -> None:
    """List each version of each command. One that no log needs, and that nothing calls any more, can be deleted."""
    found = invocation.cluster.apps.commands()
    rows = [
        (c.name, c.version, c.logged, " ".join(c.needed_by) or None, " ".join(c.missing_from) or None) for c in found
    ]
    invocation.show_table(found, ("NAME", "VERSION", "LOGGED", "NEEDED-BY", "MISSING-FROM"), rows)


@app.command()
def compact(invocation: Invocation) -> None:
    """Have every manager take a snapshot, and drop all earlier commands from its log."""
    index = invocation.cluster.compact()
    invocation.show_message({"index": index}, "No manager's log holds an earlier command now.")
