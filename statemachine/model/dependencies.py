"""`after`: a job starts when the jobs that it comes after have succeeded, and fails if one of them does not.

One that failed only for that reason has never run, so it waits again when the other is run again.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import dropwhile

from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model import events, jobs
from statemachine.model.jobs import JobRecord, JobState

app = App("raftctl.dependencies")


class Edge(Record):
    earlier: str
    later: str


edges = app.table("edges", Edge, key=tuple[str, str])
_by_earlier = edges.index("earlier", lambda edge: edge.earlier)
_by_later = edges.index("later", lambda edge: edge.later)


def before(view: View, name: str) -> list[str]:
    return [edge.earlier for _, edge in view.find(_by_later, name)]


def behind(view: View, name: str) -> list[JobRecord]:
    return [jobs.resolve(view, edge.later) for _, edge in view.find(_by_earlier, name)]


def reach(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
    """These and all that they lead to, each with its neighbours."""
    graph: dict[str, list[str]] = {}
    pending = deque(starts)
    while pending:
        if (name := pending.popleft()) not in graph:
            graph[name] = list(neighbours(name))
            pending += graph[name]
    return graph


def find_cycle(graph: dict[str, list[str]]) -> str | None:
    """The name of a job that would have to come after itself. Which one `graphlib` would find is not promised."""
    cleared: set[str] = set()
    for start in graph:
        path = {start: iter(graph[start])}
        while path:
            name = next(next(reversed(path.values())), None)
            if name is None:
                cleared.add(path.popitem()[0])
            elif name in path:
                return min(dropwhile(name.__ne__, path))
            elif name not in cleared:
                path[name] = iter(graph.get(name, ()))
    return None


def link(tx: Transaction, name: str, after: Iterable[str]) -> None:
    for key, _ in list(tx.find(_by_later, name)):
        tx.delete(edges, key)
    for earlier in after:
        tx.put(edges, (earlier, name), Edge(earlier, name))


def awaited(view: View, name: str) -> list[JobRecord]:
    """Those that it comes after, and that have not succeeded. One that was removed while none waited is done with."""
    found = (view.get(jobs.jobs, earlier) for earlier in before(view, name))
    return [job for job in found if job and job.state is not JobState.SUCCEEDED]


def waiter_of(view: View, name: str) -> JobRecord | None:
    return next((job for job in behind(view, name) if job.is_waiting), None)


def review(tx: Transaction, names: Iterable[str]) -> None:
    """Bring these jobs, and those behind them, in line with the jobs that they come after."""
    pending = deque(each for name in names for each in (name, *(job.name for job in behind(tx, name))))
    while pending:
        job = jobs.resolve(tx, pending.popleft())
        if not job.blocked or job.asleep or job.state is JobState.STOPPED:
            continue
        if job.passed_over_for and tx.get(jobs.jobs, job.passed_over_for) is None:
            continue  # Removing a failure does not make it a success.
        unmet = awaited(tx, job.name)
        culprit = next((earlier.name for earlier in unmet if earlier.state.is_final), None)
        state = JobState.FAILED if culprit else JobState.PENDING
        jobs.save(tx, replace(job, blocked=bool(unmet), passed_over_for=culprit, state=state))
        if state is not job.state:
            why = f"has failed: it comes after {culprit}" if culprit else f"waits again for {job.passed_over_for}"
            events.record(tx, "job", job.name, why)
            pending += (later.name for later in behind(tx, job.name))
