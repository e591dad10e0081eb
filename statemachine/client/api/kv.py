"""`cluster.kv`: keys and values."""

import asyncio
import builtins
import contextlib
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Any

from statemachine.client.api.base import Api
from statemachine.client.api.mirror import Mirror
from statemachine.client.api.sessions import BaseHeld, BaseSession, grant_of, session_id
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import FellBehind, Invalid, OutcomeUnknown, Unavailable
from statemachine.model.kv import store as kv
from statemachine.model.kv.store import Entry
from statemachine.protocol.requests import store as store_requests
from statemachine.protocol.rpc import ask
from statemachine.protocol.types import Change

_POLL_TIMEOUT = 2.0
_SCAN_TRIES = 3


class AsyncKv(Api):
    """Reads, writes and watches the cluster's keys."""

    async def put(
        self,
        key: str,
        value: bytes | str,
        *,
        if_revision: int | None = None,
        if_held: BaseHeld[Any] | None = None,
        session: BaseSession[Any] | None = None,
    ) -> int:
        """Set a key, and return the new revision.

        `if_revision` (0 means absent) and `if_held` make the write conditional. With `session`, the key is deleted when
        that session ends.
        """
        data = _as_bytes(key, value)
        return await self._caller.call(kv.put, key, data, if_revision, grant_of(if_held), session_id(session))

    async def get(self, key: str, *, stale: bool = False) -> Entry | None:
        """Return a key's entry, or None. With `stale`, the read needs no quorum, but may be out of date."""
        return await (self._caller.read_stale(kv.get, key) if stale else self._caller.read(kv.get, key))

    async def delete(self, key: str, *, if_revision: int | None = None, if_held: BaseHeld[Any] | None = None) -> bool:
        """Remove a key, and return whether it was there."""
        return await self._caller.call(kv.delete, key, if_revision, grant_of(if_held))

    async def transact(
        self,
        writes: Mapping[str, bytes | str | None],
        *,
        if_revisions: Mapping[str, int] | None = None,
        if_held: BaseHeld[Any] | None = None,
    ) -> dict[str, int]:
        """Apply all of `writes` or none, and return the revision of each key that was set. None deletes a key."""
        if not isinstance(writes, Mapping) or not isinstance(if_revisions, Mapping | None):
            raise Invalid("a transaction takes its writes and its conditions as mappings")
        pairs = tuple((key, None if value is None else _as_bytes(key, value)) for key, value in writes.items())
        return dict(await self._caller.call(kv.transact, pairs, tuple((if_revisions or {}).items()), grant_of(if_held)))

    async def list(
        self, prefix: str = "", *, after: str | None = None, limit: int | None = None
    ) -> builtins.list[Entry]:
        """Return the entries under `prefix` at one revision, in key order. To page, pass `limit` and `after`."""
        _check_prefix("" if after is None else after)
        if not (limit is None or (isinstance(limit, int) and limit > 0)):
            raise Invalid("`limit` takes a number above zero")
        return (await self._scan(prefix, "" if after is None else after + "\0", limit))[0]

    async def watch(self, prefix: str = "", *, after_revision: int | None = None) -> AsyncGenerator[Change, None]:
        """Yield the entries under `prefix`, then every change, in revision order, through elections and outages.

        With `after_revision`, yield only the later changes. Raises `FellBehind` if some of them are no longer kept.
        """
        if after_revision is None:
            entries, after_revision = await retry(partial(self._scan, prefix))
            for entry in sorted(entries, key=lambda entry: entry.revision):
                yield Change(entry.key, entry.value, entry.revision)
            del entries
        async for page in self._pages(prefix, after_revision):
            for change in page.changes:
                yield change

    async def mirror(self, prefix: str = "") -> Mirror:
        """Load the keys under `prefix`, and return a read-only mapping of them that stays up to date."""
        mirror = Mirror(partial(self._keep_updated, prefix), self._caller)
        await mirror._start()
        return mirror

    async def _keep_updated(self, prefix: str, mirror: Mirror) -> None:
        """Load a mirror, and keep it up to date. Only the first load can fail: later outages are waited out."""
        entries, revision = await self._scan(prefix)
        while True:
            mirror._replace({entry.key: entry.value for entry in entries}, revision)
            pending: dict[str, bytes | None] = {}
            with contextlib.suppress(FellBehind):
                async for page in self._pages(prefix, revision):
                    pending.update((change.key, change.value) for change in page.changes)
                    if not page.more:  # An earlier page may end in the middle of a transaction.
                        mirror._update(pending, page.through)
                        pending = {}
            entries, revision = await retry(partial(self._scan, prefix))

    async def _pages(self, prefix: str, after: int) -> AsyncGenerator[store_requests.Changes, None]:
        _check_prefix(prefix)
        if not isinstance(after, int) or not 0 <= after < 2**63:
            raise Invalid("`after_revision` takes a revision")
        timeout = min(_POLL_TIMEOUT, self._caller.timeout / 2)
        while True:
            page = await retry(partial(self._caller.request, store_requests.NextChanges(prefix, after, timeout)))
            after = page.through
            yield page

    async def _scan(self, prefix: str, start: str = "", limit: int | None = None) -> tuple[builtins.list[Entry], int]:
        """Return the entries under `prefix` from the key `start` on, and the revision at which they were read."""
        _check_prefix(prefix)
        for _ in range(_SCAN_TRIES):
            entries: builtins.list[Entry] = []
            scan = await self._caller.cursor(store_requests.Scan(prefix, start))
            with scan as (channel, cursor), contextlib.suppress(Unavailable, OutcomeUnknown, TimeoutError):
                while True:
                    async with asyncio.timeout(self._caller.timeout):
                        page = await ask(channel, store_requests.NextEntries(cursor))
                    entries += page.entries
                    if not page.more or (limit and len(entries) >= limit):
                        return entries[:limit], page.revision
        raise Unavailable("the connection to the node was lost repeatedly while listing keys")


def _check_prefix(prefix: str) -> None:
    if not isinstance(prefix, str):
        raise Invalid("a prefix or a key must be text")
    kv.check_limits(prefix or "/")


def _as_bytes(key: str, value: bytes | str) -> bytes:
    try:
        data = value.encode() if isinstance(value, str) else value
    except UnicodeEncodeError as error:
        raise Invalid(f"the value is not valid text: {error.reason}") from None
    if isinstance(key, str) and isinstance(data, bytes):  # Other types are refused when the call is packed.
        kv.check_limits(key, data)
    return data
