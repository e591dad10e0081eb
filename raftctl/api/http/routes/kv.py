"""`/v1/kv`: keys and their raw values, with revisions as entity tags. Also counters and transactions."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
from litestar import Response, Router, delete, get, post, put
from litestar.params import FromQuery, HeaderParameter, QueryParameter

import statemachine as sm
from raftctl.api.http import streams
from raftctl.api.http.access import Client, CurrentVisitor, Visitor
from raftctl.api.http.documents import seconds
from raftctl.api.http.parameters import (
    DEFAULT_LIMIT,
    MAX_NUMBER,
    After,
    AnyRequest,
    Limit,
    Number,
    link_to_next,
    numbers_in,
    query_of,
    rest_of_path,
)
from raftctl.api.http.streams import Follow, LastEventId, Message
from statemachine.client.api.base import cursor_pages
from statemachine.client.api.kv import span_of
from statemachine.client.api.sessions import BaseHeld, BaseSession, SessionState
from statemachine.model.kv import keys
from statemachine.protocol.requests.store import KeyValues, NextKeyValues, ScanRange

IfMatch = Annotated[str | None, HeaderParameter(name="If-Match", description="The key's required revision, its ETag.")]
IfNoneMatch = Annotated[str | None, HeaderParameter(name="If-None-Match", description="`*` requires an absent key.")]
IfHeld = Annotated[str | None, QueryParameter(description="The `held` of a lock that must still be held.")]
Revision = Annotated[int, msgspec.Meta(ge=0, le=MAX_NUMBER)]


class Key(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A key. One that is not UTF-8 is escaped in `key`, and is exact in `key_base64`."""

    key: str
    key_base64: bytes | None = None


class WrittenKey(Key, kw_only=True):
    revision: int


class KeyEntry(WrittenKey, kw_only=True):
    """A key with its value, which is in base64."""

    value: bytes
    create_revision: int
    version: int


class Deleted(msgspec.Struct):
    deleted: int


class Increment(msgspec.Struct, forbid_unknown_fields=True):
    by: Annotated[int, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)] = 1
    if_held: str | None = None


class Sum(msgspec.Struct):
    value: int


class Transaction(msgspec.Struct, forbid_unknown_fields=True):
    """Writes that are made together if all conditions hold. Values are in base64, and null is an absent key."""

    writes: dict[str, bytes | None]
    if_revisions: dict[str, Revision] = {}
    if_values: dict[str, bytes | None] = {}
    if_held: str | None = None
    session: str | None = None


def _session(session: str | None) -> BaseSession[None] | None:
    """Return a session as the client's methods take it. The HTTP client renews it, and not this process."""
    return None if session is None else BaseSession(SessionState(session, 0, time.monotonic), None)


def _held(text: str | None) -> BaseHeld[None] | None:
    if text is None:
        return None
    if (found := re.fullmatch(r"(.+)\.([0-9]{1,18})", text)) is None:
        raise sm.Invalid("`if_held` takes the `held` that acquiring a lock gave")
    return BaseHeld(SessionState(found[1], 0, time.monotonic), None, "", int(found[2]))


def _required_revision(if_match: str | None, if_none_match: str | None) -> int | None:
    if if_none_match is not None:
        if if_none_match != "*" or if_match is not None:
            raise sm.Invalid("a write takes either `If-None-Match: *` or If-Match")
        return 0
    if if_match is not None and not re.fullmatch(r'[0-9]{1,18}|"[0-9]{1,18}"', if_match):
        raise sm.Invalid("If-Match takes one revision, as the key's ETag gives it")
    return None if if_match is None else int(if_match.strip('"'))


def _entry(entry: sm.Entry) -> KeyEntry:
    return KeyEntry(**msgspec.structs.asdict(entry) | keys.as_document(entry.key))


def _absent(key: str) -> sm.NotFound:
    return sm.NotFound(f"there is no key {key[:200]!a}")


async def _scan(visitor: Visitor, scan: ScanRange) -> AsyncGenerator[KeyValues, None]:
    """Yield a scan's pages, each of about 1 MiB at most."""
    caller = visitor.caller
    async with contextlib.aclosing(cursor_pages(caller, await caller.cursor(scan), NextKeyValues)) as pages:
        async for found in pages:
            yield found
            if not found.more:
                return
    raise sm.Unavailable("the connection to the node was lost while listing keys")


async def _changes(
    visitor: Visitor, prefix: str, after_revision: int | None, position: str | None
) -> AsyncGenerator[Message, None]:
    """Yield the entries under a prefix unless the client has them, and then their changes.

    Several changes may have one revision, so a change's ID is the revision before its own, and a count of changes.
    """

    def document(change: sm.Change | sm.Entry) -> dict[str, Any]:
        return keys.as_document(change.key) | {"value": change.value, "revision": change.revision}

    revision, count = numbers_in(position, 2) if position else (after_revision, 0)
    if revision is None:
        async for found in _scan(visitor, ScanRange(span_of(prefix, None))):
            revision = found.revision
            for each in found.entries:
                yield Message(document(each.as_entry()))
        yield Message({"revision": revision}, "synced", f"{revision}.0")
    assert revision is not None
    async with visitor.cluster.kv.watch(prefix, after_revision=revision) as changes:
        first, already_sent, count = revision + 1, count, 0
        async for change in changes:
            revision, count = change.revision - 1, count + 1 if change.revision - 1 == revision else 1
            if change.revision > first or count > already_sent:
                yield Message(document(change), id=f"{revision}.{count}")


