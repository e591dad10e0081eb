"""`node` and `invite`: who is in the cluster."""

import shlex

import click

import statemachine as sm
from raftctl.cli import printing, values
from raftctl.cli.invocation import Command, Group, Invocation, pass_invocation


def join_command(made: sm.Invite) -> str:
    return shlex.join(["raftctl", "join", made.peer, "--code", made.code])


@click.command(cls=Command)
@click.option("--role", type=click.Choice(["manager"], case_sensitive=False), help="What a joiner becomes (manager).")
@click.option("--ttl", type=values.DURATION, default="1h", help="How long the code lasts (1h).")
@click.option("--uses", type=click.IntRange(1, 10**6), default=1, help="How many nodes it admits. Over 1 needs --role.")
@pass_invocation
def invite(invocation: Invocation, role: str | None, ttl: float, uses: int) -> None:
    """Make a join code, and print the command that uses it."""
    if uses > 1 and role is None:
        raise sm.Invalid("a code with several uses needs an explicit --role: each manager can control the cluster")
    with invocation.connect() as cluster:
        made = cluster.nodes.invite(role=role or "manager", ttl=ttl, uses=uses)
    invocation.show(made, lambda: print(join_command(made)))


@click.group(cls=Group)
def node() -> None:
    """List and remove nodes."""


@node.command("ls")
@pass_invocation
def list_nodes(invocation: Invocation) -> None:
    """List the nodes."""
    with invocation.connect() as cluster:
        found = cluster.nodes.list()
    rows = [(n.name, n.id[:8], n.address, _role(n), n.state, n.version or None) for n in found]
    invocation.show(found, lambda: printing.table(("NAME", "ID", "ADDRESS", "ROLE", "STATE", "VERSION"), rows))


@node.command("rm")
@click.argument("node")
@pass_invocation
def remove(invocation: Invocation, node: str) -> None:
    """Remove a node for good, alive or dead.

    If it is running, it is told, ends its tasks and stops. Its tasks count as lost.
    """
    with invocation.connect() as cluster:
        name = cluster.nodes.remove(node)
    invocation.show({"name": name}, lambda: printing.say(f"Removed {name}."))


def _role(found: sm.NodeInfo) -> str:
    return found.role + (" (leader)" if found.leader else "" if found.voting else " (learner)")
