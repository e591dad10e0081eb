"""`job`: listing, following and managing jobs."""

import asyncio
import contextlib
import sys

import click
import msgspec

import statemachine as sm
from raftctl.cli.commands.task import log_options
from raftctl.cli.support import names, printing, values
from raftctl.cli.support.following import STOP_TIMEOUT, collect, report_result, showing_progress
from raftctl.cli.support.invocation import Group, Invocation, pass_async_cluster
from raftctl.cli.support.outputs import Outputs
from raftctl.cli.support.streaming import Copier, tasks_with_output
from statemachine.client.api.logs import Stream

_HEADERS = ("NAME", "ID", "KIND", "STATE", "SLOTS", "COMPLETED", "FAILED", "RUNNING", "PENDING", "RESTARTS")


@click.group(cls=Group)
def job() -> None:
    """Follow and manage jobs."""


@job.command("ls")
def list_jobs(invocation: Invocation) -> None:
    """List the jobs."""
    found = invocation.cluster.jobs.list()
    invocation.show_table(found, _HEADERS, map(_row, found))


def _row(job: sm.JobInfo) -> tuple[object, ...]:
    counts = job.slots, job.completed, job.failed, job.running, job.pending, job.restarts
    return job.name, job.id[:8], job.kind, "crash-loop" if job.crash_loop else job.state, *counts


@job.command()
@click.argument("name", type=names.JOB)
def inspect(invocation: Invocation, name: str) -> None:
    """Show a job's state, and the counts of its slots."""
    found = invocation.cluster.jobs.inspect(name)
    fields = [(name, value) for name, value in msgspec.structs.asdict(found).items() if value is not None]
    invocation.show_table(found, (), fields)


@job.command()
@click.argument("name", type=names.JOB)
@log_options
def logs(invocation: Invocation, name: str, stream: Stream, follow: bool, tail: int | None) -> int:
    """Print the stdout of each slot's last attempt, in slot order. A service shows its running tasks.

    With --follow, the lines of the tasks that are running are printed as they come.
    """
    if follow and invocation.wants_json:
        raise click.UsageError("--follow prints a stream, so it cannot go with --format json.")

    async def print_logs() -> bool:
        async with invocation.connect_async() as cluster:
            if follow:
                copier = Copier(cluster, stream, sys.stdout.buffer, tail)
                await copier.follow_job(name)
                return copier.complete
            shown = tasks_with_output(await cluster.jobs.tasks(name))
            async with Outputs(cluster, stream, tail=tail, as_json=invocation.wants_json) as outputs:
                for task in shown:
                    outputs.add(task)
            return outputs.complete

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
def why(invocation: Invocation, name: str) -> None:
    """Explain why a job's slots are waiting, or have failed."""
    found = invocation.cluster.jobs.why(name)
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
@pass_async_cluster
async def fetch(invocation: Invocation, cluster: sm.AsyncCluster, name: str, folder: str) -> int:
    """Copy a job's result files into DIR/<slot>/, as each slot ends."""
    async with showing_progress(cluster, name) as bar:
        slots = (await cluster.jobs.inspect(name)).slots
        fetched = await collect(cluster, name, folder, bar, patient=False)
        if (unrun := slots - fetched.slots - len(fetched.missing)) > 0:
            bar.say(f"warning: job {name} has no files from {unrun:,} of its {slots:,} slots, which did not run.")
    message = (
        f"Fetched {printing.counted(fetched.files, 'file')} of {printing.counted(fetched.slots, 'slot')} into {folder}."
    )
    invocation.show_message(fetched, message)
    return int(bool(fetched.missing))


@job.command()
@click.argument("name", type=names.JOB)
@click.option("--failed", is_flag=True, help="Rerun only the slots that did not succeed.")
@click.option("--missing", is_flag=True, help="Rerun only the slots whose output is on a down or removed node.")
def rerun(invocation: Invocation, name: str, failed: bool, missing: bool) -> None:
    """Start a job's next iteration. A partial rerun keeps the results of the other slots."""
    found = invocation.cluster.jobs.rerun(name, failed=failed, missing=missing)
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


@job.command("rm")
@click.argument("name", type=names.JOB)
def remove(invocation: Invocation, name: str) -> None:
    """Remove a job that has ended. Its output can no longer be fetched."""
    name = invocation.cluster.jobs.remove(name)
    invocation.show_message({"name": name}, f"Removed job {name}.")
