"""`leader`: moving leadership."""

import click

from raftctl.cli.support import names, printing
from raftctl.cli.support.invocation import Group, Invocation, pass_invocation


@click.group(cls=Group)
def leader() -> None:
    """Move leadership."""


@leader.command()
@click.argument("node", type=names.NODE, required=False)
@pass_invocation
def transfer(invocation: Invocation, node: str | None) -> None:
    """Make NODE the leader, or else any other manager. Returns when it leads."""
    with invocation.connect() as cluster:
        name = cluster.transfer_leadership(node)
    invocation.show({"leader": name}, lambda: printing.say(f"{name} is the leader."))
