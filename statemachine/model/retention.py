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


class Retention(Record, omit_defaults=False):
    count: int = 1000
    seconds: int = 7 * 86400


_policy = app.table("policy", Retention)


@app.query
def policy(view: View) -> Retention:
    return view.get(_policy, "") or Retention()


@app.command(quota=False)
def set_policy(tx: Transaction, count: int | None, seconds: int | None) -> Retention:
    old = policy(tx)
    new = Retention(old.count if count is None else count, old.seconds if seconds is None else seconds)
    if not (1 <= new.count <= 10**6 and 1 <= new.seconds <= 10**9):
        raise Invalid("from 1 to a million jobs can be kept, for a second to 30 years")
    tx.put(_policy, "", new)
    return new


@app.command(quota=False)
def collect(tx: Transaction) -> None:
    for name in _surplus(tx):
        submissions.remove(tx, name)


@app.while_leader
async def collect_jobs(leader: AsyncLeadership) -> None:
    """Age is looked at as sessions are renewed, which keeps the cluster clock running."""
    async for _ in leader.changes(jobs.tallies, _policy, sessions.sessions):
        while _surplus(leader.view):
            await leader.call(collect)


def _surplus(view: View) -> list[str]:
    kept = policy(view)

    def is_old(row: tuple[str, JobRecord]) -> bool:
        return (row[1].over_since or 0) + kept.seconds * SECOND <= view.clock

    groups = (
        takewhile(is_old, view.find(jobs.by_age)),
        islice(view.find(jobs.spare), max(0, jobs.tally(view).spare - kept.count)),
    )
    unneeded = (name for group in groups for name, _ in group if not _is_needed(view, name))
    return list(dict.fromkeys(islice(unneeded, _AT_ONCE)))


def _is_needed(view: View, name: str) -> bool:
    """A pipeline that is under way, or will run again, keeps its members."""
    followers = dependencies.behind(view, name)
    return any(not job.is_over or job.is_scheduled for job in followers) or schedules.is_recurring(view, name)
