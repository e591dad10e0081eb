"""`job`: listing, following and managing jobs."""

import asyncio
import contextlib
import sys

import click
import msgspec

import statemachine as sm
from raftctl.cli.commands.task import iteration_option, log_options
from raftctl.cli.support import names, printing, values
from raftctl.cli.support.following import STOP_TIMEOUT, collect, report_result, showing_progress
from raftctl.cli.support.invocation import Group, Invocation, pass_async_cluster
from raftctl.cli.support.outputs import Outputs
from raftctl.cli.support.streaming import Copier
from statemachine.client.api.logs import Stream, tasks_with_output
from statemachine.model.jobs.spec import MAX_REPLICAS

_COUNTS = ("SLOTS", "COMPLETED", "FAILED", "RUNNING", "PENDING", "RESTARTS")
_HEADERS = ("NAME", "ID", "KIND", "STATE", *_COUNTS, "USER", "STARTED", "ENDED", "SCHEDULE")
_OPTIONAL = (
    "SLOTS",
    "COMPLETED",
    "FAILED",
    "RESTARTS",
    "SCHEDULE",
    "STARTED",
    "USER",
    "RUNNING",
    "PENDING",
    "ENDED",
    "KIND",
    "ID",
)
_HISTORY_HEADERS = ("ITERATION", "RUN", "STATE", "CAUSE", "USER", "STARTED", "ENDED", "COMPLETED", "FAILED", "KEPT")
_HISTORY_OPTIONAL = ("STARTED", "FAILED", "COMPLETED", "CAUSE", "KEPT", "RUN", "USER", "ENDED")


@click.group(cls=Group)
def job() -> None:
    """Follow and manage jobs."""


@job.command("ls")
@click.option("--active", is_flag=True, help="List only the jobs that have not ended.")
@click.option("--failed", is_flag=True, help="List only the jobs that have failed or have failed slots.")
@click.option("--user", metavar="NAME", help="List only the jobs that this user submitted or applied.")
def list_jobs(invocation: Invocation, active: bool, failed: bool, user: str | None) -> None:
    """List the jobs, newest first."""
    found = invocation.cluster.jobs.list(active=active, failed=failed, user=user, newest_first=True)
    invocation.show_table(found, _HEADERS, map(_row, found), _OPTIONAL)


def _row(job: sm.JobInfo) -> tuple[object, ...]:
    counts = job.slots, job.completed, job.failed, job.running, job.pending, job.restarts
    state = "crash-loop" if job.crash_loop else job.state
    schedule = f"stopped ({job.schedule})" if job.schedule_stopped else job.schedule
    return job.name, job.id[:8], job.kind, state, *counts, job.user, job.started_at, job.ended_at, schedule


@job.command()
@click.argument("name", type=names.JOB)
def history(invocation: Invocation, name: str) -> None:
    """List a job's iterations, newest first. The jobs of one run of a pipeline share a run number."""
    found = invocation.cluster.jobs.history(name)
    invocation.show_table(found, _HISTORY_HEADERS, map(_history_row, found), _HISTORY_OPTIONAL)


def _history_row(each: sm.IterationInfo) -> tuple[object, ...]:
    kept = "summary" if each.is_summary else "all, unread" if each.unread else "all"
    times = each.started_at, each.ended_at
    return each.iteration, each.run, each.state, each.cause, each.user, *times, each.completed, each.failed, kept


@job.command()
@click.argument("name", type=names.JOB)
@iteration_option
def inspect(invocation: Invocation, name: str, iteration: int | None) -> None:
    """Show a job's state, and the counts of its slots."""
    found = invocation.cluster.jobs.inspect(name, iteration=iteration)
    fields = [(name, value) for name, value in msgspec.structs.asdict(found).items() if value not in (None, ())]
    invocation.show_table(found, (), fields)


