"""`kv`: keys and values."""

import os
import sys
import time
from typing import Any

import click
import msgspec
from msgspec.structs import asdict

import statemachine as sm
from raftctl.cli.support import names, printing, values
from raftctl.cli.support.invocation import Group, Invocation, StoringCommand
from raftctl.cli.support.progress import ProgressBar
from statemachine.model.kv import keys
from statemachine.model.kv.store import MAX_VALUE

_DRAW_INTERVAL = 0.1
_MAX_PASSWORD_FILE = 2**16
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
@click.argument("file", type=values.PATH, required=False)
@click.option("--from-etcd", "url", metavar="URL", help="Copy the keys and leases of this running etcd instead.")
@click.option("--prefix", type=names.KEY, help="Copy only etcd's keys with this prefix, and their leases.")
@click.option("--overwrite", is_flag=True, help="Replace keys that differ, and delete imported ones that etcd lacks.")
@click.option("--cacert", type=values.PATH, metavar="FILE", help="The CA of etcd's certificate. Also ETCDCTL_CACERT.")
@click.option("--cert", type=values.PATH, metavar="FILE", help="A client certificate for etcd. Also ETCDCTL_CERT.")
@click.option("--key", type=values.PATH, metavar="FILE", help="That certificate's key. Also ETCDCTL_KEY.")
@click.option("--user", metavar="NAME", help="A user of etcd. Also ETCDCTL_USER.")
@click.option(
    "--password-file",
    type=values.PATH,
    metavar="FILE",
    help="The file with that user's password, or - for stdin. By default ETCDCTL_PASSWORD, or else a prompt.",
)
def import_keys(invocation: Invocation, file: str | None, url: str | None, **for_etcd: Any) -> None:
    """Put the keys of a file that `kv export` printed, or of a running etcd.

    A FILE of - reads stdin. A bad file changes nothing.

    --from-etcd needs an admin. It moves this cluster's revision past etcd's, and drops the history before that.
    """
    from statemachine.client.api.kv_files import MAX_BYTES

    if url is not None and file is None:
        _import_from_etcd(invocation, url, **for_etcd)
    elif file is None or url is not None or any(for_etcd.values()):
        raise click.UsageError("give either a FILE, or --from-etcd URL with its options.")
    else:
        count = invocation.cluster.kv.import_from(values.path_or_stdin(file, MAX_BYTES))
        invocation.show_message({"imported": count}, f"Imported {printing.counted(count, 'key')}.")


def _import_from_etcd(
    invocation: Invocation,
    url: str,
    prefix: str | None,
    overwrite: bool,
    user: str | None,
    password_file: str | None,
    **tls_files: str | None,
) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would also log each error that is reported here.
    if url.strip().lower().startswith("https:"):
        tls_files = {name: path or os.environ.get(f"ETCDCTL_{name.upper()}") for name, path in tls_files.items()}
    user, password = _etcd_login(user, password_file)
    bar, next_draw = ProgressBar(), 0.0

    def on_progress(step: str, done: int, total: int) -> None:
        nonlocal next_draw
        if done == total or time.monotonic() >= next_draw:
            bar.draw(step, done, total, f"{done:,}/{total:,} keys")
            next_draw = time.monotonic() + _DRAW_INTERVAL

    try:
        done = invocation.cluster.kv.import_from_etcd(
            url, prefix or "", **tls_files, user=user, password=password, overwrite=overwrite, on_progress=on_progress
        )
    except KeyboardInterrupt:
        bar.say("The import may be incomplete. Run it again to complete it.")
        raise
    finally:
        bar.clear()
    lines = [
        f"Imported {printing.counted(done.imported, 'key')} and {printing.counted(done.leases, 'lease')}, "
        f"as etcd had them at its revision {done.source_revision}."
    ]
    if done.deleted:
        lines.append(f"Deleted {printing.counted(done.deleted, 'key')} that etcd no longer has.")
    if done.expired:
        lines.append(f"Left out {printing.counted(done.expired, 'key')} whose lease had just ended in etcd.")
    invocation.show_message(done, "\n".join(lines))


def _etcd_login(user: str | None, password_file: str | None) -> tuple[str | None, str | None]:
    """Return etcd's user and password. As for etcdctl, ETCDCTL_USER may hold both, with a colon between them."""
    if user and ":" in user:
        raise click.UsageError("--user takes only a name, since other users can see a command line. See --help.")
    password = os.environ.get("ETCDCTL_PASSWORD")
    if not user:
        user = os.environ.get("ETCDCTL_USER", "")
        if not password:
            user, _, password = user.partition(":")
    if password_file:
        return user, _read_password(password_file)
    if user and not password:
        if not sys.stdin.isatty():
            raise click.UsageError("give the password of etcd's user with --password-file, or in ETCDCTL_PASSWORD.")
        password = click.prompt("Password", hide_input=True, err=True)
    return (user, password) if user else (None, None)


def _read_password(path: str) -> str:
    """Return the one line of a password's file. An error omits the path, which may be the password by mistake."""
    from statemachine.client.jobspec import text_files

    try:
        with click.open_file(path, "rb") as file:
            text = text_files.decode(file.read(_MAX_PASSWORD_FILE), "the password's file")
    except OSError as error:
        raise sm.Invalid(f"cannot read the password's file: {error.strerror}") from None
    if len(lines := [line for line in text_files.lines(text) if line.strip()]) != 1:
        raise sm.Invalid("the password's file must hold one line")
    return lines[0]


def key_document(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | keys.as_document(fields["key"])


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
