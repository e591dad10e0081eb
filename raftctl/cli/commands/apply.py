"""`apply` and `plan`: creating and updating jobs from job files."""

import asyncio
import io

import click
from msgspec.structs import replace

import statemachine as sm
from raftctl.cli.support import printing, values
from raftctl.cli.support.following import has_succeeded, report_failure, showing_progress
from raftctl.cli.support.invocation import Command, Invocation
from statemachine.client.jobspec import file as job_file

_NODES_LISTED = 8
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
def apply(invocation: Invocation, files: tuple[str, ...], wait: bool) -> int:
    """Create or update all the jobs of a file, or none of them.

    No job is removed, and no unchanged job is rerun. A change stops a batch job's tasks, and replaces a service's tasks
    in a rolling update.
    """
    return asyncio.run(_apply(invocation, invocation.connect_async(), _sources(files), wait))


@click.command(cls=Command)
@_files
def plan(invocation: Invocation, files: tuple[str, ...]) -> None:
    """Show what `apply` would change, and where tasks would be placed."""
    changes = invocation.cluster.jobs.plan(_sources(files))
    invocation.show(_document(changes), lambda: print("\n".join(map(_describe, changes))))
    _warn(changes)


def _sources(files: tuple[str, ...]) -> list[str | io.BytesIO]:
    return [values.path_or_stdin(file, job_file.MAX_BYTES) for file in files]


async def _apply(invocation: Invocation, cluster: sm.AsyncCluster, files: list[str | io.BytesIO], wait: bool) -> int:
    async with cluster:
        changes = await cluster.jobs.apply(files)
        invocation.show(_document(changes), lambda: _list(changes))
        _warn(changes)
        awaited = [change for change in changes if wait and not change.recurring]
        return int(not all([await _succeeds(cluster, change) for change in awaited]))


async def _succeeds(cluster: sm.AsyncCluster, change: sm.JobChange) -> bool:
    """Wait for an applied job to end or become healthy, report on it, and return whether it succeeded."""
    name = change.name
    async with showing_progress(cluster, name):
        job = await cluster.jobs.wait(name)
    if job.rolled_back and job.iteration == change.iteration:  # The rollback was earlier, and restored this very spec.
        job = replace(job, rolled_back=False)
    if has_succeeded(job):
        printing.say(f"Service {name} is healthy." if job.rollout else f"Job {name} has succeeded.")
    else:
        await report_failure(cluster, job)
    return has_succeeded(job)


def _document(changes: list[sm.JobChange]) -> dict[str, object]:
    return {"changed": any(change.action != "none" for change in changes), "jobs": changes}


def _list(changes: list[sm.JobChange]) -> None:
    words = {"create": "created", "update": "updated", "none": "unchanged"}
    printing.table((), [(change.name, words[change.action], f"iteration {change.iteration}") for change in changes])
    for change in changes:
        if schedule := _describe_schedule(change):
            print(f"{change.name}: {schedule}")


def _describe_schedule(change: sm.JobChange) -> str | None:
    if change.schedule_stopped:
        return f"Its schedule is stopped, until `raftctl job rerun {change.name}`"
    return f"Next runs: {', '.join(each.isoformat() for each in change.next_runs)}" if change.next_runs else None


def _warn(changes: list[sm.JobChange]) -> None:
    for change in changes:
        if change.warning:
            printing.say(f"warning: job {change.name}: {change.warning}.")


def _describe(change: sm.JobChange) -> str:
    lines = [f"{change.name}: {'unchanged' if change.action == 'none' else change.action}"]
    for each in change.differences:
        if each.old is None or each.new is None:
            lines.append(f"  + {each.field}: {each.new}" if each.old is None else f"  - {each.field}: {each.old}")
        else:
            lines.append(f"  ~ {each.field}: {each.old} -> {each.new}")
    if schedule := _describe_schedule(change):
        lines.append(f"  {schedule}")
    if change.stops:
        lines.append(f"  Running tasks that would be stopped or replaced: {change.stops}")
    if change.action != "none":
        places = [f"{count} on {node}" for node, count in change.placements.items()]
        others = [f"others on {len(places) - _NODES_LISTED} more nodes"] * (len(places) > _NODES_LISTED)
        lines.append(f"  Its first tasks would go: {', '.join(places[:_NODES_LISTED] + others) or 'nowhere yet'}")
    return "\n".join(map(printing.escaped, lines))
