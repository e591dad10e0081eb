"""Imports an etcd in three steps: it reads, it checks, and only then does it write.

1. Everything is read at one revision into a spool on disk. From then on, etcd may compact its history or die.
2. The spool is compared with the cluster's keys, leases and quota. Up to here, a failure has changed nothing.
3. The cluster's revision is advanced, and the leases and keys are written. The leases' TTLs start after the last key.

The cluster keeps no record of an import that is under way. A key that is the same on both sides is no conflict, so an
interrupted import is completed by running it again.
"""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from statemachine.client.etcd.source import Source
from statemachine.client.etcd.spool import Spool, batches
from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict, Denied, Error, Invalid, NotFound, OutcomeUnknown, TooLarge
from statemachine.model.kv import imports, keys, leases, store as kv
from statemachine.model.kv.imports import EtcdImport, ImportedKey
from statemachine.model.kv.keys import Range
from statemachine.model.texts import quoted
from statemachine.protocol.etcd import Message
from statemachine.runtime.concurrency import off_loop

T = TypeVar("T")

_LISTED_AT_ONCE, _FETCHED_AT_ONCE = 2048, 32
"""How many keys are listed at a time, and how many of their values are fetched at a time.

etcd limits an answer only by its number of keys, so the values come in small ranges. It counts the whole rest of the
range for each page, so the pages are large.
"""
_LEASES_AT_ONCE = 32
_MARGIN = 1_000_000
"""How far the cluster's revision passes etcd's, to cover what clients see there between the import and their move."""
_ROW_OVERHEAD = 30
"""A lower bound for the bytes of the quota that an imported key takes besides its name and value."""


