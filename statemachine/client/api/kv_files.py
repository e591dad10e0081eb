"""The files of `kv export` and `kv import`: JSON Lines, with a header and then one key on each line.

A key or a value that is UTF-8 with no unusual control character is written as text, so that people can
read and edit the file. Any other is in base64, under a name of its own. The header's count of keys shows whether a
file has been cut short.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec

from statemachine.client.api.base import check_writable, cursor_pages
from statemachine.client.jobspec import text_files
from statemachine.client.rpc.client import Caller
from statemachine.kernel import SECOND
from statemachine.kernel.errors import Error, Invalid, OutcomeUnknown, TooLarge, Unavailable
from statemachine.model.kv import keys, leases, store as kv, transactions
from statemachine.model.kv.ranges import KeyValue
from statemachine.model.kv.transactions import Put, Txn
from statemachine.protocol.requests.store import NextKeyValues, ScanRange
from statemachine.runtime import files
from statemachine.runtime.concurrency import off_loop

FORMAT = 1
MAX_BYTES = 2**30
_BATCH_KEYS, _BATCH_BYTES = 500, 2 * 2**20
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
"""The characters that JSON would make six times as long."""


class _Header(msgspec.Struct):
    format: Literal["raftctl-kv"]
    version: int
    keys: int | None = None


class _Line(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    key: str | None = None
    key_base64: bytes | None = None
    value: str | None = None
    value_base64: bytes | None = None
    ttl: Annotated[float, msgspec.Meta(ge=1, le=leases.MAX_KEY_TTL // SECOND)] | None = None


_decode_line = msgspec.json.Decoder(_Line).decode


async def export(caller: Caller, prefix: bytes, target: text_files.Source) -> int:
    """Write the keys under a prefix as they are at one revision, and return their number.

    A key that belongs to a session is left out, because it stands for a process that is alive.
    """
    kept = [entry for entry in await _read_all(caller, prefix) if not entry.has_session]

    def write() -> None:
        with _opened(target) as file:
            file.write(msgspec.json.encode(_Header("raftctl-kv", FORMAT, len(kept))) + b"\n")
            file.writelines(msgspec.json.encode(_line_for(entry)) + b"\n" for entry in kept)

    await off_loop(write)
    return len(kept)


async def _read_all(caller: Caller, prefix: bytes) -> list[KeyValue]:
    entries: list[KeyValue] = []
    scan = await caller.cursor(ScanRange(keys.under(prefix), with_time_left=True))
    async with contextlib.aclosing(cursor_pages(caller, scan, NextKeyValues)) as pages:
        async for page in pages:
            entries += page.entries
            if not page.more:
                return entries
    raise Unavailable("the connection to the node was lost while reading the keys")


def _line_for(entry: KeyValue) -> _Line:
    line = _Line(ttl=max(1, math.ceil(min(entry.time_left, leases.MAX_KEY_TTL) / SECOND)) if entry.lease else None)
    line.key, line.key_base64 = _text_or_bytes(entry.key)
    line.value, line.value_base64 = _text_or_bytes(entry.value)
    return line


def _text_or_bytes(data: bytes) -> tuple[str | None, bytes | None]:
    text = keys.as_stored(data)
    return (text, None) if isinstance(text, str) and not _CONTROL.search(data) else (None, data)


@contextlib.contextmanager
def _opened(target: text_files.Source) -> Iterator[BinaryIO]:
    """Yield the file to write. A path gets its new content only once that is complete."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    try:
        with files.replacing(Path(target)) as file:
            yield file
    except OSError as error:
        raise Invalid(f"cannot write {os.fspath(target)}: {error.strerror}") from None


async def import_keys(caller: Caller, source: text_files.Source) -> int:
    """Check a whole file, then put its keys in batches, and return their number."""
    puts, done = await off_loop(lambda: parse(*text_files.read_text(source, MAX_BYTES))), 0
    await check_writable(caller, (put.key for put in puts))
    for batch in _batches(puts):
        try:
            await caller.without_request_id().call(transactions.run, Txn(success=batch), None)
        except Error as error:
            if not done:
                raise
            raise OutcomeUnknown(
                f"{done:,} of the {len(puts):,} keys were imported, and then: {error}\nThe import can be repeated."
            ) from None
        done += len(batch)
    return done


def parse(name: str, text: str) -> list[Put]:
    """Return the puts that a file stands for, or raise an error that names the first bad line."""
    header: _Header | None = None
    puts: list[Put] = []
    seen: dict[bytes, int] = {}
    for number, line in enumerate(text_files.lines(text), 1):
        if not line.strip():
            continue
        try:
            if header is None and not puts and (header := _header_in(line)):
                continue
            puts.append(put := _put_for(_decode_line(line)))
            if seen.setdefault(put.key, number) != number:
                raise Invalid(f"it repeats the key of line {seen[put.key]}")
        except (msgspec.DecodeError, RecursionError, Invalid, TooLarge) as error:
            raise Invalid(f"{name}, line {number}: {str(error).replace('`$.', '`')}", code="bad_export") from None
    if not (header or puts):
        raise Invalid(f"{name} is empty", code="bad_export")
    if header and header.keys not in (None, len(puts)):
        raise Invalid(
            f"{name} has {len(puts):,} keys, and its header line says {header.keys:,}, so it may have been cut short.\n"
            "If you have added or removed keys, delete the header line.",
            code="bad_export",
        )
    return puts


def _header_in(line: str) -> _Header | None:
    if "format" not in msgspec.json.decode(line, type=dict[str, msgspec.Raw]):
        return None
    header = msgspec.json.decode(line, type=_Header)
    if header.version != FORMAT:
        raise Invalid(f"the file has format {header.version}, and this release reads {FORMAT}. Upgrade raftctl")
    return header


def _put_for(line: _Line) -> Put:
    key, value = _either("key", line.key, line.key_base64), _either("value", line.value, line.value_base64)
    keys.check(key)
    kv.check_value(value)
    return Put(key, value, ttl=None if line.ttl is None else round(line.ttl * SECOND))


def _either(field: str, text: str | None, data: bytes | None) -> bytes:
    if (text is None) == (data is None):
        raise Invalid(f"a line takes exactly one of `{field}` and `{field}_base64`")
    return (data or b"") if text is None else text.encode()


def _batches(puts: Iterable[Put]) -> Iterator[tuple[Put, ...]]:
    batch: list[Put] = []
    size = 0
    for put in puts:
        batch.append(put)
        size += len(put.key) + len(put.value)
        if len(batch) == _BATCH_KEYS or size >= _BATCH_BYTES:
            yield tuple(batch)
            batch, size = [], 0
    if batch:
        yield tuple(batch)
