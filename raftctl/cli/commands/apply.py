"""`apply` and `plan`: creating and updating jobs from job files."""

import asyncio
import io
from collections.abc import Iterator

import click
from msgspec.structs import replace

import statemachine as sm
from raftctl.cli.support import printing, values
from raftctl.cli.support.following import has_succeeded, report_failure, showing_progress
from raftctl.cli.support.invocation import Command, Invocation
from raftctl.cli.support.progress import showing_uploads
from statemachine.client.jobspec import file as job_file

_NODES_LISTED = 8
_EFFECTS = {
    "in_place": "The change affects no task, so nothing is started or stopped",
    "next_run": "The change takes effect at its next run, and nothing is stopped",
}
_files = click.option(
    "-f",
    "--file",
    "files",
    type=values.PATH,
    metavar="FILE",
    required=True,
    multiple=True,
    help="A job file; - reads stdin.",
)


@click.command(cls=Command)
@_files
@click.option("--wait", is_flag=True, help="Wait until each job has succeeded or is healthy, unless it has a schedule.")
@click.option("--force", is_flag=True, help="Also replace another user's job that is running or has a schedule.")
def apply(invocation: Invocation, files: tuple[str, ...], wait: bool, force: bool) -> int:
    """Create or update all the jobs of a file, or none of them.

    No job is removed, and no unchanged job is rerun. A change to what a batch job runs stops its tasks, or waits for
    its next run if it has a schedule. A service's tasks are replaced in a rolling update.
    """
    return asyncio.run(_apply(invocation, _sources(files), wait, force))


@click.command(cls=Command)
@_files
def plan(invocation: Invocation, files: tuple[str, ...]) -> None:
    """Show what `apply` would change, and where tasks would be placed."""
    with showing_uploads() as show:
        changes = invocation.cluster.jobs.plan(_sources(files), on_progress=show)
    invocation.show(_document(changes), lambda: print("\n".join(map(_describe, changes))))
    _warn(changes)


def _sources(files: tuple[str, ...]) -> list[str | io.BytesIO]:
    return [values.path_or_stdin(file, job_file.MAX_BYTES) for file in files]


async def _apply(invocation: Invocation, files: list[str | io.BytesIO], wait: bool, force: bool) -> int:
    async with invocation.connect_async() as cluster:
        with showing_uploads() as show:
            changes = await cluster.jobs.apply(files, force=force, on_progress=show)
        invocation.show(_document(changes), lambda: _list(changes))
        _warn(changes)
        return int(wait and not await _all_succeed(cluster, [change for change in changes if not change.recurring]))


async def _all_succeed(cluster: sm.AsyncCluster, changes: list[sm.JobChange]) -> bool:
    """Wait for the applied jobs, and return whether all of them succeeded.

    A batch job that has succeeded is started again if a lost input is recomputed with other contents. So the wait ends
    only when none has begun another iteration meanwhile.
    """
    failed_earlier = [change for change in changes if change.expired not in (None, "succeeded")]
    for change in failed_earlier:
        printing.error(f"job {change.name} had {change.expired} when retention removed it.", "job_failed")
    awaited = kept = [change for change in changes if not change.expired]
    ended: dict[str, sm.JobInfo] = {}
    while awaited:
        ended |= {change.name: await _await_end(cluster, change) for change in awaited}
        awaited = [change for change in kept if await _has_restarted(cluster, ended[change.name])]
    return not failed_earlier and all(map(has_succeeded, ended.values()))


async def _has_restarted(cluster: sm.AsyncCluster, job: sm.JobInfo) -> bool:
    try:
        return job.state == "succeeded" and (await cluster.jobs.inspect(job.name)).iteration != job.iteration
    except sm.NotFound:
        return False


async def _await_end(cluster: sm.AsyncCluster, change: sm.JobChange) -> sm.JobInfo:
    """Wait for an applied job to end or become healthy, and report on it."""
    name = change.name
    async with showing_progress(cluster, name):
        job = await cluster.jobs.wait(name)
    if job.rolled_back and job.iteration == change.iteration:  # The rollback was earlier, and restored this very spec.
        job = replace(job, rolled_back=False)
    if has_succeeded(job):
        printing.say(f"Service {name} is healthy." if job.rollout else f"Job {name} has succeeded.")
    else:
        await report_failure(cluster, job)
    return job


def _document(changes: list[sm.JobChange]) -> dict[str, object]:
    return {"changed": any(change.action != "none" for change in changes), "jobs": changes}


def _list(changes: list[sm.JobChange]) -> None:
    words = {"create": "created", "update": "updated", "none": "unchanged"}
    printing.table((), [(change.name, words[change.action], f"iteration {change.iteration}") for change in changes])
    for change in changes:
        for line in _consequences(change, "are"):
            print(f"{change.name}: {line}")


def _consequences(change: sm.JobChange, verb: str) -> Iterator[str]:
    """Yield what a change means for the job's runs. `verb` says whether tasks "are" or "would be" stopped."""
    if change.expired:
        yield f"It had {change.expired} when retention removed it. To run it again, first `job rm` it"
    if change.effect in _EFFECTS:
        yield _EFFECTS[change.effect]
    if change.stops:
        yield f"Running tasks that {verb} stopped or replaced: {change.stops}"
    if change.schedule_stopped:
        yield f"Its schedule is stopped, until `raftctl job rerun {change.name}`"
    if change.next_runs:
        yield f"Next runs: {', '.join(each.isoformat() for each in change.next_runs)}"


def _warn(changes: list[sm.JobChange]) -> None:
    for change in changes:
        for warning in filter(None, [change.warning, *change.unenforced]):
            printing.say(f"warning: job {change.name}: {warning}.")


def _describe(change: sm.JobChange) -> str:
    lines = [f"{change.name}: {'unchanged' if change.action == 'none' else change.action}"]
    for each in change.differences:
        if each.old is None or each.new is None:
            lines.append(f"  + {each.field}: {each.new}" if each.old is None else f"  - {each.field}: {each.old}")
        else:
            lines.append(f"  ~ {each.field}: {each.old} -> {each.new}")
    if change.owner and not change.owner.startswith("node:"):
        lines.append(f"  It belongs to {change.owner}. Anyone else needs `apply --force`")
    lines += (f"  {line}" for line in _consequences(change, "would be"))
    if change.action != "none" and change.effect not in _EFFECTS:
        places = [f"{count} on {node}" for node, count in change.placements.items()]
        others = [f"others on {len(places) - _NODES_LISTED} more nodes"] * (len(places) > _NODES_LISTED)
        lines.append(f"  Its first tasks would go: {', '.join(places[:_NODES_LISTED] + others) or 'nowhere yet'}")
    return "\n".join(map(printing.escaped, lines))