class Importer:
    """One import of the keys under a prefix."""

    def __init__(
        self,
        caller: Caller,
        source: Source,
        prefix: bytes,
        overwrite: bool,
        on_progress: Callable[[str, int, int], object],
    ) -> None:
        self._caller, self._source, self._prefix = caller.without_request_id(), source, prefix
        self._overwrite, self._on_progress = overwrite, on_progress
        self._span = keys.under(prefix)
        self._spool = Spool()
        self._source_id = self._latest = 0
        """etcd's cluster ID, and the latest revision that it has reported."""

    async def run(self) -> EtcdImport:
        count = 0
        with contextlib.closing(self._spool):
            try:
                await self._caller.read(imports.room)  # A caller who may not import is refused before etcd is read.
                revision = await self._read()
                count, size, expired = await _on_spool(self._spool.totals)
                if self._prefix and not count + expired:
                    raise NotFound(f"{self._source.name} has no key under {_shown(self._prefix)}")
                await self._check(size + count * _ROW_OVERHEAD)
                await self._caller.call(imports.advance_revision, self._latest + _MARGIN)
            except OutcomeUnknown as error:
                raise _incomplete(0, count, error) from None
            except Error as error:
                error.args = (f"{error}\nNothing was changed.",)
                raise
            lease_count, deleted = await self._write(count)
        return EtcdImport(count, lease_count, deleted, expired, revision)

    async def _read(self) -> int:
        """Fill the spool, and return the revision at which etcd was read.

        etcd keeps no history of leases. So they are read both before the revision is chosen and just after, and not as
        their keys come up, by when a short one may have ended.
        """
        await self._read_leases(await self._list_leases())
        start, end = self._span.start or b"\0", self._span.end or b"\0"
        first = await self._source.range(key=start, range_end=end, count_only=True)
        self._source_id, self._latest = first.header.cluster_id or 1, first.header.revision
        await self._read_leases(lease_ids := await self._list_leases())
        if not self._prefix:
            await _on_spool(self._spool.want_leases, lease_ids)
        read, done, more = partial(self._source.range, revision=first.header.revision), 0, True
        self._on_progress("reading", 0, first.count)
        while more:
            page = await read(key=start, range_end=end, keys_only=True, limit=_LISTED_AT_ONCE)
            await self._read_leases({each.lease for each in page.kvs} - {0})
            for names in batches((each.key for each in page.kvs), _FETCHED_AT_ONCE):
                found = await read(key=names[0], range_end=(start := names[-1] + b"\0"))
                await _on_spool(self._spool.add_keys, map(_checked, found.kvs))
                self._latest = max(self._latest, found.header.revision)
                self._on_progress("reading", done := done + len(found.kvs), first.count)
                del found  # Two answers need not be in memory together.
            more = page.more and page.kvs
        if done != first.count:
            raise Invalid(f"{self._source.name} counted {first.count:,} keys, and then sent {done:,}")
        return int(first.header.revision)

    async def _list_leases(self) -> list[int]:
        try:
            return await self._source.lease_ids()
        except Denied:
            if not self._prefix:
                raise
            return []  # A user who may read only the prefix can still ask about the leases of its keys.

    async def _read_leases(self, lease_ids: Iterable[int]) -> None:
        for batch in batches(await _on_spool(self._spool.unknown_leases, lease_ids), _LEASES_AT_ONCE):
            ttls = await asyncio.gather(*map(self._source.granted_ttl, batch), return_exceptions=True)
            if failure := next((each for each in ttls if isinstance(each, BaseException)), None):
                raise failure
            await _on_spool(self._spool.add_leases, zip(batch, ttls, strict=True))

    async def _check(self, size: int) -> None:
        """Raise unless the spool can be written, given its size. Note the earlier imports' keys that etcd lacks now."""
        async for batch in _each(self._spool.lease_batches()):
            await self._caller.read(imports.check_leases, batch)
        span, conflicts, example = self._span, 0, ""
        while page := await self._caller.read(imports.present_keys, span):
            stale = []
            for present, digest in zip(page, await _on_spool(self._spool.digests_of, page), strict=True):
                if digest is None and present.imported_from != self._source_id:
                    continue
                size -= present.size + _ROW_OVERHEAD
                if digest is None:
                    stale.append(present.key)
                if digest != present.digest:
                    cause = (
                        "has another value or lease in etcd" if digest else "was imported, and etcd no longer has it"
                    )
                    conflicts, example = conflicts + 1, example or f"{_shown(present.key)} {cause}"
            await _on_spool(self._spool.add_stale, stale)
            span = Range(page[-1].key + b"\0", span.end)
        if conflicts and not self._overwrite:
            raise Conflict(
                f"the import would replace or delete {conflicts:,} of the cluster's keys. For example, {example}.\n"
                "To allow that, use --overwrite.",
                code="import_conflict",
            )
        if size > (room := max(0, await self._caller.read(imports.room))):
            raise TooLarge(
                f"the keys need at least {size:,} more bytes, and the cluster's quota leaves {room:,}.\n"
                "Raise it with `raftctl config set quota`.",
                code="quota_exceeded",
            )

    async def _write(self, total: int) -> tuple[int, int]:
        """Write the spool to the cluster. Return the numbers of leases that were copied and keys that were deleted."""
        call, done, lease_count, deleted = self._caller.call, 0, 0, 0
        try:
            async for ttls in _each(self._spool.lease_batches()):
                await call(imports.hold_leases, ttls)
            async for stale in _each(self._spool.stale_batches()):
                deleted += await call(imports.delete_keys, self._source_id, stale)
            async for batch in _each(self._spool.key_batches()):
                await call(imports.put_keys, self._source_id, batch, self._overwrite)
                self._on_progress("writing", done := done + len(batch), total)
            async for ttls in _each(self._spool.lease_batches()):
                lease_ids = tuple(lease_id for lease_id, _ in ttls)
                if 0 in (renewed := await call(leases.renew, lease_ids)):
                    raise Conflict(f"the lease {lease_ids[renewed.index(0)]:x} ended here, and its keys went with it")
                lease_count += len(ttls)
        except Error as error:
            raise _incomplete(done, total, error) from None
        return lease_count, deleted


def _incomplete(done: int, total: int, cause: Error) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"{done:,} of the {total:,} keys were imported, and then: {cause}\nRun the import again to complete it."
    )


def _checked(found: Message) -> ImportedKey:
    try:
        keys.check(key := found.key)
        kv.check_value(value := found.value)
    except TooLarge as error:
        raise TooLarge(
            f"cannot import {_shown(found.key)}: {error}.\nDelete it in etcd, or import only the other prefixes."
        ) from None
    return ImportedKey(key, value, found.lease, found.create_revision, found.version)


def _shown(key: bytes) -> str:
    return quoted(keys.as_text(key), 200)


async def _on_spool(method: Callable[..., T], *args: object) -> T:
    try:
        return await off_loop(method, *args)
    except sqlite3.OperationalError as error:
        raise Invalid(
            f"cannot keep a temporary copy of etcd's keys: {error}.\nSet TMPDIR to a folder that has room for them."
        ) from None


async def _each(spooled: Iterator[T]) -> AsyncIterator[T]:
    while (batch := await _on_spool(next, spooled, None)) is not None:
        yield batch
