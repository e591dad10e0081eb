"""`after`: a job starts when the jobs that it comes after have succeeded, and fails if one of them does not.

One that failed only for that reason has never run, so it waits again when the other is run again.

A job is *reviewed* when it, or a job that it comes after, has changed. Reviews wait in a queue that holds a job once,
so a change that runs through a pipeline costs time in proportion to its edges. The command that makes a change
does the first few reviews, which is all that a small pipeline needs, and a hook proposes the rest. In between, no job
starts wrongly, because a review reads the present state of every job that it comes after. A job may still show a
failure that is about to be undone, so clients ask `is_unsettled` before they take that for its result.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import dropwhile, islice

from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.records import Record
from statemachine.kernel.steps import Steps
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model import events
from statemachine.model.cluster import upgrades
from statemachine.model.jobs import change_record, records as jobs
from statemachine.model.jobs.records import JobRecord, JobState
from statemachine.model.migrations.dependencies import review_all

app = App("raftctl.dependencies")

_FIRST_BUDGET, _BUDGET = 1000, 5000
"""The work of the command that makes a change, and of each further one. The unit is reading one edge."""
_WRITE = 10
"""The work of writing a row, in that unit."""


class Edge(Record):
    earlier: str
    later: str


class Review(Record):
    """What is left to do for one job."""

    ticket: int
    itself: bool
    followers_from: str | None
    """The name from which on the jobs that come after it are yet to be queued. None if none is."""


class Version(Record):
    number: int


edges = app.table("edges", Edge, key=tuple[str, str])
_by_later = edges.index("later", lambda edge: edge.later)
reviews = app.table("reviews", Review)
"""By job."""
_in_order = reviews.index("ticket", lambda review: review.ticket)
_versions = app.table("version", Version)


def upstream(view: View, name: str) -> Iterator[str]:
    return (edge.earlier for _, edge in view.find(_by_later, name))


def downstream(view: View, name: str, start: str = "") -> Iterator[str]:
    """The jobs that come directly after it, in order of their names."""
    for (earlier, later), _ in view.items(edges, (name, start)):
        if earlier != name:
            return
        yield later


def downstream_jobs(view: View, name: str) -> Iterator[JobRecord]:
    return (jobs.resolve(view, later) for later in downstream(view, name))


def reach(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> Steps[dict[str, list[str]]]:
    """These and all that they lead to, each with its neighbours."""
    graph: dict[str, list[str]] = {}
    for start in starts:
        graph[start] = []
        yield
    pending = deque(graph)
    while pending:
        found = graph[name := pending.popleft()]
        for neighbour in neighbours(name):
            found.append(neighbour)
            if neighbour not in graph:
                graph[neighbour] = []
                pending.append(neighbour)
            yield
        yield
    return graph


def find_cycle(graph: dict[str, list[str]]) -> Steps[str | None]:
    """The name of a job that would have to come after itself. Which one `graphlib` would find is not promised."""
    cleared: set[str] = set()
    for start in graph:
        path = {start: iter(graph[start])}
        while path:
            name = next((each for each in next(reversed(path.values())) if each not in cleared), None)
            if name is None:
                cleared.add(path.popitem()[0])
            elif name in path:
                return min(dropwhile(name.__ne__, path))
            else:
                path[name] = iter(graph.get(name, ()))
            yield
    return None


def link(tx: Transaction, name: str, after: Iterable[str]) -> None:
    old, new = set(upstream(tx, name)), set(after)
    for earlier in sorted(old - new):
        tx.delete(edges, (earlier, name))
    for earlier in sorted(new - old):
        tx.put(edges, (earlier, name), Edge(earlier, name))


def version(view: View) -> int:
    """It rises whenever a job is given a schedule or `after`, which may make other jobs recur."""
    return (view.get(_versions, "") or Version(0)).number


def raise_version(tx: Transaction) -> None:
    if upgrades.is_done(tx):
        tx.put(_versions, "", Version(version(tx) + 1))


def unmet_upstream(view: View, name: str) -> list[JobRecord]:
    """Those that it comes after, and that have not succeeded. One that was removed while none waited is done with."""
    found = (view.get(jobs.jobs, earlier) for earlier in upstream(view, name))
    return [job for job in found if job and job.state is not JobState.SUCCEEDED]


def has_reviews(view: View) -> bool:
    return next(view.items(reviews), None) is not None


@app.query(name="is_unsettled", role="reader")
def is_unsettled(view: View, name: str | None) -> bool:
    """Whether a change has yet to reach all the jobs that it affects. With `name`, only if that is in a pipeline."""
    if not (change_record.current(view) or has_reviews(view)):
        return False
    return name is None or any(upstream(view, name)) or any(downstream(view, name))


def review(tx: Transaction, names: Iterable[str]) -> None:
    """Have these jobs, and those behind them, brought in line with the jobs that they come after."""
    if not upgrades.is_done(tx):
        review_all(names, partial(downstream, tx), lambda name: _review_one(tx, jobs.resolve(tx, name)))
        return
    was_idle = not has_reviews(tx)
    for name in names:
        _queue(tx, name, with_followers=any(downstream(tx, name)))
    if was_idle:
        _work_off(tx, _FIRST_BUDGET)


@app.command(name="continue_reviews", quota=False)
def continue_reviews(tx: Transaction) -> None:
    _work_off(tx, _BUDGET)


@app.while_leader
async def finish_reviews(leader: AsyncLeadership) -> None:
    async for _ in leader.changes(reviews, change_record.changes):
        while has_reviews(leader.view) and not change_record.current(leader.view):
            await leader.call(continue_reviews)


def _queue(tx: Transaction, name: str, *, with_followers: bool) -> bool:
    """Returns whether that took a write."""
    old = tx.get(reviews, name)
    if old and old.itself and not with_followers:
        return False
    if not (with_followers or jobs.resolve(tx, name).blocked):
        return False
    start = "" if with_followers else old.followers_from if old else None
    tx.put(reviews, name, Review(old.ticket if old else tx.next_token(), True, start))
    return True


def _work_off(tx: Transaction, budget: int) -> None:
    """During a large change, a job may come after one that shows the success of its last run. So reviews wait."""
    while budget > 0 and not change_record.current(tx) and (first := next(tx.find(_in_order), None)):
        name, start = first[0], first[1].followers_from
        if first[1].itself and (job := tx.get(jobs.jobs, name)):
            budget -= 3 * sum(1 for _ in upstream(tx, name))
            if _review_one(tx, job):
                start, budget = "", budget - 5 * _WRITE
        if start is not None:
            page = list(islice(downstream(tx, name, start), _FIRST_BUDGET // _WRITE + 1))
            start = page.pop() if len(page) > _FIRST_BUDGET // _WRITE else None
            budget -= sum(1 + _WRITE * _queue(tx, later, with_followers=False) for later in page)
        if start is None:
            tx.delete(reviews, name)
        else:
            tx.put(reviews, name, Review(first[1].ticket, False, start))
        budget -= 2 * _WRITE


def _review_one(tx: Transaction, job: JobRecord) -> bool:
    """Returns whether the job's state has changed."""
    if not job.blocked or job.asleep or job.state is JobState.STOPPED:
        return False
    if job.passed_over_for and tx.get(jobs.jobs, job.passed_over_for) is None:
        return False  # Removing a failure does not make it a success.
    unmet = unmet_upstream(tx, job.name)
    culprit = next((earlier.name for earlier in unmet if earlier.state.is_final), None)
    state = JobState.FAILED if culprit else JobState.PENDING
    jobs.save(tx, replace(job, blocked=bool(unmet), passed_over_for=culprit, state=state))
    if state is not job.state:
        why = f"has failed: it comes after {culprit}" if culprit else f"waits again for {job.passed_over_for}"
        events.record(tx, "job", job.name, why)
    return state is not job.state
