"""`job`: following and stopping jobs."""

import asyncio
import contextlib
import sys

import click
import msgspec

import statemachine as sm
from raftctl.cli import printing, values
from raftctl.cli.following import STOP_PATIENCE, conclude, showing_progress
from raftctl.cli.invocation import Group, Invocation, pass_invocation
from raftctl.cli.outputs import Outputs
from raftctl.cli.streaming import Copier
from raftctl.cli.task import log_options
from statemachine.client.task_node import Stream

_HEADERS = ("NAME", "ID", "STATE", "SLOTS", "COMPLETED", "FAILED", "RUNNING", "PENDING")


@click.group(cls=Group)
def job() -> None:
    """List, follow, stop and remove jobs."""


@job.command("ls")
@pass_invocation
def list_jobs(invocation: Invocation) -> None:
    """List the jobs."""
    with invocation.connect() as cluster:
        found = cluster.jobs.list()
    rows = ((j.name, j.id[:8], j.state, j.slots, j.completed, j.failed, j.running, j.pending) for j in found)
    invocation.show(found, lambda: printing.table(_HEADERS, rows))


@job.command()
@click.argument("name")
@pass_invocation
def inspect(invocation: Invocation, name: str) -> None:
    """Show how far a job has come."""
    with invocation.connect() as cluster:
        found = cluster.jobs.inspect(name)
    invocation.show(found, lambda: printing.table((), msgspec.structs.asdict(found).items()))


@job.command()
@click.argument("name")
@log_options
@pass_invocation
def logs(invocation: Invocation, name: str, stream: Stream, follow: bool, tail: int | None) -> int:
    """Print the stdout of each slot's last attempt, in slot order.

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
            last_attempts = {task.slot: task for task in await cluster.jobs.tasks(name) if task.node}
            async with Outputs(cluster, stream, tail=tail, as_json=invocation.wants_json) as outputs:
                for task in last_attempts.values():
                    outputs.add(task)
            return outputs.complete

    return 0 if asyncio.run(print_logs()) else 1


@job.command()
@click.argument("name")
@click.option("--timeout", type=values.DURATION, help="Give up after this long. The job goes on.")
@pass_invocation
def wait(invocation: Invocation, name: str, timeout: float | None) -> int:
    """Wait for a job to end. Exits 0 only if all of it succeeded."""

    async def await_job() -> int:
        async with invocation.connect_async() as cluster:
            async with showing_progress(cluster, name):
                found = await cluster.jobs.wait(name, timeout)
            return await conclude(invocation, cluster, found)

    return asyncio.run(await_job())


@job.command()
@click.argument("name")
@pass_invocation
def stop(invocation: Invocation, name: str) -> None:
    """Stop a job: its signal to its tasks, and SIGKILL after its grace period."""
    with invocation.connect() as cluster:
        found = cluster.jobs.stop(name)
        with contextlib.suppress(sm.Timeout, sm.Unavailable):  # The stop has committed either way.
            found = cluster.jobs.wait(name, STOP_PATIENCE)
    message = f"Job {found.name} has {found.state}."
    if found.running:
        message += f" {found.running} of its tasks are in their grace period, or on nodes that are away."
    invocation.show(found, lambda: printing.say(message))


@job.command("rm")
@click.argument("name")
@pass_invocation
def remove(invocation: Invocation, name: str) -> None:
    """Remove a job that has ended. Its output can no longer be fetched."""
    with invocation.connect() as cluster:
        cluster.jobs.remove(name)
    invocation.show({"name": name}, lambda: printing.say(f"Removed job {name}."))
