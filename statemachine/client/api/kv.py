"""`cluster.kv`: keys and values."""

import asyncio
import builtins
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from statemachine.client.api.base import Api, cursor_pages
from statemachine.client.api.mirror import Mirror
from statemachine.client.api.sessions import BaseHeld, BaseSession, grant_of, session_id
from statemachine.client.api.watch import AsyncWatch, Watch
from statemachine.client.sync import Blocking
from statemachine.kernel import SECOND
from statemachine.kernel.errors import Conflict, Denied, Error, Invalid, OutcomeUnknown, Unavailable
from statemachine.kernel.public import public
from statemachine.model.kv import keys, ranges, store as kv, transactions
from statemachine.model.kv.keys import Range
from statemachine.model.kv.store import Entry
from statemachine.model.kv.transactions import Compare, Delete, Put, Txn
from statemachine.model.texts import quoted
from statemachine.protocol.requests import store as store_requests
from statemachine.protocol.requests.watches import CheckWatch

if TYPE_CHECKING:
    from statemachine.model.kv.imports import EtcdImport

_SCAN_TRIES = 3


@public
class AsyncKv(Api):
    """Reads, writes and watches the cluster's keys.

    A key is text. One that is not UTF-8 has a surrogate for each stray byte, as `os.fsdecode` gives. Keys are ordered
    as bytes. When a condition on keys fails, the `Conflict` has those keys' entries in `current`.
    """

    async def put(
        self,
        key: str,
        value: bytes | str,
        *,
        if_revision: int | None = None,
        if_held: BaseHeld[Any] | None = None,
        session: BaseSession[Any] | None = None,
        ttl: float | None = None,
    ) -> int:
        """Set a key, and return the new revision.

        `if_revision` (0 means absent) and `if_held` make the write conditional. With `session`, the key is deleted when
        that session ends, and with `ttl`, after that many seconds. A later put without them keeps the key for good.
        """
        data = value_bytes(value)
        if ttl is not None or not _is_plain(key):
            conditions = {} if if_revision is None else {key: if_revision}
            put = Put(key_bytes(key), data, session_id(session), ttl=None if ttl is None else _ttl(ttl))
            return (await self._run([put], conditions, {}, if_held))[0].revision
        try:
            return await self._caller.call(kv.put, key, data, if_revision, grant_of(if_held), session_id(session))
        except Conflict as conflict:
            raise await self._with_current(conflict, [key]) from None

    async def get(self, key: str, *, stale: bool = False, revision: int | None = None) -> Entry | None:
        """Return a key's entry, or None. With `stale`, the read needs no quorum, but may be out of date.

        With `revision`, return the entry as it was then, or raise `FellBehind` if that is no longer kept.
        """
        read, data = self._caller.read_stale if stale else self._caller.read, key_bytes(key)
        if revision is not None:
            found = await read(ranges.get_past, data, _revision(revision))
            return found.as_entry() if found else None
        try:
            found = await read(ranges.get, data)
        except (Invalid, Denied):  # The gateway may run release 0.1. If not, this raises the same error.
            return await read(kv.get, key)
        return found.as_entry() if found else None

    async def delete(self, key: str, *, if_revision: int | None = None, if_held: BaseHeld[Any] | None = None) -> bool:
        """Remove a key, and return whether it was there."""
        if not _is_plain(key):
            conditions = {} if if_revision is None else {key: if_revision}
            return bool((await self._run([Delete(Range(key_bytes(key)))], conditions, {}, if_held))[0].count)
        try:
            return await self._caller.call(kv.delete, key, if_revision, grant_of(if_held))
        except Conflict as conflict:
            raise await self._with_current(conflict, [key]) from None

    async def delete_prefix(self, prefix: str, *, if_held: BaseHeld[Any] | None = None) -> int:
        """Remove the keys under `prefix`, and return their number. Up to 10,000 go at once, and more go in steps."""
        span, caller, total = keys.under(key_bytes(prefix)), self._caller, 0
        while True:
            try:
                count, following = await caller.call(transactions.delete_some, span, grant_of(if_held))
            except Unavailable as error:
                if total:
                    raise OutcomeUnknown(f"{total:,} keys were removed, and then {error}") from None
                raise
            total += count
            if following is None:
                return total
            span, caller = Range(following, span.end), caller.without_request_id()

    async def increment(self, key: str, by: int = 1, *, if_held: BaseHeld[Any] | None = None) -> int:
        """Add to a key that holds a whole number in decimal, and return the sum. An absent key counts as 0."""
        return await self._caller.call(transactions.increment, key_bytes(key), by, grant_of(if_held))

    async def transact(
        self,
        writes: Mapping[str, bytes | str | None],
        *,
        if_revisions: Mapping[str, int] | None = None,
        if_values: Mapping[str, bytes | str | None] | None = None,
        if_held: BaseHeld[Any] | None = None,
        session: BaseSession[Any] | None = None,
    ) -> dict[str, int]:
        """Apply all of `writes` or none, and return the revision of each key that was set.

        None deletes a key in `writes`, and requires it to be absent in `if_values`. With `session`, the keys that are
        set are deleted when that session ends.
        """
        if not isinstance(writes, Mapping) or not all(
            isinstance(each, Mapping | None) for each in (if_revisions, if_values)
        ):
            raise Invalid("a transaction takes its writes and its conditions as mappings")
        pairs = tuple((key, None if value is None else value_bytes(value)) for key, value in writes.items())
        if_revisions = if_revisions or {}
        if if_values or session is not None or not all(map(_is_plain, (*writes, *if_revisions))):
            holder = session_id(session)
            operations = [
                Delete(Range(key_bytes(key))) if value is None else Put(key_bytes(key), value, holder)
                for key, value in pairs
            ]
            results = await self._run(operations, if_revisions, if_values or {}, if_held)
            return {key: result.revision for key, result in zip(writes, results, strict=True) if result.revision}
        try:
            return dict(await self._caller.call(kv.transact, pairs, tuple(if_revisions.items()), grant_of(if_held)))
        except Conflict as conflict:
            raise await self._with_current(conflict, if_revisions) from None

    async def _run(
        self,
        operations: Iterable[Put | Delete],
        revisions: Mapping[str, int],
        values: Mapping[str, bytes | str | None],
        if_held: BaseHeld[Any] | None,
    ) -> tuple[transactions.Result, ...]:
        """Carry out operations in one transaction, or raise `Conflict` unless keys have these revisions and values."""
        compares = [Compare(Range(key_bytes(key)), "revision", number=number) for key, number in revisions.items()]
        for key, value in values.items():
            span = Range(key_bytes(key))
            compares.append(
                Compare(span, "revision") if value is None else Compare(span, "value", value=value_bytes(value))
            )
        result = await self._caller.call(transactions.run, Txn(tuple(compares), tuple(operations)), grant_of(if_held))
        if result.succeeded:
            return result.results
        named = [*revisions, *values]
        subject = quoted(named[0], 200) if len(named) == 1 else f"one of {len(named)} keys"
        message = f"{subject} is not as the condition requires"
        conflict = Conflict(message, code="value_mismatch") if values else Conflict(message, code="revision_mismatch")
        raise await self._with_current(conflict, named)

    async def _with_current(self, conflict: Conflict, named: Iterable[str]) -> Conflict:
        """Add the present entries of some keys to the error of a failed condition, unless they cannot be read."""
        if conflict.code in ("revision_mismatch", "value_mismatch"):
            named = builtins.list(named)
            with contextlib.suppress(Error):
                conflict.current = dict(zip(named, await asyncio.gather(*map(self.get, named)), strict=True))
        return conflict

    async def list(
        self,
        prefix: str = "",
        *,
        after: str | None = None,
        end: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
        keys_only: bool = False,
        revision: int | None = None,
    ) -> builtins.list[Entry]:
        """Return the entries under `prefix` at one revision, in key order or, with `reverse`, from the last key.

        `end` leaves out that key and those above it. To page, pass `limit`, and the last key as `after`. With
        `keys_only`, every value is empty. With `revision`, return the entries as they were then.
        """
        if not (limit is None or (isinstance(limit, int) and 0 < limit < 2**63)):
            raise Invalid("`limit` takes a number above zero")
        span = span_of(prefix, None if reverse else after, end, after if reverse else None)
        past = None if revision is None else _revision(revision)
        return (await self._scan(store_requests.ScanRange(span, past, limit, bool(reverse), bool(keys_only)), prefix))[
            0
        ]

    async def export_to(self, file: str | os.PathLike[str] | BinaryIO, prefix: str = "") -> int:
        """Write the keys under `prefix` to a path or a binary file, and return their number."""
        from statemachine.client.api import kv_files

        return await kv_files.export(self._caller, key_bytes(prefix), file)

    async def import_from(self, file: str | os.PathLike[str] | BinaryIO) -> int:
        """Put the keys of a file that `export_to` wrote, and return their number. A bad file changes nothing."""
        from statemachine.client.api import kv_files

        return await kv_files.import_keys(self._caller, file)

    async def import_from_etcd(
        self,
        url: str,
        prefix: str = "",
        *,
        cacert: str | os.PathLike[str] | None = None,
        cert: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
        user: str | None = None,
        password: str | None = None,
        overwrite: bool = False,
        on_progress: Callable[[str, int, int], object] = lambda _step, _done, _total: None,
    ) -> "EtcdImport":
        """Copy the keys under `prefix` from a running etcd, as they are at one revision, with their leases.

        This needs the admin role and the extra `etcd`. It moves the cluster's revision past etcd's, and drops the
        history before that. `cacert`, `cert` and `key` are the paths of PEM files. Without `overwrite`, it raises
        `Conflict` if it would replace or delete a key. `on_progress` is given "reading" or "writing", the number of
        keys so far, and their total. Any error but `OutcomeUnknown` means that nothing was changed.
        """
        try:
            from statemachine.client.etcd.importer import Importer
            from statemachine.client.etcd.source import Source, TlsFiles
        except ModuleNotFoundError as error:
            raise Invalid(
                f"importing from etcd needs the extra `etcd`, as the module {error.name} is missing.\n"
                "Run `pip install 'raftctl[etcd]'`.",
                code="extra_missing",
            ) from None
        source = Source(url, TlsFiles(cacert, cert, key), user, password, self._caller.timeout)
        with contextlib.closing(source):
            return await Importer(self._caller, source, key_bytes(prefix), bool(overwrite), on_progress).run()

    async def count(self, prefix: str = "", *, end: str | None = None, revision: int | None = None) -> int:
        """Return the number of keys under `prefix`. `end` and `revision` are as for `list`."""
        past = None if revision is None else _revision(revision)
        return await self._caller.read(ranges.count, span_of(prefix, None, end), past)

    async def revision(self) -> int:
        """Return the present revision, so that several reads can be made at it, or a watch can follow it."""
        return (await self._scan(store_requests.ScanRange(keys.under(b""), limit=1, keys_only=True), ""))[1]

    def watch(
        self, prefix: str = "", *, after_revision: int | None = None, previous: bool = False, exact: bool = False
    ) -> AsyncWatch:
        """Return an iterator of the entries under `prefix`, then of every change, in revision order, through outages.

        With `after_revision`, it has only the later changes. It raises `FellBehind` if some of them are no longer kept.
        With `previous`, each change also has the value that it replaced. With `exact`, `prefix` is a whole key.
        """

        def span() -> Range:
            return (keys.only if exact else keys.under)(key_bytes(prefix))

        async def load() -> tuple[builtins.list[Entry], int]:
            scan = store_requests.ScanRange(span())
            if after_revision is None:
                return await self._scan(scan, prefix)
            return [], _revision(after_revision)

        async def check() -> None:
            if after_revision is not None:
                request = CheckWatch(span(), _revision(after_revision))
                try:
                    await self._caller.request(request)
                except Invalid as error:  # With a gateway of release 0.1, the first read reports a bad revision.
                    if error.code not in (Invalid.code, "unknown_request"):
                        raise

        return AsyncWatch(self._caller, prefix, bool(previous), load, check, exact=bool(exact))

    async def mirror(self, prefix: str = "") -> Mirror:
        """Load the keys under `prefix`, and return a read-only mapping of them that stays up to date."""
        mirror = Mirror(self._caller, prefix, partial(self._scan_prefix, prefix))
        await mirror._start()
        return mirror

    async def _scan_prefix(self, prefix: str) -> tuple[builtins.list[Entry], int]:
        return await self._scan(store_requests.ScanRange(keys.under(key_bytes(prefix))), prefix)

    async def _scan(self, request: store_requests.ScanRange, prefix: str) -> tuple[builtins.list[Entry], int]:
        """Return the entries that a request selects, and the revision of the state from which they were read."""
        for _ in range(_SCAN_TRIES):
            entries: builtins.list[Entry] = []
            async with contextlib.aclosing(self._scan_pages(request, prefix)) as pages:
                async for page in pages:
                    entries += page.entries
                    if not page.more or len(entries) >= (request.limit or 2**63):
                        return entries[: request.limit], page.revision
        raise Unavailable("the connection to the node was lost repeatedly while listing keys")

    async def _scan_pages(
        self, request: store_requests.ScanRange, prefix: str
    ) -> AsyncGenerator[store_requests.Entries, None]:
        """Yield a scan's pages, and end early if the connection is lost."""
        caller = self._caller
        try:
            scan = await caller.cursor(request)
        except Invalid as error:  # A gateway of release 0.1 can only list a prefix, from some key on.
            if error.code != Invalid.code or request.revision is not None or request.reverse:
                raise
            scan = await caller.cursor(store_requests.Scan(prefix, keys.as_text(request.span.start)))
            async with contextlib.aclosing(cursor_pages(caller, scan, store_requests.NextEntries)) as outdated_pages:
                async for page in outdated_pages:
                    page.entries = [each for each in page.entries if each.key.encode() in request.span]
                    yield page
        else:
            async with contextlib.aclosing(cursor_pages(caller, scan, store_requests.NextKeyValues)) as pages:
                async for found in pages:
                    yield store_requests.Entries(
                        [each.as_entry() for each in found.entries], found.revision, found.more
                    )


