"""`top`: a live view of what needs attention, the nodes, the active jobs and the recent failures."""

import asyncio
import contextlib
import datetime
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import click
import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

import statemachine as sm
from raftctl.cli.commands.node import gpu_use, machine_use
from raftctl.cli.support import printing, values
from raftctl.cli.support.invocation import Command, Invocation, pass_async_cluster
from statemachine.client.api.problems import find_problems, has_quorum
from statemachine.client.rpc.connection import retry
from statemachine.runtime.concurrency import race

_RECENT_FAILURES, _RECENT_SECONDS = 10, 24 * 3600
_FAILURE_CODES = "job_failed", "node_down", "service_crash_loop", "service_stalled", "service_rolled_back"
_SHORTEST_INTERVAL = 0.1
_LINES_AROUND_ROWS = 3
"""A section's blank line, its title and its headers."""

Section = tuple[str, Sequence[str], list[Sequence[object]]]
"""A title, the headers of a table, and its rows."""


class Overview(msgspec.Struct):
    """What `top` shows. Without a quorum, it has only the problem that says so."""

    leader: str | None
    failure_tolerance: int
    problems: list[sm.Problem]
    nodes: list[sm.NodeInfo] = []
    jobs: list[sm.JobInfo] = []
    """The jobs that have not ended, newest first."""
    failures: list[sm.Event] = []


@click.command(cls=Command)
@click.option("--interval", type=values.DURATION, default="2s", help="The time between updates (2s).")
@click.option("--once", is_flag=True, help="Print once, as when the output is not a terminal.")
@pass_async_cluster
async def top(invocation: Invocation, cluster: sm.AsyncCluster, interval: float, once: bool) -> None:
    """Show what needs attention, the nodes, the active jobs and recent failures. Ctrl-C ends it."""
    failures = deque[sm.Event](maxlen=_RECENT_FAILURES)
    if has_quorum(status := await cluster.status()):
        await _add_failures(cluster, failures, follow=False)
    overview = await _read(cluster, status, failures)
    if once or invocation.wants_json or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        invocation.show(overview, lambda: _print(overview))
        return
    with contextlib.suppress(asyncio.CancelledError):
        await race(
            _keep_drawing(cluster, overview, failures, interval),
            retry(lambda: _add_failures(cluster, failures, follow=True)),
        )


async def _keep_drawing(
    cluster: sm.AsyncCluster, overview: Overview, failures: deque[sm.Event], interval: float
) -> None:
    console, outage = Console(), None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        read_at = datetime.datetime.now(datetime.UTC)
        while True:
            live.update(Group(*_screen(overview, read_at, outage, console.height)), refresh=True)
            await asyncio.sleep(max(interval, _SHORTEST_INTERVAL))
            try:
                overview = await _read(cluster, await cluster.status(), failures)
                read_at, outage = datetime.datetime.now(datetime.UTC), None
            except sm.Unavailable as error:
                outage = str(error)


async def _add_failures(cluster: sm.AsyncCluster, failures: deque[sm.Event], *, follow: bool) -> None:
    """Put the recent failures that are not in `failures` yet at its front."""
    async for event in cluster.events(since=_RECENT_SECONDS, follow=follow):
        is_new = not failures or event.number > failures[0].number
        if is_new and (event.kind == "warning" or event.code in _FAILURE_CODES):
            failures.appendleft(event)


async def _read(cluster: sm.AsyncCluster, status: sm.Status, failures: deque[sm.Event]) -> Overview:
    if not has_quorum(status):
        return Overview(None, 0, find_problems(status, [], []))
    nodes, jobs = await cluster.nodes.list(usage=True), await cluster.jobs.list(newest_first=True)
    recent = [event for event in failures if event.time.timestamp() > time.time() - _RECENT_SECONDS]
    active = [job for job in jobs if not job.state.is_final]
    problems = find_problems(status, nodes, jobs)
    return Overview(status.leader, status.failure_tolerance, problems, nodes, active, recent)


def _heading(overview: Overview) -> str:
    if overview.leader is None:
        return "There is no quorum."
    states = ", ".join(f"{count:,} {state}" for state, count in Counter(node.state for node in overview.nodes).items())
    tasks = printing.counted(sum(job.running for job in overview.jobs), "task")
    calm = "" if overview.problems else " Nothing needs attention."
    return f"{overview.leader} leads, and {overview.failure_tolerance} more may fail. Nodes: {states}. {tasks}.{calm}"


def _sections(overview: Overview) -> list[Section]:
    nodes = sorted(overview.nodes, key=lambda node: (node.state == "ready", -node.tasks))
    jobs = sorted(overview.jobs, key=lambda job: not job.running)
    sections: list[Section] = [
        ("Needs attention", ("SEVERITY", "PROBLEM"), [(each.severity, each.message) for each in overview.problems]),
        ("Nodes", ("NAME", "ROLE", "STATE", "TASKS", "CPU", "MEMORY", "GPU"), list(map(_node_row, nodes))),
        ("Active jobs", ("NAME", "STATE", "PROGRESS", "RUNNING", "FAILED", "USER", "NOTE"), list(map(_job_row, jobs))),
        (
            "Recent failures",
            ("TIME", "EVENT"),
            [(event.time, f"{event.subject} {event.message}") for event in overview.failures],
        ),
    ]
    return [section for section in sections if section[2]]


def _node_row(node: sm.NodeInfo) -> Sequence[object]:
    return node.name, "leader" if node.leader else node.role, node.state, node.tasks, *machine_use(node), gpu_use(node)


def _job_row(job: sm.JobInfo) -> Sequence[object]:
    count, what = (job.completed, "done") if job.healthy is None else (job.healthy, "healthy")
    state = "crash-loop" if job.crash_loop else job.state
    return job.name, state, f"{count:,}/{job.slots:,} {what}", job.running, job.failed, job.user, job.reason


def _print(overview: Overview) -> None:
    print(printing.escaped(_heading(overview)))
    for title, headers, rows in _sections(overview):
        print(f"\n{title}")
        printing.table(headers, rows)


def _screen(
    overview: Overview, read_at: datetime.datetime, outage: str | None, height: int
) -> Iterator[RenderableType]:
    """Yield the parts of a screen. The sections share its height, and the shorter ones are shown whole."""
    yield _text(f"{read_at:%H:%M:%S}Z  {_heading(overview)}", "bold")
    if outage:
        yield _text(f"The cluster does not answer, so this is out of date: {outage}", "bold red")
    sections, shares = _sections(overview), {}
    room = height - 1 - bool(outage) - _LINES_AROUND_ROWS * len(sections)
    for number, (title, _, rows) in enumerate(sorted(sections, key=lambda section: len(section[2]))):
        shares[title] = max(1, min(len(rows), room // (len(sections) - number)))
        room -= shares[title]
    for title, headers, rows in sections:
        yield Text()
        yield _text(title if (share := shares[title]) == len(rows) else f"{title} ({share} of {len(rows):,})", "bold")
        table = Table(box=None, padding=(0, 2, 0, 0), header_style="dim", expand=True)
        for header in headers:
            table.add_column(header, no_wrap=True, ratio=1 if header == headers[-1] else None)
        for cells in (map(printing.cell, row) for row in rows[:share]):
            table.add_row(*(_text(cell, printing.STATE_STYLES.get(cell, "")) for cell in cells))
        yield table


def _text(text: str, style: str) -> Text:
    """Return one line in which nothing is read as markup or as a control code."""
    return Text(printing.escaped(text), style=style, no_wrap=True, overflow="ellipsis")
