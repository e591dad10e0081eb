"""`network`: the IP range for containers."""

import click

from raftctl.cli.support import values
from raftctl.cli.support.invocation import Command, Invocation


@click.command(cls=Command)
@click.option("--range", "cidr", metavar="CIDR", help="Set the range. It must not overlap any node's routes.")
@click.option("--prefix", type=values.whole(8, 29), help="Set the length of each node's subnet, from 8 to 29.")
def network(invocation: Invocation, cidr: str | None, prefix: int | None) -> None:
    """Show or set the range from which containers get their addresses."""
    found = invocation.cluster.network(range=cidr, prefix=prefix)
    rows = [("range", f"{found.range}, in subnets of /{found.prefix}")]
    rows += [(f"node {name}", subnet) for name, subnet in found.subnets.items()]
    invocation.show_table(found, (), rows)
