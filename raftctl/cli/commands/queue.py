"""`queue`: see which work queues have items, and empty one."""

import click

from raftctl.cli.support import printing
from raftctl.cli.support.invocation import Group, Invocation


@click.group(cls=Group)
def queue() -> None:
    """See which work queues have items, and empty one."""


@queue.command("ls")
def list_queues(invocation: Invocation) -> None:
    """List the queues that have items."""
    found = invocation.cluster.queues()
    rows = [(each.name, each.ready, each.taken, each.size) for each in found]
    invocation.show_table(found, ("NAME", "READY", "TAKEN", "BYTES"), rows)


@queue.command()
@click.argument("name")
def clear(invocation: Invocation, name: str) -> None:
    """Remove the items of the queue NAME, except those that are taken."""
    removed = invocation.cluster.queue(name).clear()
    invocation.show_message({"name": name, "removed": removed}, f"Removed {printing.counted(removed, 'item')}.")
