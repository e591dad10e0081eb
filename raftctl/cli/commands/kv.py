"""`kv`: keys and values."""

import base64
import os
import sys
from typing import Any

import click
import msgspec
from msgspec.structs import asdict

import statemachine as sm
from raftctl.cli.support import names, printing, values
from raftctl.cli.support.invocation import Group, Invocation, StoringCommand
from statemachine.model.kv import keys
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
@click.option("--ttl", type=values.DURATION, help="Delete the key after this long, up to a year.")
def put(invocation: Invocation, key: str, value: str, if_revision: int | None, ttl: float | None) -> None:
    """Set KEY to VALUE. A VALUE of - reads stdin."""
    data = sys.stdin.buffer.read(MAX_VALUE + 1) if value == "-" else os.fsencode(value)
    revision = invocation.cluster.kv.put(key, data, if_revision=if_revision, ttl=ttl)
    invocation.show(key_document({"key": key, "revision": revision}), lambda: None)


@kv.command()
@click.argument("key", type=names.KEY)
@click.option("--stale", is_flag=True, help="Read this node's copy. It needs no quorum, and may be out of date.")
@click.option("--revision", type=_REVISION, help="Print the value that KEY had at this revision.")
def get(invocation: Invocation, key: str, stale: bool, revision: int | None) -> None:
    """Print the value of KEY, as it was stored. In JSON it is base64."""
    entry = invocation.cluster.kv.get(key, stale=stale, revision=revision)
    if entry is None:
        raise _absent(key)
    invocation.show(key_document(asdict(entry)), lambda: _print_value(entry.value))


@kv.command("ls")
@click.argument("prefix", type=names.KEY, default="")
def list_keys(invocation: Invocation, prefix: str) -> None:
    """List the keys that start with PREFIX."""
    entries = invocation.cluster.kv.list(prefix, keys_only=not invocation.wants_json)
    documents = [key_document(asdict(entry)) for entry in entries if invocation.wants_json]
    invocation.show(documents, lambda: sys.stdout.writelines(f"{printing.escaped(entry.key)}\n" for entry in entries))


@kv.command("rm")
@click.argument("key", type=names.KEY)
@_if_revision
@click.option("--prefix", is_flag=True, help="Delete every key that starts with KEY.")
def remove(invocation: Invocation, key: str, if_revision: int | None, prefix: bool) -> None:
    """Delete KEY."""
    if prefix:
        if not key or if_revision is not None:
            raise click.UsageError("--prefix needs a prefix that is not empty, and cannot go with --if-revision.")
        count = invocation.cluster.kv.delete_prefix(key)
        invocation.show_message(
            key_document({"key": key, "deleted": count}), f"Deleted {printing.counted(count, 'key')}."
        )
        return
    if not invocation.cluster.kv.delete(key, if_revision=if_revision):
        raise _absent(key)
    invocation.show(key_document({"key": key}), lambda: None)


@kv.command()
@click.argument("prefix", type=names.KEY, default="")
@click.option("--after-revision", type=_REVISION, help="Print only the changes since N.")
def watch(invocation: Invocation, prefix: str, after_revision: int | None) -> None:
    """Print what is under PREFIX, then every change, one to a line, until interrupted."""
    for change in invocation.cluster.kv.watch(prefix, after_revision=after_revision):
        fields = {"key": change.key, "value": change.value, "revision": change.revision}
        print(
            msgspec.json.encode(key_document(fields)).decode() if invocation.wants_json else _line(change),
            flush=True,
        )


@kv.command()
@click.argument("prefix", type=names.KEY, default="")
def export(invocation: Invocation, prefix: str) -> None:
    """Print the keys that start with PREFIX as JSON Lines, for `kv import`. Keys of sessions are left out."""
    invocation.cluster.kv.export_to(sys.stdout.buffer, prefix)


@kv.command("import")
@click.argument("file", type=values.PATH)
def import_keys(invocation: Invocation, file: str) -> None:
    """Put the keys of a file that `kv export` printed. A FILE of - reads stdin. A bad file changes nothing."""
    from statemachine.client.api.kv_files import MAX_BYTES

    count = invocation.cluster.kv.import_from(values.path_or_stdin(file, MAX_BYTES))
    invocation.show_message({"imported": count}, f"Imported {printing.counted(count, 'key')}.")


def key_document(fields: dict[str, Any]) -> dict[str, Any]:
    """Prepare a document with a `key` for JSON. A key that is not UTF-8 is escaped, and is exact in `key_base64`."""
    if isinstance(key := keys.as_stored(keys.as_bytes(fields["key"])), str):
        return fields
    return fields | {"key": key.decode(errors="backslashreplace"), "key_base64": base64.b64encode(key).decode()}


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