@get("/kv")
async def list_keys(
    request: AnyRequest,
    visitor: CurrentVisitor,
    prefix: FromQuery[str] = "",
    keys_only: FromQuery[bool] = False,
    reverse: FromQuery[bool] = False,
    end: FromQuery[str | None] = None,
    revision: Number = None,
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
    follow: Follow = False,
    after_revision: Number = None,
    last_event_id: LastEventId = None,
) -> Response[list[KeyEntry]]:
    """List the entries under a prefix, now or at a `revision`. The ETag is the revision at which they were read.

    A stream has the entries, the event `synced`, and then each change. With `after_revision`, it has only the changes.
    """
    exact = dict(query_of(request))
    prefix, last, end = exact.get("prefix", ""), exact.get("after") or None, exact.get("end")
    if streams.wants_events(request, follow):
        if keys_only or reverse or last or end is not None or revision is not None:
            raise sm.Invalid("a stream of keys takes only `prefix` and `after_revision`")
        return await streams.event_stream(_changes(visitor, prefix, after_revision, last_event_id))
    if after_revision is not None:
        raise sm.Invalid("`after_revision` is only for a stream")
    span = span_of(prefix, None if reverse else last, end, last if reverse else None)
    async with contextlib.aclosing(_scan(visitor, ScanRange(span, revision, limit + 1, reverse, keys_only))) as pages:
        while not (found := await anext(pages)).entries and found.more:
            pass
    entries, headers = [each.as_entry() for each in found.entries[:limit]], {"ETag": f'"{found.revision}"'}
    if found.more or len(found.entries) > limit:
        headers |= link_to_next(request, entries[-1].key)
    return Response(list(map(_entry, entries)), headers=headers)


@delete("/kv", status_code=200)
async def delete_prefix(
    request: AnyRequest, cluster: Client, prefix: Annotated[str, QueryParameter(min_length=1)], if_held: IfHeld = None
) -> Deleted:
    """Delete every key under a prefix."""
    return Deleted(await cluster.kv.delete_prefix(dict(query_of(request))["prefix"], if_held=_held(if_held)))


@get("/kv/{key:path}", opt={"media_types": (streams.BYTES,)})
async def get_key(
    request: AnyRequest, cluster: Client, stale: FromQuery[bool] = False, revision: Number = None
) -> Response[bytes]:
    """Return a key's value, now or at a `revision`, with its revision as the ETag. `stale` needs no quorum."""
    key = rest_of_path(request, 2)
    if (entry := await cluster.kv.get(key, stale=stale, revision=revision)) is None:
        raise _absent(key)
    headers = streams.download_headers(key.rpartition("/")[2] or "value") | {"ETag": f'"{entry.revision}"'}
    return Response(entry.value, media_type=streams.BYTES, headers=headers)


@put("/kv/{key:path}", opt={"body": "value"})
async def put_key(
    request: AnyRequest,
    cluster: Client,
    ttl: FromQuery[str | None] = None,
    session: FromQuery[str | None] = None,
    if_held: IfHeld = None,
    if_match: IfMatch = None,
    if_none_match: IfNoneMatch = None,
) -> Response[WrittenKey]:
    """Set a key to the request's body. It is deleted after its `ttl`, or when its `session` ends."""
    key = rest_of_path(request, 2)
    revision = await cluster.kv.put(
        key,
        await request.body(),
        if_revision=_required_revision(if_match, if_none_match),
        if_held=_held(if_held),
        session=_session(session),
        ttl=None if ttl is None else seconds(ttl),
    )
    return Response(WrittenKey(**keys.as_document(key), revision=revision), headers={"ETag": f'"{revision}"'})


@delete("/kv/{key:path}", status_code=200)
async def delete_key(request: AnyRequest, cluster: Client, if_held: IfHeld = None, if_match: IfMatch = None) -> Key:
    """Delete a key."""
    key = rest_of_path(request, 2)
    if not await cluster.kv.delete(key, if_revision=_required_revision(if_match, None), if_held=_held(if_held)):
        raise _absent(key)
    return Key(**keys.as_document(key))


@post("/kv/{key:path}", status_code=200)
async def increment_key(request: AnyRequest, cluster: Client, data: Increment) -> Sum:
    """Add to a key that holds a whole number in decimal. An absent key counts as 0."""
    return Sum(await cluster.kv.increment(rest_of_path(request, 2), data.by, if_held=_held(data.if_held)))


@post("/transactions", status_code=200)
async def transact(cluster: Client, data: Transaction) -> dict[str, int]:
    """Make several writes, or none, and return the revision of each key that was set."""
    return await cluster.kv.transact(
        data.writes,
        if_revisions=data.if_revisions,
        if_values=data.if_values,
        if_held=_held(data.if_held),
        session=_session(data.session),
    )


router = Router(
    "/", route_handlers=[list_keys, delete_prefix, get_key, put_key, delete_key, increment_key, transact], tags=["keys"]
)
