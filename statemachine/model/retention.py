"""Removes jobs that have ended: by age, and by count unless their result files have not been fetched."""

from itertools import islice, takewhile

from statemachine.kernel.app import App
from statemachine.kernel.errors import Invalid
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View
from statemachine.model import dependencies, jobs, schedules, sessions, submissions
from statemachine.model.jobs import JobRecord

app = App("raftctl.retention")

_AT_ONCE = 16


class Retention(Record):
    count: int
    age: int
    """In seconds."""


_USUAL = Retention(1000, 7 * 86400)
_policy = app.table("policy", Retention)


@app.query
def policy(view: View) -> Retention:
    return view.get(_policy, "") or _USUAL


@app.command(quota=False)
def set_policy(tx: Transaction, count: int | None, age: int | None) -> Retention:
    old = policy(tx)
    new = Retention(old.count if count is None else count, old.age if age is None else age)
    if not (1 <= new.count <= 10**6 and 1 <= new.age <= 10**9):
        raise Invalid("from 1 to a million jobs can be kept, for a second to 30 years")
    tx.put(_policy, "", new)
    return new


@app.command(quota=False)
def collect(tx: Transaction, due: tuple[str, ...]) -> None:
    for name in due:
        if (job := tx.get(jobs.jobs, name)) is None or not job.is_expendable or _is_needed(tx, name):
            continue
        if _is_old(tx, job) or (_excess(tx) and not job.unfetched):
            submissions.remove(tx, name)


@app.while_leader
async def collect_jobs(leader: AsyncLeadership) -> None:
    """Age is looked at as sessions are renewed, which keeps the cluster clock running."""
    async for _ in leader.changes(jobs.tallies, _policy, sessions.sessions):
        while due := surplus(leader.view):
            await leader.call(collect, due)


def surplus(view: View) -> tuple[str, ...]:
    """Some of the jobs that are to go, of those that ended first."""
    groups = (
        takewhile(lambda row: _is_old(view, row[1]), view.find(jobs.by_age)),
        islice(view.find(jobs.spare), _excess(view)),
    )
    unneeded = (name for group in groups for name, _ in group if not _is_needed(view, name))
    return tuple(dict.fromkeys(islice(unneeded, _AT_ONCE)))


def _is_old(view: View, job: JobRecord) -> bool:
    return (job.over_since or 0) + policy(view).age * SECOND <= view.clock


def _excess(view: View) -> int:
    return max(0, jobs.tally(view).spare - policy(view).count)


def _is_needed(view: View, name: str) -> bool:
    """A pipeline that is under way, or will run again, keeps its members."""
    followers = dependencies.behind(view, name)
    return any(not job.is_over or job.is_scheduled for job in followers) or schedules.is_recurring(view, name)
