"""Jobs that are stopped when a client's session ends, so that a program that dies leaves none of its work running.

Ending a session only marks its row in `sessions.bound_jobs`. A leader hook then proposes the stop, because stopping a
job can take a whole command's time, and many sessions may end in one command.
"""

import contextlib

from statemachine.kernel import App, AsyncLeadership, Transaction, costs
from statemachine.kernel.errors import Conflict
from statemachine.kernel.steps import RetryLater
from statemachine.model import events
from statemachine.model.jobs import change_record, commands as job_commands, dependencies, records as jobs
from statemachine.model.kv import sessions
from statemachine.model.kv.sessions import BoundJob

app = App("raftctl.bound_jobs")


@costs.estimate(50)
@app.command(name="bind", role="operator", quota=False)
def bind(tx: Transaction, session: str, reference: str, iteration: int) -> None:
    """Have one iteration of a job stopped when a session ends. A session takes one job."""
    sessions.check_client_session_id(session)
    sessions.require(tx, session)
    job = jobs.resolve(tx, reference)
    bound = BoundJob(job.name, job.id, iteration)
    if tx.get(sessions.bound_jobs, session) not in (None, bound):
        raise Conflict("the session has another job already")
    tx.put(sessions.bound_jobs, session, bound)


@app.command(name="stop_abandoned", quota=False)
def stop_abandoned(tx: Transaction, session: str) -> None:
    """Stop the job of a session that has ended, unless the job has ended or begun another iteration."""
    if (bound := tx.get(sessions.bound_jobs, session)) is None or not bound.is_abandoned:
        return
    job = tx.get(jobs.jobs, bound.name)
    if job and (job.id, job.iteration) == (bound.id, bound.iteration) and not job.state.is_final:
        change_record.require_none(tx)
        events.record(tx, "job", job.name, "was abandoned by the program that submitted it", code="job_abandoned")
        job_commands.stop_iteration(tx, job)
        dependencies.review(tx, [job.name])
    tx.delete(sessions.bound_jobs, session)


@app.while_leader
async def stop_abandoned_jobs(leader: AsyncLeadership) -> None:
    """Propose `stop_abandoned` for each session that has ended."""
    async for _ in leader.changes(sessions.bound_jobs, change_record.changes):
        while (first := next(leader.view.find(sessions.abandoned_jobs), None)) and not change_record.current(
            leader.view
        ):
            with contextlib.suppress(RetryLater):  # A large change has just begun.
                await leader.call(stop_abandoned, first[0])
