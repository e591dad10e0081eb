"""Passes the endings of a pipeline's stages on to its heads, whose `notify` covers the whole run.

A head is a job that has a schedule or comes after no other. Finding a stage's heads may take more work than one command
may do. So the command that ends the stage stores a `StageEnding`, and a leader hook does the search.

A run has failed as soon as one stage has, and the head is told once. It has succeeded when every stage has succeeded
since the stages that it comes after last did.
"""

from msgspec.structs import replace

from statemachine.kernel import App, AsyncLeadership, Steps, Transaction, View
from statemachine.kernel.hooks import read_in_slices
from statemachine.model.alerts import records, triggers
from statemachine.model.alerts.records import StageEnding
from statemachine.model.jobs import dependencies, records as jobs, schedules

app = App("raftctl.pipeline_alerts")

HEADS_AT_ONCE = 4


@app.command(name="tell_heads", quota=False)
def tell_heads(tx: Transaction, token: int, heads: tuple[tuple[str, int], ...], is_last: bool) -> None:
    """Tell some heads of a stage's ending. Each comes with its run's `success_token`, or 0 for a failure."""
    if (ending := tx.get(records.stage_endings, token)) is None:
        return
    incident = ending.incident
    for name, success_token in heads[:HEADS_AT_ONCE]:
        if (head := tx.get(jobs.jobs, name)) is None or head.removing or head.rollout:
            continue
        outcome = records.outcome_of(tx, name)
        if incident.event == "failed" and not (outcome.is_failing and outcome.failed_run == incident.run):
            triggers.note_failed_run(tx, head, incident)
        elif success_token > outcome.success_token:
            message = "has succeeded, with every job that comes after it"
            whole = replace(incident, job=name, iteration=head.iteration, slots=head.slots, message=message)
            triggers.note_successful_run(tx, head, whole, success_token)
    if is_last:
        tx.delete(records.stage_endings, token)


@app.while_leader
async def report_stages(leader: AsyncLeadership) -> None:
    """Propose `tell_heads` for each ending of a stage, in order."""
    async for _ in leader.changes(records.stage_endings):
        while first := next(leader.view.items(records.stage_endings), None):
            heads = await read_in_slices(leader, _heads_to_tell, first[1])
            for start in range(0, len(heads) or 1, HEADS_AT_ONCE):
                end = start + HEADS_AT_ONCE
                await leader.call(tell_heads, first[0], tuple(heads[start:end]), end >= len(heads))


def _heads_to_tell(view: View, ending: StageEnding) -> Steps[list[tuple[str, int]]]:
    heads = yield from _heads_of(view, ending.after)
    if ending.incident.event == "failed":  # The heads of the job that held this one back know of the failure already.
        told = (yield from _heads_of(view, (ending.passed_over_for,))) if ending.passed_over_for else []
        cause = view.get(jobs.jobs, ending.passed_over_for or "")
        was_stopped = cause is not None and cause.state is jobs.JobState.STOPPED
        return [] if was_stopped else [(head, 0) for head in heads if head not in told]
    found = []
    for head in heads:
        if token := (yield from _success_token(view, head)):
            found.append((head, token))
    return found


def _heads_of(view: View, names: tuple[str, ...]) -> Steps[list[str]]:
    """Return the heads with a schedule or with `notify` whose pipelines hold any of the named jobs."""

    def earlier(name: str) -> list[str]:
        job = view.get(jobs.jobs, name)
        return list(dependencies.upstream(view, name)) if job and not job.is_scheduled else []

    heads = []
    for name, before in (yield from dependencies.reach(names, earlier)).items():
        job = None if before else view.get(jobs.jobs, name)
        if job and not job.removing and (job.is_scheduled or jobs.current_spec(view, job).notify):
            heads.append(name)
        yield
    return heads


def _success_token(view: View, head: str) -> Steps[int]:
    """Return the token of the last ending in a pipeline's run if the whole run has succeeded, and otherwise 0."""
    tokens = {}
    for name in (yield from schedules.read_pipeline(view, head))[0]:
        tokens[name] = records.outcome_of(view, name).succeeded
        if not tokens[name]:
            return 0
        yield
    for name, token in tokens.items():
        if any(tokens.get(earlier, 0) > token for earlier in dependencies.upstream(view, name)):
            return 0
        yield
    return max(tokens.values())