@job.command()
@click.argument("name", type=names.JOB)
@log_options
@iteration_option
@click.option("--slot", type=values.whole(0), help="Print only this slot's output.")
@click.option("--prefix", is_flag=True, help="Put the slot and its item before each line.")
def logs(
    invocation: Invocation,
    name: str,
    stream: Stream,
    follow: bool,
    tail: int | None,
    iteration: int | None,
    slot: int | None,
    prefix: bool,
) -> int:
    """Print the stdout of each slot's last attempt, in slot order. A service shows its running tasks.

    With --follow, the lines of the tasks that are running are printed as they come.
    """
    if (follow or prefix) and invocation.wants_json:
        raise click.UsageError("--follow and --prefix print plain text, so they cannot go with --format json.")

    async def print_logs() -> bool:
        async with invocation.connect_async() as cluster:
            found = await cluster.jobs.inspect(name, iteration=iteration)
            if slot is not None and slot >= found.slots and found.kind == "batch" and found.slots:
                raise sm.NotFound(f"job {found.name} has no slot {slot}. Its slots are 0 to {found.slots - 1}.")
            if follow and (found.running or not found.state.is_final):
                copier = Copier(cluster, stream, sys.stdout.buffer, tail, prefix=prefix)
                await copier.follow_job(name, iteration, slot)
                return copier.complete
            attempts = await cluster.jobs.tasks(name, iteration=iteration, slot=slot)
            shown = tasks_with_output(attempts, is_batch=found.kind == "batch")
            outputs = Outputs(cluster, stream, tail=tail, patient=follow, as_json=invocation.wants_json, prefix=prefix)
            async with outputs:
                outputs.add_in_order(shown)
            if not shown and not found.is_summary:
                printing.say(f"Job {found.name} has no output{f': {found.reason}' if found.reason else ''}.")
            if is_cut := found.is_summary and (slot is None or not shown):
                cause = f"iteration {found.iteration} of job {found.name} has kept only its first failed tasks"
                printing.error(cause, sm.OutputMissing.code)
            return outputs.complete and not is_cut

    return 0 if asyncio.run(print_logs()) else 1


@job.command()
@click.argument("name", type=names.JOB)
@click.option("--timeout", type=values.DURATION, help="Stop waiting after this long. The job keeps running.")
@pass_async_cluster
async def wait(invocation: Invocation, cluster: sm.AsyncCluster, name: str, timeout: float | None) -> int:
    """Wait for a job to end, or a service to be healthy. Exits 0 only if it succeeded."""
    async with showing_progress(cluster, name):
        found = await cluster.jobs.wait(name, timeout)
    return await report_result(invocation, cluster, found)


@job.command()
@click.argument("name", type=names.JOB)
def stop(invocation: Invocation, name: str) -> None:
    """Stop a job and its schedule. Its tasks get their stop signal, and SIGKILL after their grace period."""
    before = invocation.cluster.jobs.inspect(name)
    used = {task.node for task in invocation.cluster.jobs.tasks(name, running=True)}.union(before.awaited_nodes)
    found = invocation.cluster.jobs.stop(name)
    with contextlib.suppress(sm.Timeout, sm.Unavailable):  # The stop has committed either way.
        found = invocation.cluster.jobs.wait(name, STOP_TIMEOUT)
    message = f"Job {found.name} has {found.state}."
    if found.running:
        message += f" {found.running} of its tasks are in their grace period, or on nodes that are away."
    with contextlib.suppress(sm.Unavailable):
        if down := [node for node in invocation.cluster.status().down_nodes if node in used]:
            message += f" Its tasks may still run on nodes that are down, until those return: {', '.join(down)}."
    if before.next_run_at is not None:
        message += f" Its schedule is stopped, until `raftctl job rerun {found.name}`."
    invocation.show_message(found, message)


@job.command()
@click.argument("name", type=names.JOB)
@iteration_option
def why(invocation: Invocation, name: str, iteration: int | None) -> None:
    """Explain why a job's slots are waiting, or have failed."""
    found = invocation.cluster.jobs.why(name, iteration=iteration)
    heading = f"Job {found.name} {'has' if found.state.is_final else 'is'} {found.state}."
    if found.running == 0 and not found.state.is_final:
        heading = f"Service {found.name} has no task running."
    lines = [f"- {reason}" for reason in found.reasons] or ["No slot is waiting."] * (not found.state.is_final)
    if found.last_output:
        lines += [
            f"Task {(found.failed_task or '')[:8]} last wrote:",
            *(f"  {line}" for line in found.last_output.splitlines()),
        ]
    invocation.show(found, lambda: print("\n".join(map(printing.escaped, [heading, *lines]))))


@job.command()
@click.argument("name", type=names.JOB)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False))
@iteration_option
@pass_async_cluster
async def fetch(invocation: Invocation, cluster: sm.AsyncCluster, name: str, folder: str, iteration: int | None) -> int:
    """Copy a job's result files into DIR/<slot>/, as each slot ends."""
    async with showing_progress(cluster, name, iteration=iteration) as bar:
        found = await cluster.jobs.inspect(name, iteration=iteration)
        fetched = await collect(cluster, name, folder, bar, patient=False, iteration=iteration)
        if (unrun := found.slots - fetched.slots - len(fetched.missing)) > 0:
            lacking = f"job {name} has no files from {unrun:,} of its {found.slots:,} slots, which did not run"
            bar.error(lacking + await _causes_of_ending(cluster, found), sm.OutputMissing.code)
    counts = f"{printing.counted(fetched.files, 'file')} of {printing.counted(fetched.slots, 'slot')}"
    if fetched.slots or not (found.slots or fetched.missing):
        message = f"Fetched {counts} into {folder}." if fetched.slots else f"Job {name} has no slots, and so no files."
        invocation.show_message(fetched, message)
    else:
        invocation.show(fetched, lambda: None)
    return int(bool(fetched.missing) or unrun > 0)


