"""The page of one task, and the search of its output."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from typing import Annotated, NamedTuple

from litestar import get
from litestar.params import FromPath, FromQuery, QueryParameter

import statemachine as sm
from raftctl.api.dashboard.pages import ROWS, USAGE_REFRESH, Count, Html, Page, explain
from raftctl.api.http import results
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.parameters import AnyRequest
from statemachine.client.api.logs import Stream
from statemachine.model.overview import details
from statemachine.protocol.requests.cluster import FileListing

_NODE_TIMEOUT, _SEARCH_TIMEOUT = 3.0, 20.0
_MAX_MATCHES, _CONTEXT = 500, 200
_LONGEST_LINE = 2**16


@get("/tasks/{reference:str}")
async def task_page(
    request: AnyRequest,
    visitor: CurrentVisitor,
    cluster: Client,
    reference: FromPath[str],
    stream: FromQuery[Stream] = "stdout",
    sidecar: FromQuery[str] = "",
    files_from: Count = 0,
) -> Html:
    page = await Page.following(request, "jobs", "nodes")
    task, context = await asyncio.gather(
        cluster.jobs.inspect_task(reference), visitor.caller.read(details.task_context, reference)
    )
    listing, files_error = FileListing([], [], None), None
    if context.has_outputs and task.state.is_final and task.node:
        try:
            async with asyncio.timeout(_NODE_TIMEOUT):
                listing = await results.list_files(visitor.caller, task.id, files_from, ROWS)
        except sm.OutputMissing as error:
            files_error = explain(error)
        except TimeoutError:
            files_error, page.refresh = f"its node, {task.node}, does not answer", USAGE_REFRESH
    return page.render(
        "task.html",
        task=task,
        context=context,
        stream=stream,
        sidecar=sidecar,
        files=[(path.decode(errors="surrogateescape"), size) for path, size in listing.files],
        listing=listing,
        files_error=files_error,
    )


class Match(NamedTuple):
    """The first occurrence of some text in a line, with some of the line on either side of it."""

    line: int
    before: str
    text: str
    after: str


async def find_lines(pieces: AsyncGenerator[bytes, None], text: str) -> AsyncGenerator[Match, None]:
    """Yield the lines that contain `text`, whatever the case of its ASCII letters. Memory use is bounded."""
    pattern, number, rest, reported = re.compile(re.escape(text.encode()), re.IGNORECASE), 1, b"", 0

    async def blocks() -> AsyncGenerator[bytes, None]:
        nonlocal rest
        async for piece in pieces:
            lines, newline, rest = (rest + piece).rpartition(b"\n")
            yield lines + newline
            if len(rest) > _LONGEST_LINE:  # The part that is kept is searched again, so that no match is cut in two.
                yield rest
                rest = rest[-len(pattern.pattern) :]
        yield rest

    async with contextlib.aclosing(pieces), contextlib.aclosing(blocks()) as each_block:
        async for block in each_block:
            position = 0
            while found := pattern.search(block, position):
                number += block.count(b"\n", position, found.start())
                before = block[max(0, found.start() - _CONTEXT) : found.start()].rpartition(b"\n")[2]
                after = block[found.end() : found.end() + _CONTEXT].partition(b"\n")[0]
                if number > reported:
                    yield Match(
                        reported := number, *(each.decode(errors="replace") for each in (before, found[0], after))
                    )
                position = end if (end := block.find(b"\n", found.end())) >= 0 else len(block)
            number += block.count(b"\n", position)


@get("/tasks/{reference:str}/search")
async def search(
    request: AnyRequest,
    cluster: Client,
    reference: FromPath[str],
    q: Annotated[str, QueryParameter(min_length=1, max_length=1000, pattern=r"^[^\n]*\Z")],
    stream: FromQuery[Stream] = "stdout",
    sidecar: FromQuery[str] = "",
) -> Html:
    task, matches, notes = await cluster.jobs.inspect_task(reference), list[Match](), list[str]()
    pieces = cluster.jobs.output(task.id, stream, sidecar=sidecar or None, on_cut=notes.append)
    try:
        async with asyncio.timeout(_SEARCH_TIMEOUT), contextlib.aclosing(find_lines(pieces, q)) as found:
            async for match in found:
                if len(matches) == _MAX_MATCHES:
                    notes.append(f"only the first {_MAX_MATCHES} matching lines are shown")
                    break
                matches.append(match)
    except TimeoutError:
        notes.append(f"the search stopped after {_SEARCH_TIMEOUT:g} seconds, before the end of the output")
    return Page(request).render(
        "search.html", task=task, matches=matches, notes=notes, q=q, stream=stream, sidecar=sidecar
    )


ROUTES = [task_page, search]
