"""`kv`: keys and values."""

import os
import sys

import click
import msgspec

import statemachine as sm
from raftctl.cli.support import names, printing, values
from raftctl.cli.support.invocation import Group, Invocation, StoringCommand
from statemachine.model.kv.store import MAX_VALUE

_REVISION = values.whole(0, 2**63)
_if_revision = click.option("--if-revision", type=_REVISION, help="Require this revision (0: absent).")


@click.group(cls=Group)
def kv() -> None:
    """Store and read keys and values."""


@kv.command(cls=StoringCommand)
@click.argument("key", type=names.KEY)
@click.argument("value")
@_if_revision
def put(invocation: Invocation, key: str, value: str, if_revision: int | None) -> None:
    """Set KEY to VALUE. A VALUE of - reads stdin."""
    data = sys.stdin.buffer.read(MAX_VALUE + 1) if value == "-" else os.fsencode(value)
    revision = invocation.cluster.kv.put(key, data, if_revision=if_revision)
    invocation.show({"key": key, "revision": revision}, lambda: None)


@kv.command()
@click.argument("key", type=names.KEY)
@click.option("--stale", is_flag=True, help="Read this node's copy. It needs no quorum, and may be out of date.")
def get(invocation: Invocation, key: str, stale: bool) -> None:
    """Print the value of KEY, as it was stored. In JSON it is base64."""
    entry = invocation.cluster.kv.get(key, stale=stale)
    if entry is None:
        raise _absent(key)
    invocation.show(entry, lambda: _print_value(entry.value))


@kv.command("ls")
@click.argument("prefix", type=names.KEY, default="")
def list_keys(invocation: Invocation, prefix: str) -> None:
    """List the keys that start with PREFIX."""
    entries = invocation.cluster.kv.list(prefix)
    invocation.show(entries, lambda: sys.stdout.writelines(f"{printing.escaped(entry.key)}\n" for entry in entries))


@kv.command("rm")
@click.argument("key", type=names.KEY)
@_if_revision
def remove(invocation: Invocation, key: str, if_revision: int | None) -> None:
    """Delete KEY."""
    if not invocation.cluster.kv.delete(key, if_revision=if_revision):
        raise _absent(key)
    invocation.show({"key": key}, lambda: None)


@kv.command()
@click.argument("prefix", type=names.KEY, default="")
@click.option("--after-revision", type=_REVISION, help="Print only the changes since N.")
def watch(invocation: Invocation, prefix: str, after_revision: int | None) -> None:
    """Print what is under PREFIX, then every change, one to a line, until interrupted."""
    for change in invocation.cluster.kv.watch(prefix, after_revision=after_revision):
        print(msgspec.json.encode(change).decode() if invocation.wants_json else _line(change), flush=True)


def _print_value(value: bytes) -> None:
    sys.stdout.buffer.write(value)
    if value and not value.endswith(b"\n") and sys.stdout.isatty() and sys.stderr.isatty():
        sys.stdout.flush()
        printing.say("")  # End the line before the shell's prompt, on stderr, as stdout has only the stored bytes.


def _line(change: sm.Change) -> str:
    if change.value is None:
        return f"{change.revision} rm {printing.escaped(change.key)}"
    value = change.value.decode(errors="backslashreplace")
    return f"{change.revision} put {printing.escaped(change.key)} {printing.escaped(value)}"


def _absent(key: str) -> sm.NotFound:
    return sm.NotFound(f"there is no key {key!r}")
