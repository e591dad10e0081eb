"""The pages of keys, which are browsed like folders, and of locks."""

import asyncio
import contextlib
from dataclasses import dataclass
from http import HTTPStatus
from itertools import accumulate
from typing import Annotated

import msgspec
from litestar import get, post
from litestar.enums import RequestEncodingType
from litestar.params import Body, FromQuery
from litestar.response import Redirect

import statemachine as sm
from raftctl.api.dashboard.pages import Html, Page, exact_parameter, explain, url
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.errors import status_of
from raftctl.api.http.parameters import AnyRequest
from statemachine.model.kv import lock_views

_ROWS, _READ_AT_ONCE, _PREVIEW, _PREVIEWED_BYTES = 50, 5, 120, 2**20
_LAST_CHARACTER = "\U0010ffff"


@dataclass
class Row:
    """A key, or a folder, which stands for all the keys that have the same text up to their next slash."""

    key: str
    is_folder: bool
    entry: sm.Entry | None = None

    @property
    def last_key(self) -> str:
        """A key after which the next row begins."""
        return self.key + _LAST_CHARACTER * 2 * self.is_folder

    @property
    def preview(self) -> str | None:
        text = _as_text(self.entry.value) if self.entry else None
        return text and text[:_PREVIEW] + "…" * (len(text) > _PREVIEW)


def _as_text(value: bytes) -> str | None:
    """Return a value as text, or None if it is not UTF-8 or has a NUL, which a page cannot hold."""
    with contextlib.suppress(UnicodeDecodeError):
        return None if b"\0" in value else value.decode()
    return None


async def _read_rows(cluster: sm.AsyncCluster, prefix: str, after: str | None) -> list[Row]:
    """Return up to one row more than a page has. The rest of a large folder is skipped without being read."""
    rows: dict[str, Row] = {}
    while len(rows) <= _ROWS:
        entries = await cluster.kv.list(prefix, after=after, limit=_ROWS + 1, keys_only=True)
        for entry in entries:
            name, slash, _ = entry.key[len(prefix) :].partition("/")
            row = rows[prefix + name + slash] = Row(prefix + name + slash, bool(slash))
            after = max(row.last_key, entry.key)
        if len(entries) <= _ROWS:
            break
    return list(rows.values())[: _ROWS + 1]


async def _read_values(cluster: sm.AsyncCluster, rows: list[Row]) -> None:
    """Give the keys' rows their entries, until `_PREVIEWED_BYTES` have been read."""
    keys, size = [row for row in rows if not row.is_folder], 0
    while keys and size < _PREVIEWED_BYTES:
        batch, keys = keys[:_READ_AT_ONCE], keys[_READ_AT_ONCE:]
        for row, entry in zip(batch, await asyncio.gather(*(cluster.kv.get(row.key) for row in batch)), strict=True):
            row.entry = entry
            size += len(entry.value) if entry else 0


def _folders(key: str) -> list[tuple[str, str]]:
    """Return the name and the prefix of each folder that a key is in."""
    names = [f"{name}/" for name in key.split("/")[:-1]]
    return list(zip(names, accumulate(names), strict=True))


@get("/keys")
async def key_list(request: AnyRequest, cluster: Client) -> Html:
    prefix, after = exact_parameter(request, "prefix"), exact_parameter(request, "after")
    page = await Page.following(request, "keys")
    rows = await _read_rows(cluster, prefix, after or None)
    await _read_values(cluster, shown := rows[:_ROWS])
    return page.render("keys.html", rows=shown, has_more=len(rows) > _ROWS, prefix=prefix, folders=_folders(prefix))


@get("/key")
async def key_page(request: AnyRequest, cluster: Client) -> Html:
    key = exact_parameter(request, "key")
    page = await Page.following(request, "keys")
    entry = await _require(cluster, key)
    return page.render("key.html", entry=entry, text=_as_text(entry.value), folders=_folders(key))


async def _require(cluster: sm.AsyncCluster, key: str) -> sm.Entry:
    if (entry := await cluster.kv.get(key)) is None:
        raise sm.NotFound(f"there is no key {key!r}")
    return entry


class Edit(msgspec.Struct):
    """The form that edits a key. `revision` is the one that the user began with, or 0 for a new key."""

    key: str = ""
    value: str = ""
    revision: int = 0
    is_new: bool = False


@get("/key/edit")
async def edit_key(request: AnyRequest, cluster: Client, prefix: FromQuery[str] = "") -> Html:
    form = Edit(prefix, is_new=True)
    if key := exact_parameter(request, "key"):
        entry = await _require(cluster, key)
        if (text := _as_text(entry.value)) is None or "\r" in text or not key.isprintable():
            raise sm.Invalid("a browser would change this key's bytes or line endings.\nUse `raftctl kv put`.")
        form = Edit(key, text, entry.revision)
    return Page(request).render("edit_key.html", form=form, error=None, rival=None)


@post("/key/edit")
async def save_key(
    request: AnyRequest,
    cluster: Client,
    data: Annotated[Edit, Body(media_type=RequestEncodingType.URL_ENCODED)],
) -> Html:
    """Save a key unless another write came first. After any error the form comes back with what the user typed."""
    data.value = data.value.replace("\r\n", "\n")  # A browser sends every line ending as CRLF.
    try:
        await cluster.kv.put(data.key, data.value, if_revision=data.revision)
    except sm.Conflict as error:
        now = await cluster.kv.get(data.key)
        rival = (_as_text(now.value) or f"({len(now.value):,} bytes)") if now else "(The key has been deleted.)"
        data.revision, data.is_new = now.revision if now else 0, False
        return Page(request).render("edit_key.html", HTTPStatus.CONFLICT, form=data, error=explain(error), rival=rival)
    except sm.Error as error:
        return Page(request).render("edit_key.html", status_of(error), form=data, error=explain(error), rival=None)
    return Redirect(url("key", key=data.key), status_code=303)


@get("/locks")
async def lock_list(
    request: AnyRequest, visitor: CurrentVisitor, prefix: FromQuery[str] = "", after: FromQuery[str] = ""
) -> Html:
    page = await Page.following(request, "locks")
    found, has_more = await visitor.caller.read(lock_views.page, prefix, after)
    return page.render("locks.html", locks=found[:_ROWS], has_more=has_more or len(found) > _ROWS, prefix=prefix)


@get("/lock")
async def lock_page(request: AnyRequest, cluster: Client, name: FromQuery[str]) -> Html:
    page = await Page.following(request, "locks")
    return page.render("lock.html", lock=await cluster.locks.inspect(name))


ROUTES = [key_list, key_page, edit_key, save_key, lock_list, lock_page]
