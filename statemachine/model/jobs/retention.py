"""Removes jobs that have ended: by age, and by count unless their result files have not been fetched."""

from collections.abc import Iterable
from itertools import chain, islice, takewhile

from statemachine.kernel.app import App
from statemachine.kernel.errors import Invalid
from statemachine.kernel.hooks import AsyncLeadership, read_in_slices
from statemachine.kernel.public import public
from statemachine.kernel.records import Record
from statemachine.kernel.steps import Steps, finish
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View
from statemachine.model.cluster import upgrades
from statemachine.model.jobs import change_record, commands, dependencies, reconciler, records as jobs, schedules
from statemachine.model.jobs.records import JobRecord
from statemachine.model.kv import sessions

app = App("raftctl.retention")

_AT_ONCE = 16


@public
class Retention(Record):
    count: int
    age: int
    """In seconds."""


_USUAL = Retention(1000, 7 * 86400)
_policy = app.table("policy", Retention)


@app.query(name="policy", role="reader")
def policy(view: View) -> Retention:
    return view.get(_policy, "") or _USUAL


@app.command(name="set_policy", role="operator", quota=False)
def set_policy(tx: Transaction, count: int | None, age: int | None) -> Retention:
    old = policy(tx)
    new = Retention(old.count if count is None else count, old.age if age is None else age)
    if not (1 <= new.count <= 10**6 and 1 <= new.age <= 10**9):
        raise Invalid("from 1 to a million jobs can be kept, for a second to 30 years")
    tx.put(_policy, "", new)
    return new


@app.command(quota=False, name="collect")
def collect_before_upgrade(tx: Transaction, due: tuple[str, ...]) -> None:
    """It searches each job's pipeline for a schedule, however large that is."""
    if not upgrades.is_done(tx):
        _remove(tx, (name for name in due if not finish(schedules.Recurrence(tx).of(name))))


@app.command(name="collect", quota=False, version=2)
def collect(tx: Transaction, due: tuple[str, ...], version: int) -> None:
    """The leader has found that none of these recurs, which holds while the dependencies have that `version`."""
    if version == dependencies.version(tx) and not dependencies.is_unsettled(tx, None):
        _remove(tx, due)


@app.while_leader
async def collect_jobs(leader: AsyncLeadership) -> None:
    """Age is looked at as sessions are renewed, which keeps the cluster clock running."""
    view = leader.view
    async for _ in leader.changes(jobs._job_counts, _policy, sessions.sessions):
        while not dependencies.is_unsettled(view, None):
            version, was_upgraded = dependencies.version(view), upgrades.is_done(view)
            if not (due := await read_in_slices(leader, find_collectable)):
                break
            await (leader.call(collect, due, version) if was_upgraded else leader.call(collect_before_upgrade, due))


def find_collectable(view: View) -> Steps[tuple[str, ...]]:
    """Some of the jobs that are to go, of those that ended first. A pipeline that will run again keeps its members."""
    old = takewhile(lambda row: _is_old(view, row[1]), view.find(jobs.by_age))
    recurrence, has_schedules = schedules.Recurrence(view), any(view.find(jobs.scheduled))
    due: dict[str, int] = {}
    for name, job in chain(old, islice(view.find(jobs.spare), _excess(view))):
        if not (has_schedules and (yield from recurrence.of(name))) and not _has_live_follower(view, name):
            due[name] = min(job.slots, reconciler.TASKS_AT_ONCE) + sum(1 for _ in dependencies.upstream(view, name))
        if len(due) == _AT_ONCE or sum(due.values()) >= change_record.MAX_WRITES // 2:
            break
        yield
    return tuple(due)


def _remove(tx: Transaction, due: Iterable[str]) -> None:
    for name in due:
        if (job := tx.get(jobs.jobs, name)) is None or not job.is_expendable or _has_live_follower(tx, name):
            continue
        if _is_old(tx, job) or (_excess(tx) and not job.unfetched):
            commands.remove(tx, name)


def _is_old(view: View, job: JobRecord) -> bool:
    return (job.over_since or 0) + policy(view).age * SECOND <= view.clock


def _excess(view: View) -> int:
    return max(0, jobs.job_counts(view).spare - policy(view).count)


def _has_live_follower(view: View, name: str) -> bool:
    """A pipeline that is under way keeps its members."""
    return any(not job.is_over or job.is_scheduled for job in dependencies.downstream_jobs(view, name))
