"""`task`: the attempts at a job's slots."""

import click

from raftctl.cli import printing
from raftctl.cli.invocation import Group, Invocation, pass_invocation

_HEADERS = ("ID", "JOB", "SLOT", "ATTEMPT", "NODE", "STATE", "EXIT", "REASON")


@click.group(cls=Group)
def task() -> None:
    """Show tasks."""


@task.command("ls")
@click.argument("job", required=False)
@pass_invocation
def list_tasks(invocation: Invocation, job: str | None) -> None:
    """List the tasks of JOB, or of all jobs."""
    with invocation.connect() as cluster:
        found = cluster.jobs.tasks(job)
    rows = ((t.id[:8], t.job, t.slot, t.attempt, t.node, t.state, t.exit_code, t.reason) for t in found)
    invocation.show(found, lambda: printing.table(_HEADERS, rows))