@public
class Kv(Blocking[AsyncKv]):
    """The blocking form of `AsyncKv`."""

    def watch(
        self, prefix: str = "", *, after_revision: int | None = None, previous: bool = False, exact: bool = False
    ) -> Watch:
        """Return an iterator of the entries under `prefix`, then of every change. See `AsyncKv.watch`."""
        inner = self._inner.watch(prefix, after_revision=after_revision, previous=previous, exact=exact)
        return Watch(self._runner, inner)

    def mirror(self, prefix: str = "") -> Mirror:
        """Load the keys under `prefix`, and return a read-only mapping of them that stays up to date."""
        mirror = self._runner.run(lambda: self._inner.mirror(prefix))
        mirror._runner = self._runner
        return mirror

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncKv`.

    def put(
        self,
        key: str,
        value: bytes | str,
        *,
        if_revision: int | None = None,
        if_held: BaseHeld[Any] | None = None,
        session: BaseSession[Any] | None = None,
        ttl: float | None = None,
    ) -> int:
        """Set a key, and return the new revision.

        `if_revision` (0 means absent) and `if_held` make the write conditional. With `session`, the key is deleted when
        that session ends, and with `ttl`, after that many seconds. A later put without them keeps the key for good.
        """
        return self._runner.run(
            lambda: self._inner.put(key, value, if_revision=if_revision, if_held=if_held, session=session, ttl=ttl)
        )

    def get(self, key: str, *, stale: bool = False, revision: int | None = None) -> Entry | None:
        """Return a key's entry, or None. With `stale`, the read needs no quorum, but may be out of date.

        With `revision`, return the entry as it was then, or raise `FellBehind` if that is no longer kept.
        """
        return self._runner.run(lambda: self._inner.get(key, stale=stale, revision=revision))

    def delete(self, key: str, *, if_revision: int | None = None, if_held: BaseHeld[Any] | None = None) -> bool:
        """Remove a key, and return whether it was there."""
        return self._runner.run(lambda: self._inner.delete(key, if_revision=if_revision, if_held=if_held))

    def delete_prefix(self, prefix: str, *, if_held: BaseHeld[Any] | None = None) -> int:
        """Remove the keys under `prefix`, and return their number. Up to 10,000 go at once, and more go in steps."""
        return self._runner.run(lambda: self._inner.delete_prefix(prefix, if_held=if_held))

    def increment(self, key: str, by: int = 1, *, if_held: BaseHeld[Any] | None = None) -> int:
        """Add to a key that holds a whole number in decimal, and return the sum. An absent key counts as 0."""
        return self._runner.run(lambda: self._inner.increment(key, by, if_held=if_held))

    def transact(
        self,
        writes: Mapping[str, bytes | str | None],
        *,
        if_revisions: Mapping[str, int] | None = None,
        if_values: Mapping[str, bytes | str | None] | None = None,
        if_held: BaseHeld[Any] | None = None,
        session: BaseSession[Any] | None = None,
    ) -> dict[str, int]:
        """Apply all of `writes` or none, and return the revision of each key that was set.

        None deletes a key in `writes`, and requires it to be absent in `if_values`. With `session`, the keys that are
        set are deleted when that session ends.
        """
        return self._runner.run(
            lambda: self._inner.transact(
                writes, if_revisions=if_revisions, if_values=if_values, if_held=if_held, session=session
            )
        )

    def list(
        self,
        prefix: str = "",
        *,
        after: str | None = None,
        end: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
        keys_only: bool = False,
        revision: int | None = None,
    ) -> builtins.list[Entry]:
        """Return the entries under `prefix` at one revision, in key order or, with `reverse`, from the last key.

        `end` leaves out that key and those above it. To page, pass `limit`, and the last key as `after`. With
        `keys_only`, every value is empty. With `revision`, return the entries as they were then.
        """
        return self._runner.run(
            lambda: self._inner.list(
                prefix, after=after, end=end, limit=limit, reverse=reverse, keys_only=keys_only, revision=revision
            )
        )

    def export_to(self, file: str | os.PathLike[str] | BinaryIO, prefix: str = "") -> int:
        """Write the keys under `prefix` to a path or a binary file, and return their number."""
        return self._runner.run(lambda: self._inner.export_to(file, prefix))

    def import_from(self, file: str | os.PathLike[str] | BinaryIO) -> int:
        """Put the keys of a file that `export_to` wrote, and return their number. A bad file changes nothing."""
        return self._runner.run(lambda: self._inner.import_from(file))

    def import_from_etcd(
        self,
        url: str,
        prefix: str = "",
        *,
        cacert: str | os.PathLike[str] | None = None,
        cert: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
        user: str | None = None,
        password: str | None = None,
        overwrite: bool = False,
        on_progress: Callable[[str, int, int], object] = lambda _step, _done, _total: None,
    ) -> "EtcdImport":
        """Copy the keys under `prefix` from a running etcd, as they are at one revision, with their leases.

        This needs the admin role and the extra `etcd`. It moves the cluster's revision past etcd's, and drops the
        history before that. `cacert`, `cert` and `key` are the paths of PEM files. Without `overwrite`, it raises
        `Conflict` if it would replace or delete a key. `on_progress` is given "reading" or "writing", the number of
        keys so far, and their total. Any error but `OutcomeUnknown` means that nothing was changed.
        """
        return self._runner.run(
            lambda: self._inner.import_from_etcd(
                url,
                prefix,
                cacert=cacert,
                cert=cert,
                key=key,
                user=user,
                password=password,
                overwrite=overwrite,
                on_progress=on_progress,
            )
        )

    def count(self, prefix: str = "", *, end: str | None = None, revision: int | None = None) -> int:
        """Return the number of keys under `prefix`. `end` and `revision` are as for `list`."""
        return self._runner.run(lambda: self._inner.count(prefix, end=end, revision=revision))

    def revision(self) -> int:
        """Return the present revision, so that several reads can be made at it, or a watch can follow it."""
        return self._runner.run(lambda: self._inner.revision())


def key_bytes(key: str) -> bytes:
    """Return a user's key or prefix as bytes."""
    if not isinstance(key, str):
        raise Invalid("a prefix or a key must be text")
    data = keys.as_bytes(key)
    keys.check(data or b"/")
    return data


def _is_plain(key: str) -> bool:
    """Return whether a key is UTF-8, so that the commands on single keys can carry it. They also check its limits."""
    return not isinstance(key, str) or key.isascii() or keys.as_stored(key_bytes(key)) == key


def span_of(prefix: str, after: str | None, *ends: str | None) -> Range:
    """Return the range of the keys under a prefix that are above `after` and below all of `ends`."""
    whole = keys.under(key_bytes(prefix))
    start = whole.start if after is None else max(whole.start, key_bytes(after) + b"\0")
    limits = [key_bytes(end) or b"\0" for end in ends if end is not None]
    return Range(start, min([*limits, whole.end] if whole.end else limits, default=b""))


def _revision(revision: int) -> int:
    if not isinstance(revision, int) or not 0 <= revision < 2**63:
        raise Invalid("a revision is a whole number")
    return revision


def _ttl(seconds: float) -> int:
    if not isinstance(seconds, int | float) or not abs(seconds) < 1e9:
        raise Invalid("a key's TTL is a number of seconds, from 1 to a year")
    return round(seconds * SECOND)


def value_bytes(value: bytes | str) -> bytes:
    try:
        data = value.encode() if isinstance(value, str) else value
    except UnicodeEncodeError as error:
        raise Invalid(f"the value is not valid text: {error.reason}") from None
    if isinstance(data, bytes):  # Other types are refused when the call is packed.
        kv.check_value(data)
    return data
