"""`task`: the attempts at a job's slots."""

import asyncio
import shlex
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import click

import statemachine as sm
from raftctl.cli.support import names, printing, values
from raftctl.cli.support.invocation import Group, Invocation, pass_invocation
from raftctl.cli.support.streaming import Copier
from statemachine.client.api.logs import Stream

_HEADERS = ("ID", "JOB", "SLOT", "ATTEMPT", "NODE", "STATE", "EXIT", "REASON")


def log_options(command: Callable[..., Any]) -> Callable[..., Any]:
    def as_stream(_ctx: click.Context, _option: click.Parameter, stderr: bool) -> str:
        return "stderr" if stderr else "stdout"

    for option in (
        click.option("--stderr", "stream", is_flag=True, callback=as_stream, help="Print stderr in place of stdout."),
        click.option("--tail", type=values.whole(0, 2**62), help="Print only a task's last N lines."),
        click.option("-f", "--follow", is_flag=True, help="Go on printing until it has ended."),
    ):
        command = option(command)
    return command


@click.group(cls=Group)
def task() -> None:
    """Show tasks."""


@task.command("ls")
@click.argument("job", type=names.JOB, required=False)
@pass_invocation
def list_tasks(invocation: Invocation, job: str | None) -> None:
    """List the tasks of JOB, or of all jobs."""
    found = invocation.cluster.jobs.tasks(job)
    rows = ((t.id[:8], t.job, t.slot, t.attempt, t.node, t.state, t.exit_code, t.reason) for t in found)
    invocation.show(found, lambda: printing.table(_HEADERS, rows))


@task.command()
@click.argument("task", type=names.TASK)
@pass_invocation
def inspect(invocation: Invocation, task: str) -> None:
    """Tell a task's story. TASK is its ID, or the first few characters of that."""
    found = invocation.cluster.jobs.inspect_task(task)
    invocation.show(found, lambda: _tell(found))


@task.command()
@click.argument("task", type=names.TASK)
@log_options
@click.option("--sidecar", metavar="NAME", help="Print what this sidecar wrote, to either stream.")
@pass_invocation
def logs(invocation: Invocation, task: str, stream: Stream, follow: bool, tail: int | None, sidecar: str | None) -> int:
    """Print what a task wrote to stdout."""

    async def print_logs() -> bool:
        async with invocation.connect_async() as cluster:
            found = await cluster.jobs.inspect_task(task)
            with tempfile.TemporaryFile() as spool:
                copier = Copier(cluster, stream, spool if invocation.wants_json else sys.stdout.buffer, tail)
                await copier.copy(found, follow=follow, sidecar=sidecar)
                spool.seek(0)
                invocation.show({"id": found.id, stream: spool.read().decode(errors="replace")}, lambda: None)
            return copier.complete

    return 0 if asyncio.run(print_logs()) else 1


def _tell(found: sm.TaskStory) -> None:
    fields = {
        "id": found.id,
        "job": f"{found.job} (iteration {found.iteration}, slot {found.slot}, attempt {found.attempt})",
        "command": shlex.join(found.command) or "its image's own",
        "node": found.node,
        **({"ip": found.ip} if found.ip else {}),
        "state": found.state,
        "exit code": found.exit_code,
    }
    printing.table((), fields.items())
    print()
    printing.table((), [(step.time, step.message) for step in found.story])