async def _causes_of_ending(cluster: sm.AsyncCluster, job: sm.JobInfo) -> str:
    """Return the end of a sentence that gives the first reasons of `job why`, apart from when it runs next."""
    with contextlib.suppress(sm.Error):
        found = await cluster.jobs.why(job.name, iteration=job.iteration)
        next_runs = {each.message for each in found.details if each.code == "scheduled"}
        if reasons := [each for each in found.reasons if each not in next_runs]:
            return f": {'; '.join(reasons[:2])}."
    return "."


@job.command()
@click.argument("name", type=names.JOB)
@click.option("--failed", is_flag=True, help="Rerun only the slots that did not succeed.")
@click.option("--missing", is_flag=True, help="Rerun only the unfetched slots whose node is down or removed.")
@click.option("--downstream", is_flag=True, help="Then rerun the later stages of its pipeline.")
def rerun(invocation: Invocation, name: str, failed: bool, missing: bool, downstream: bool) -> None:
    """Start a job's next iteration. A partial rerun keeps the results of the other slots.

    A full rerun of a job that has a schedule runs its whole pipeline, as the schedule does.
    """
    found = invocation.cluster.jobs.rerun(name, failed=failed, missing=missing, downstream=downstream)
    message = f"Job {found.name} has begun iteration {found.iteration}. Follow it with `raftctl job wait {found.name}`."
    if (failed or missing) and found.state.is_final and found.completed + found.failed == found.slots > 0:
        message = f"Job {found.name} has no slot to run again."
        message += " A node counts as missing only once `raftctl node ls` shows it down." * missing
    invocation.show_message(found, message)


@job.command()
@click.option("--count", type=values.whole(1, 10**6), help="Keep this many jobs that have ended.")
@click.option("--age", type=values.DURATION, help="Keep each ended job for this long.")
def retention(invocation: Invocation, count: int | None, age: float | None) -> None:
    """Show or set how many ended jobs the cluster keeps, and for how long."""
    found = invocation.cluster.jobs.retention(count=count, age=age)
    invocation.show_table(found, (), [("count", found.count), ("age", printing.duration(found.age))])


@job.command()
def schema(_: Invocation) -> None:
    """Print the JSON Schema of job files, for editors."""
    from statemachine.client.jobspec import file as job_file

    printing.json(job_file.schema())


@job.command()
@click.argument("name", type=names.JOB)
def addresses(invocation: Invocation, name: str) -> None:
    """List the addresses of a service's healthy tasks."""
    found = invocation.cluster.jobs.addresses(name)
    columns = 5 if any(each.container_address for each in found) else 4
    rows = [(each.task[:8], each.node, each.port, each.address, each.container_address)[:columns] for each in found]
    invocation.show_table(found, ("TASK", "NODE", "PORT", "ADDRESS", "IN OVERLAY")[:columns], rows)


@job.command()
@click.argument("name", type=names.JOB)
def rollback(invocation: Invocation, name: str) -> None:
    """Undo a service's update in progress, or else its last one."""
    found = invocation.cluster.jobs.rollback(name)
    message = f"Service {found.name} is rolling back. Follow it with `raftctl job wait {found.name}`."
    invocation.show_message(found, message)


@job.command()
@click.argument("name", type=names.JOB)
@click.argument("replicas", metavar="N", type=values.whole(0, MAX_REPLICAS))
def scale(invocation: Invocation, name: str, replicas: int) -> None:
    """Change a service's number of replicas, until its job file is next applied."""
    found = invocation.cluster.jobs.scale(name, replicas)
    message = f"Service {found.name} is scaled to {replicas}. Follow it with `raftctl job wait {found.name}`."
    invocation.show_message(found, message)


@job.command()
@click.argument("name", type=names.JOB)
def export(invocation: Invocation, name: str) -> None:
    """Print a job as a job file.

    It names the job's shipped files and secrets, and does not hold them. Nobody can download those from a cluster, so
    copy the files from where the job was submitted, and put them beside the job file.
    """
    found = invocation.cluster.jobs.export(name)
    invocation.show(found, lambda: print(found.text, end=""))
    for warning in () if invocation.wants_json else found.warnings:
        printing.say(f"warning: {warning}")


@job.command("rm")
@click.argument("name", type=names.JOB)
@click.option("--iteration", type=values.whole(1), help="Remove only this earlier iteration.")
def remove(invocation: Invocation, name: str, iteration: int | None) -> None:
    """Remove a job that has ended, with its history. Its output can no longer be fetched."""
    name = invocation.cluster.jobs.remove(name, iteration=iteration)
    part = "" if iteration is None else f"iteration {iteration} of "
    invocation.show_message({"name": name}, f"Removed {part}job {name}.")
